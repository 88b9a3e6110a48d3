"""The recipes and the key reference that ship with the repository."""

from pathlib import Path

import pytest

import stillhouse
from docs.make_keys import PAGE, page
from stillhouse.config.loading import flatten, load_training_recipe
from tests import stand_ins, tiny

RECIPES = {f"runs/{path.stem}": path for path in sorted(Path(__file__).parents[2].glob("recipes/*.yaml"))}
BRIEF = {"train.max_steps": 2, "train.log_every": 1, "engine.device": "cpu", "cache.dir": "cache"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes")


def train(path):
    """First the recipes whose runs it starts from. Every other model, and all data, is a stand-in."""
    recipe = load_training_recipe(path)
    models = [recipe.model.name, recipe.model.adapter, recipe.teacher and recipe.teacher.name]
    task = stand_ins.modality_of(*models)
    for name in filter(None, models):
        if name not in RECIPES:
            stand_ins.make_model(name, task)
        elif not Path(name).exists():
            train(RECIPES[name])
    for key, named in flatten(recipe.data.model_dump()).items():
        if named and {"train", "validation", "mix"} & {*key.split(".")}:
            for name in named if isinstance(named, list) else [named]:
                stand_ins.make_data(name.replace("*", ""), task)  # a file that a glob matches
    stillhouse.train(path, BRIEF | ({"vision.max_new_tokens": 2} if task == "vision" else {}))


@pytest.mark.parametrize("output", RECIPES, ids=lambda output: Path(output).name)
def test_a_recipe_trains_into_an_output_of_its_own(output, folder, monkeypatch):
    monkeypatch.chdir(folder)
    if not Path(output).exists():
        train(RECIPES[output])
    steps = tiny.metrics(output)
    assert [row["step"] for row in steps] == [1, 2] and all(row["grad_norm"] > 0 for row in steps)
    assert list(Path(output, "model").glob("*.safetensors"))
    assert not Path(output, "skipped.jsonl").read_text()


def test_the_key_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "run python docs/make_keys.py"
