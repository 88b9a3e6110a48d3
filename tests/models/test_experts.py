"""LoRA on mixtures of experts. The sweep in tests/families holds each family to its own loss."""

import json

import pytest
import yaml
from peft import AutoPeftModelForCausalLM

import stillhouse
from stillhouse import InputError
from tests import tiny
from tests.families.checks import ROWS, own_loss
from tests.families.tiny_models import tiny_model
from tests.ranks import assert_engines_agree

LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@pytest.fixture
def recipe(recipe, request, tmp_path):
    model = tiny.save(tmp_path / "model", tiny_model(getattr(request, "param", "qwen2_moe")))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    keys = {"model.name": model, "data.train": rows, "data.validation": rows, "lora.rank": 4, "loss.balance": 0}
    return recipe | keys


def assert_loads(result, recipe):
    """Here and in plain PEFT, with the loss that it had in training."""
    expected = pytest.approx(result.after["validation"]["loss"], rel=1e-5)
    assert result.before["validation"]["loss"] != expected
    assert stillhouse.evaluate(result.model, recipe["data.train"], {"text.generate": False})["loss"] == expected
    assert own_loss(AutoPeftModelForCausalLM.from_pretrained(result.model)).item() == expected


@pytest.mark.parametrize("targets", [None, LINEAR, ["experts"]])
def test_routed_experts_are_adapted_by_default_or_by_name_beside_a_shared_one(recipe, tmp_path, targets):
    result = tiny.run(recipe, tmp_path / "run", lora__targets=targets)
    moved = [weight.any() for name, weight in tiny.last_tensors(result.output).items() if ".experts." in name]
    assert len(moved) == (0 if targets == LINEAR else 4 * 2 * 2 * 3)  # layers, matrices, A and B, with Adam's moments
    assert any(moved) == (targets != LINEAR)
    assert_loads(result, recipe)


@pytest.mark.parametrize("recipe", ["qwen2_moe", "glm4_moe"], indirect=True)
def test_an_adapter_of_the_first_release_loads_and_its_run_resumes(recipe, tmp_path):
    """That release saved bare names as the targets, recorded no revision, and left the routed experts out."""
    result = tiny.run(recipe, tmp_path / "run", lora__targets=LINEAR)
    file = result.model / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"target_modules": LINEAR}))
    loss = stillhouse.evaluate(result.model, recipe["data.train"], {"text.generate": False})["loss"]
    assert loss == pytest.approx(result.after["validation"]["loss"], rel=1e-5)
    assert_loads(tiny.run(recipe, tmp_path / "later", model__adapter=str(result.model)), recipe)

    saved = yaml.safe_load((result.output / "recipe.yaml").read_bytes())
    del saved["model"]["revision"]
    (result.output / "recipe.yaml").write_text(yaml.safe_dump(saved))
    assert tiny.run(recipe, tmp_path / "run", train__epochs=2).steps == 2


def test_dropout_leaves_the_experts_out_and_says_so(recipe, tmp_path, caplog):
    with pytest.raises(InputError, match="cannot apply it to routed experts"):
        tiny.run(recipe, tmp_path / "run", lora={"dropout": 0.1, "targets": "experts"})
    assert_loads(tiny.run(recipe, tmp_path / "run", lora__dropout=0.1), recipe)
    assert "they stay frozen" in caplog.text


def test_adapted_experts_under_each_engine_and_gradient_checkpointing(recipe, tmp_path):
    assert_engines_agree(recipe | {"train.max_steps": 3, "train.gradient_checkpointing": True}, tmp_path)


@pytest.mark.parametrize("recipe", ["laguna"], indirect=True)
def test_adapters_that_peft_would_lose_are_not_trained_and_earlier_ones_load_here(
    recipe, tmp_path, caplog, monkeypatch
):
    assert_loads(tiny.run(recipe, tmp_path / "run"), recipe)
    assert "shared_experts" in caplog.text
    monkeypatch.setattr("stillhouse.models.lora._freeze_unloadable", lambda _: None)
    earlier = tiny.run(recipe, tmp_path / "earlier")
    loss = stillhouse.evaluate(earlier.model, recipe["data.train"], {"text.generate": False})["loss"]
    assert loss == pytest.approx(earlier.after["validation"]["loss"], rel=1e-5)
