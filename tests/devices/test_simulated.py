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
from tests.devices.tour import COMMANDS, tour

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++") or not torch.__version__.startswith("2.13.0+cpu"),
    reason="the simulated device needs Linux, g++ and the CPU build of torch 2.13",
)
DEVICES = {"h100": "cuda", "t4": "cuda", "mps": "mps"}


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    root = Path(__file__).parents[2]
    path = [root / "tests/devices/ghost/site", root, *filter(None, [os.environ.get("PYTHONPATH")])]
    built = os.environ.get("GHOST_CACHE") or str(tmp_path_factory.getbasetemp() / "ghost")
    variables = {"GHOST_CACHE": built, "PYTHONPATH": os.pathsep.join(map(str, path)), "HF_HUB_OFFLINE": "1"}

    def run(profile, module, *arguments, memory=""):
        own = {"GHOST": profile, "GHOST_MEMORY": str(memory)}
        command = [sys.executable, "-m", f"tests.devices.{module}", *map(str, arguments)]
        finished = subprocess.run(command, env=os.environ | variables | own, capture_output=True, text=True)
        assert finished.returncode == 0, finished.stderr
        return finished

    return run


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return tour("cpu", tmp_path_factory.mktemp("tour"), {"track.samples": 0}, only=["train"])


@pytest.mark.parametrize("profile", DEVICES)
def test_every_command_runs_for_every_kind_of_model(simulate, on_the_cpu, tmp_path, profile):
    """`distill` only repeats the others, and takes as long as they do. So it needs STILLHOUSE_THOROUGH=1."""
    commands = [name for name in COMMANDS if name != "distill" or os.environ.get("STILLHOUSE_THOROUGH")]
    simulate(profile, "tour", DEVICES[profile], tmp_path, "engine.compile=false", "--only", *commands)
    found = json.loads((tmp_path / f"{DEVICES[profile]}.json").read_text())
    failures = [f"{kind}, {name}: {found[kind][name]}" for kind in found for name in COMMANDS]
    assert not (failures := [one for one in failures if not one.endswith((": ok", ": None"))]), "\n".join(failures)
    losses = [{kind: one["first loss"] for kind, one in kinds.items()} for kinds in (found, on_the_cpu)]
    if profile == "h100":  # these heads start from a fit, which leaves a loss so small that bf16's rounding shows
        for kind in ("classify", "regress"):
            assert losses[0].pop(kind) == pytest.approx(losses[1].pop(kind), abs=0.01)
    assert losses[0] == pytest.approx(losses[1], rel=0.02)


def on_device(recipe, profile, folder, *changes):
    keys = {"engine.device": DEVICES[profile], "engine.compile": False, "cache.dir": str(folder / "cache")}
    return json.dumps([recipe | keys | {"output": str(folder / str(n))} | one for n, one in enumerate(changes)])


@pytest.mark.parametrize("profile", ["h100", "t4"])
def test_the_host_waits_twice_in_a_text_update(simulate, recipe, teacher, tmp_path, profile):
    """For the gradient's norm and for the metrics, however many micro-batches there are."""
    windowed = tiny.save(tmp_path / "windowed", tiny.causal_lm("mistral", sliding_window=8))
    taught = {"teacher.name": teacher, "train.epochs": 2}  # live, and then cached
    runs = on_device(
        recipe | {"train.micro_batch_tokens": 160}, profile, tmp_path, {}, taught, {"model.name": windowed}
    )
    found = json.loads(simulate(profile, "counting", runs).stdout)
    assert [one["waits"] for one in found] == [[2] * 3, [2] * 6, [2] * 3]


@pytest.mark.parametrize("profile", ["t4", "mps"])
def test_a_third_of_the_memory_gives_the_same_losses(simulate, recipe, tmp_path, profile):
    rows = tiny.write_rows(tmp_path / "many.jsonl", tiny.sums(64))
    recipe |= {"data.train": rows, "train.batch_size": 32, "engine.precision": "fp32"}
    (ample,) = json.loads(simulate(profile, "counting", on_device(recipe, profile, tmp_path / "ample", {})).stdout)
    runs = on_device(recipe, profile, tmp_path / "tight", {}, {"train.micro_batch_tokens": 4096})
    tight = simulate(profile, "counting", runs, memory=ample["peak"] / 3e9)
    derived, halved = json.loads(tight.stdout)
    assert derived["curve"] == pytest.approx(ample["curve"], rel=1e-4) == halved["curve"]
    first_run, _, second_run = tight.stderr.partition("The model of step")
    assert "Out of memory" not in first_run and "Out of memory, so micro-batches now hold" in second_run
