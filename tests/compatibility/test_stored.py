"""What users stored with a release opens whole in this one. Each folder of fixtures/ is one release's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import stillhouse
from stillhouse.config.loading import flatten, load_recipe
from stillhouse.data.indexing import Indexer
from stillhouse.tasks import Task
from stillhouse.tasks.text.labelling import TextLabeller
from stillhouse.tasks.text.task import Text
from tests import tiny
from tests.compatibility.make_fixtures import FIXTURES, LONGER, MADE_IN
from tests.reporting.pages import Page, findings


@pytest.fixture(params=sorted(path.name for path in FIXTURES.iterdir() if path.is_dir()), autouse=True)
def expected(request, tmp_path, monkeypatch):
    """The test runs in a copy, whose run names the copy's files."""
    here = shutil.copytree(FIXTURES / request.param, tmp_path / "stored").resolve()
    for path in (here / "run").glob("*.*"):
        path.write_bytes(path.read_bytes().replace(MADE_IN.as_posix().encode(), here.as_posix().encode()))
    monkeypatch.chdir(here)
    return json.loads(Path("expected.json").read_bytes())


def forbid(monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, lambda *_: pytest.fail(f"{owner.__name__}.{method} did the stored work again"))


def assert_resumes(recipe, expected):
    before = Path("run/metrics.jsonl").read_bytes()
    assert stillhouse.train(recipe, LONGER).steps == 4
    assert Path("run/metrics.jsonl").read_bytes().startswith(before)  # with its times: no step was made again
    assert tiny.curve("run") == pytest.approx(expected["curve"], rel=1e-4)


def test_a_resolved_recipe_keeps_every_value():
    stored = flatten(yaml.safe_load(Path("run/recipe.yaml").read_bytes()))
    read = flatten(load_recipe("run/recipe.yaml").model_dump(mode="json"))
    assert {key: read.get(key) for key in stored} == stored


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
def test_the_run_resumes_on_the_labelled_rows_without_its_cache(recipe, expected):
    """Steps 3 and 4 depend on the weights, Adam's moments, the projection, TAID's state and the order of the rows."""
    shutil.rmtree("cache")
    assert_resumes(recipe, expected)


@pytest.fixture
def stored_paths(monkeypatch):
    """An index is found by its data's path too, so the files are given the paths that they had."""
    index = Indexer.index

    def as_stored(self, source, labels):
        return index(self, replace(source, name=(MADE_IN / Path(source.name).name).as_posix()), labels)

    monkeypatch.setattr(Indexer, "index", as_stored)


def test_the_index_stands_in_for_the_tokenizer(expected, stored_paths, monkeypatch):
    forbid(monkeypatch, Text, "encode")
    assert_resumes("recipe.yaml", expected)
    assert json.loads(Path("run/skipped.jsonl").read_bytes())["line"] == 7


def test_the_run_keeps_to_its_index_after_another_run_read_the_rows_differently(expected, stored_paths, monkeypatch):
    encode = Text.encode
    monkeypatch.setattr(Text, "encode", lambda *given: reversed(list(encode(*given))))
    stillhouse.train("recipe.yaml", {"output": "other"})
    digests = [json.loads(Path(run, "run.json").read_bytes())["data"] for run in ("run", "other")]
    assert digests[0] != digests[1]
    assert_resumes("recipe.yaml", expected)


def test_the_cache_stands_in_for_the_teacher(expected, monkeypatch):
    load = Task.load

    def student_only(self, source, dtype):
        assert source.key == "model", "the teacher was loaded"
        return load(self, source, dtype)

    monkeypatch.setattr(Task, "load", student_only)
    assert_resumes("recipe.yaml", expected)


def test_the_model_scores_what_it_did(expected):
    assert stillhouse.evaluate("run", "validation.csv")["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_the_report_shows_the_stored_figures_and_samples(expected):
    page = Page(stillhouse.report("run"))
    assert page.row("Student after")["Loss"] == f"{expected['loss']:.3f}"
    assert findings(Path("run"))["samples"]["validation"][0]["input"][0][0] in page.text
    assert "Tokens per second" in page.text and "validation.csv" in page.text and "is empty" in page.text


def test_the_journal_gives_the_labels_again(monkeypatch):
    before = Path("labelled.jsonl").read_bytes()
    Path("labelled.jsonl").unlink()
    forbid(monkeypatch, TextLabeller, "answer")
    assert stillhouse.label("teacher", "prompts.txt", output="labelled.jsonl")["kept"] == 5
    assert Path("labelled.jsonl").read_bytes() == before
