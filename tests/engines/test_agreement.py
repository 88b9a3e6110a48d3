"""The number of ranks and the engine change the speed and nothing else."""

import json
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from stillhouse import StillhouseError
from stillhouse.engines import Engine
from stillhouse.losses.objective import Objective
from tests import tiny
from tests.ranks import ENGINES, USUAL, assert_engines_agree, assert_same_metrics, on_two_ranks

UNEVEN = [{"question": f"q{n}", "answer": "x" * n} for n in (1, 2, 7, 30)]
WITH_OFFLOAD = (*USUAL, "zero2-offload", "zero3-offload")
PROMPT = torch.arange(3, 20)[None]


@pytest.fixture
def uneven(recipe, tmp_path):
    """Five rows, four to an update: each second update leaves a rank with none, and so does the validation."""
    recipe["data.train"] = tiny.write_rows(tmp_path / "uneven.jsonl", [*UNEVEN, *tiny.sums(1)])
    recipe["data.validation"] = tiny.write_rows(tmp_path / "one.jsonl", tiny.sums(1, start=7))
    return recipe | {"train.epochs": 2, "train.micro_batch_size": 1, "optim.weight_decay": 0.1, "optim.lr": 3e-3}


def logits(folder):
    auto_class = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    with torch.no_grad():
        return auto_class.from_pretrained(folder, dtype=torch.float32)(input_ids=PROMPT).logits


def assert_same_models(tmp_path, engines):
    def names(run):
        return {path.name: path.suffix == ".safetensors" and set(load_file(path)) for path in (run / "model").iterdir()}

    for name in engines:
        assert names(tmp_path / name) == names(tmp_path / "one")  # so no teacher, and tied weights once
        assert tiny.last_tensors(tmp_path / name).keys() == tiny.last_tensors(tmp_path / "one").keys()
        torch.testing.assert_close(*(logits(tmp_path / run / "model") for run in (name, "one")), atol=2e-4, rtol=0)


def test_all_weights_with_tied_embeddings(uneven, tmp_path):
    assert_engines_agree(uneven, tmp_path, ENGINES)
    assert tiny.metrics(tmp_path / "one")[0]["grad_norm"] > 1  # so clipping took part
    assert [row["examples"] for row in tiny.metrics(tmp_path / "zero3", "validation")] == [1, 1, 1]
    assert_same_models(tmp_path, ENGINES)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 3}], ids=["full", "lora"])
def test_distilling(uneven, teacher, tmp_path, lora):
    """From a bf16 checkpoint, which the sharding engines load as it is. TAID's t is among the figures compared."""
    uneven |= lora | {"model.name": tiny.save(tmp_path / "half", tiny.causal_lm().bfloat16()), "teacher.name": teacher}
    uneven |= {"loss.divergence": "taid", "loss.taid.alpha": 0.9, "loss.hidden": 0.5}
    assert_engines_agree(uneven | {"train.gradient_checkpointing": True}, tmp_path, WITH_OFFLOAD)
    assert_same_models(tmp_path, WITH_OFFLOAD)


def test_untied_frozen_parts_and_sizes_that_the_ranks_do_not_divide(uneven, tmp_path):
    model = tiny.causal_lm(tie_word_embeddings=False, hidden_size=33, num_attention_heads=3, head_dim=8,
                           num_key_value_heads=1, intermediate_size=47, mlp_bias=True)  # fmt: skip
    uneven |= {"model.name": tiny.save(tmp_path / "odd", model), "model.freeze": "embed_tokens,layers.0"}
    assert_engines_agree(uneven, tmp_path)
    assert_same_models(tmp_path, USUAL)


def test_buffers_are_not_rounded_to_the_files_dtype(recipe, tmp_path):
    """Gemma multiplies its embeddings by the root of their width."""
    model = tiny.causal_lm("gemma3_text", head_dim=8, hidden_size=40).bfloat16()
    recipe |= {"model.name": tiny.save(tmp_path / "gemma", model), "train.max_steps": 2, "optim.lr": 1e-3}
    assert_engines_agree(recipe, tmp_path, ["fsdp", "zero3"])


def test_weights_are_not_rounded_to_the_dtype_that_their_config_claims(recipe, tmp_path):
    config = Path(tiny.save(tmp_path / "mislabelled")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    assert_engines_agree(recipe | {"model.name": str(config.parent), "train.max_steps": 1}, tmp_path, ["fsdp"])


def test_a_mixture_of_experts(uneven, tmp_path):
    model = tiny.causal_lm("mixtral", num_local_experts=8, num_experts_per_tok=2)
    assert_engines_agree(uneven | {"model.name": tiny.save(tmp_path / "moe", model), "loss.balance": 0}, tmp_path)


@pytest.mark.parametrize(("precision", "engines"), [("bf16", (*USUAL, "zero1")), ("fp16", ("fsdp", "zero1", "zero3"))])
def test_16_bit_precision(uneven, teacher, tmp_path, precision, engines):
    uneven |= {"engine.precision": precision, "teacher.name": teacher, "optim.lr": 1e-5, "train.epochs": 1}
    assert_engines_agree(uneven, tmp_path, engines, tolerance=3e-2)
    expected = {name: value for name, value in tiny.last_tensors(tmp_path / "one").items() if "weight/" in name}
    for name in engines:  # masters rounded to 16 bits would be off by 1e-4 or more
        assert json.loads((tmp_path / name / "model" / "config.json").read_text())["dtype"] == "float32"
        found = tiny.last_tensors(tmp_path / name)
        torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=5e-5, rtol=0)


def test_lora_in_bf16(uneven, tmp_path):
    uneven |= {"engine.precision": "bf16", "lora.rank": 2, "train.epochs": 1, "optim.lr": 1e-4}
    assert_engines_agree(uneven, tmp_path, tolerance=3e-2)


def poisoned(recipe, output, updates):
    """Trains with a loss that is NaN on the last rank only, in the given updates."""
    loss, update, done = Objective.loss, Engine.update, []
    last = not distributed.is_initialized() or distributed.get_rank() == 1

    def spoilt(self, *arguments):
        value, sums = loss(self, *arguments)
        return value * (math.nan if last and self.training and len(done) in updates else 1), sums

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Objective, "loss", spoilt)
        patch.setattr(Engine, "update", lambda self, lr: (update(self, lr), done.append(lr))[0])
        tiny.run(recipe, output)


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(recipe, tmp_path):
    poisoned(recipe, tmp_path / "one", [1])
    assert [row["skipped"] for row in tiny.metrics(tmp_path / "one")] == [0, 1, 1]
    for name in (*WITH_OFFLOAD, "zero0", "zero1"):
        on_two_ranks(poisoned, recipe | ENGINES[name], tmp_path / name, [1])
        assert_same_metrics(tmp_path / name, tmp_path / "one")
    on_two_ranks(poisoned, recipe | ENGINES["zero2"] | {"engine.precision": "bf16"}, tmp_path / "bf16", [1])
    assert_same_metrics(tmp_path / "bf16", tmp_path / "one", 0.1)
    with pytest.raises(StillhouseError, match="16 updates in a row"):
        on_two_ranks(poisoned, recipe | ENGINES["fsdp"], tmp_path / "all", range(99))


def test_early_stopping_is_decided_together(uneven, tmp_path):
    assert_engines_agree(uneven | {"optim.lr": 0, "train.patience": 2, "train.eval_every": 1}, tmp_path)
    assert [path.name for path in Path(tmp_path / "fsdp" / "checkpoints").iterdir()] == ["step-3"]
