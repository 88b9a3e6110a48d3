import pytest
from pydantic import ValidationError

import stillhouse
from stillhouse import InputError
from stillhouse.config.loading import dump_recipe, keys, load_recipe, load_training_recipe

LEAST = ["model.name=m", "data.train=d", "output=o"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_overrides(tmp_path, encoding):
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "model: {name: né}\r\noptim:\r\n  lr: 1e-4\r\ndata.language: no\r\noutput: 2026-01-01\r\n", encoding
    )
    recipe = load_recipe(path, ["optim.clip=.5", "lora.targets=[a, b]", "data.train=a #1: [x].csv", "data.mix=007"])
    assert (recipe.model.name, recipe.optim.lr, recipe.optim.clip) == ("né", 1e-4, 0.5)
    assert (recipe.data.language, recipe.output, recipe.lora.targets) == ("no", "2026-01-01", ["a", "b"])
    assert (recipe.data.train, recipe.data.mix) == ("a #1: [x].csv", "007")
    assert load_recipe(recipe, ["lora=null"]).lora is None


def test_an_override_of_one_teacher_keeps_the_others():
    recipe = {"model.name": "m", "teachers": [{"name": "a/a", "revision": "v1"}, {"name": "b/b", "revision": "v2"}]}

    def teachers(*overrides):
        return [(one.name, one.revision, one.weight) for one in load_recipe(recipe, overrides).teachers]

    first, second = teachers()
    assert teachers("teachers.2.name=c/c") == [first, second, ("c/c", None, 1)]
    assert teachers("teachers.1.weight=3") == [first, ("b/b", "v2", 3)]
    assert teachers("teachers.0.name=c/c") == [("c/c", None, 1), second]
    assert teachers("teachers=[{name: c/c}]") == [("c/c", None, 1)]


def test_a_dumped_recipe_loads_as_it_was(tmp_path):
    recipe = load_recipe({"model.name": "1e5", "output": "no", "optim.lr": 1e-5, "data.tasks.a.prompt": "null"})
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "recipe.yaml").model_dump() == recipe.model_dump()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", r"Unknown key train\.epoch\. Did you mean train\.epochs\?"),
        ("train.lr=2", r"Did you mean optim\.lr\?"),
        ("teachr.name=t", r"Did you mean teacher\.name\?"),
        ("optim.lr=fast", r"optim\.lr: .*number.*'fast'"),
        ("optim.lr=nan", "finite"),
        ("train.batch_size=0", r"train\.batch_size"),
        ("optim.schedule=cos", "'cosine'"),
        ("teacher=big", r"such as teacher\.name"),
        ("loss.hidden=1", "needs a teacher"),
        ("loss.ce=0 loss.distill=0", "every loss weight is 0"),
        ("teacher.name=t loss.distill=0", "teach nothing"),
        ("teacher.name=t loss.taid.start=0.1", "loss.divergence=taid"),
        ("model.init=random lora.rank=4", "LoRA on random weights"),
        ("data.validation=v data.validation_share=0.1", "remove one"),
        ("data.validation_share=0 train.patience=2", "need validation"),
        ("teacher.name=t loss.jsd_beta=0.1", "loss.divergence=jsd"),
        ("teacher.name=t loss.ce=0 loss.focal=2", "raise loss.ce"),
        ("data.mix_share=0.1", "needs data.mix"),
        ("optim.schedule=linear optim.floor=0.2", "cosine"),
        ("output=null", "output is required"),
        ("verbose", "not an override"),
    ],
)
def test_mistakes_name_the_key_and_the_remedy(override, message):
    with pytest.raises(InputError, match=message):
        load_training_recipe(None, LEAST + override.split())


def test_every_key_is_described():
    assert not [key for key, field in keys() if not field.description]


def test_a_recipe_is_frozen_and_training_leaves_the_callers_alone(recipe, tmp_path):
    given = load_recipe(recipe | {"output": str(tmp_path / "run"), "lora.rank": 2, "train.max_steps": 1})
    with pytest.raises(ValidationError, match="frozen"):
        given.data.max_length = 8
    before = given.model_dump()
    stillhouse.train(given)
    assert given.model_dump() == before
    saved = load_recipe(tmp_path / "run" / "recipe.yaml")
    derived = saved.data.max_length, saved.engine.precision, saved.lora.alpha, saved.model.freeze, saved.loss.distill
    assert derived == (256, "fp32", 4, [], 0) and "q_proj" in saved.lora.targets
