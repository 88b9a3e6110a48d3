"""LoRA, speech, vision and RNA runs of a release: this code gives their metrics, and resumes them."""

import json
import os
import shutil
from contextlib import chdir
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import stillhouse
from stillhouse.tasks import Task
from stillhouse.training.state import State
from tests import tiny
from tests.compatibility.make_fixtures import LONGER, MADE_IN
from tests.compatibility.make_runs import RUNS, lasting
from tests.ranks import ENGINES, USUAL, on_two_ranks

KINDS = ("lora", "speech", "vision", "rna")


@pytest.fixture(params=[f"{release.name}/{kind}" for release in sorted(RUNS.iterdir()) for kind in KINDS])
def expected(request, tmp_path, monkeypatch):
    """The test runs in a copy, whose run names the copy's files."""
    here = shutil.copytree(RUNS / request.param, tmp_path / "stored").resolve()
    for path in [*here.glob("run/*.*"), *here.glob("run/model/adapter_config.json")]:
        path.write_bytes(path.read_bytes().replace(MADE_IN.as_posix().encode(), here.as_posix().encode()))
    monkeypatch.chdir(here)
    return json.loads(Path("expected.json").read_bytes())


def assert_metrics(output, rows):
    for ours, theirs in zip(lasting(output), rows, strict=True):
        assert {key: ours.get(key) for key in theirs} == pytest.approx(theirs, rel=1e-4, abs=1e-6)


def test_a_new_run_has_the_releases_metrics_and_stored_names(expected):
    stillhouse.train("recipe.yaml", {"output": "new", "cache.enabled": False})
    assert_metrics("new", expected["stored"])
    assert tiny.last_tensors("new").keys() == tiny.last_tensors("run").keys()
    stored = json.loads(Path("run/checkpoints/step-2/state.json").read_bytes())["state"]["loop"]
    assert stored.keys() <= {field.name for field in fields(State)}


def test_the_run_resumes_from_its_checkpoint_and_cache(expected, monkeypatch):
    loaded, load = [], Task.load
    monkeypatch.setattr(Task, "load", lambda *given: loaded.append(given[1].key) or load(*given))
    cached = any(Path("cache").rglob("head.safetensors"))
    before = Path("run/metrics.jsonl").read_bytes()
    stillhouse.train("recipe.yaml", LONGER)
    assert Path("run/metrics.jsonl").read_bytes().startswith(before)
    assert_metrics("run", expected["resumed"])
    assert ("teacher" in loaded) != cached


def train_in(folder, keys):
    with chdir(folder):
        stillhouse.train("recipe.yaml", keys)


@pytest.mark.skipif(not os.environ.get("STILLHOUSE_THOROUGH"), reason="elsewhere, each engine is held to one process")
def test_two_ranks_under_each_engine_have_the_releases_metrics(expected):
    for name in USUAL:
        on_two_ranks(train_in, Path.cwd(), ENGINES[name] | {"output": name, "cache.dir": f"{name}-cache"})
        assert_metrics(name, expected["stored"])


def test_its_last_checkpoint_is_its_model(expected):
    assert json.loads(Path("run/model/stillhouse.json").read_bytes())["step"] == 2
    ours, theirs = (stillhouse.load(name).model.state_dict() for name in ("run/checkpoints/step-2", "run"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
