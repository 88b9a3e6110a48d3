"""Runs on a simulated device. They show that the CUDA and MPS branches work offline, and nothing about speed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.tasks.vision import tiny_vision

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++") or not torch.__version__.startswith("2.13.0+cpu"),
    reason="the simulated device needs Linux, g++ and the CPU build of torch 2.13",
)
TRAIN = "import json, sys, stillhouse; [stillhouse.train(recipe) for recipe in json.loads(sys.argv[1])]"


@pytest.mark.parametrize(("profile", "device"), [("h100", "cuda"), ("mps", "mps")])
def test_text_and_vision_train_offline(recipe, teacher, validation, tmp_path, tmp_path_factory, profile, device):
    pictures = [{"image": tiny_vision.noise(tmp_path / f"{n}.png", n, (56, 56)), "answer": "yes"} for n in range(2)]
    pictures = tiny.write_rows(tmp_path / "pictures.jsonl", [row | {"question": "A car?"} for row in pictures])
    vision = {"model.name": tiny_vision.save(tmp_path / "smol", *tiny_vision.smolvlm()), "vision.max_new_tokens": 3}
    recipes = {
        "text": recipe | {"teacher.name": teacher, "data.validation": validation},
        "vision": recipe | vision | {"data.train": pictures, "data.validation": pictures},
    }
    simulated = [
        one | {"output": str(tmp_path / name), "engine.device": device, "engine.compile": False}
        for name, one in recipes.items()
    ]
    path = [str(Path(__file__).parent / "ghost" / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"GHOST": profile, "GHOST_CACHE": str(tmp_path_factory.getbasetemp() / "ghost")}
    variables |= {"PYTHONPATH": os.pathsep.join(path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", TRAIN, json.dumps(simulated)]
    finished = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    for name, one in recipes.items():
        tiny.run(one, tmp_path / f"{name}-cpu")
        assert tiny.curve(tmp_path / name)[0] == pytest.approx(tiny.curve(tmp_path / f"{name}-cpu")[0], rel=0.02)
