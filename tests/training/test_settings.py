"""Settings that a run could ignore and still train well. Each test fails if its setting does nothing."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from tests import tiny
from tests.training.test_loop import UNEVEN, own_loss


@pytest.fixture
def outputs(monkeypatch):
    """Of each feed-forward block that runs with gradients."""
    seen, forward = [], LlamaMLP.forward

    def watched(block, states):
        if torch.is_grad_enabled():
            seen.append(None)  # a recomputation stops as soon as it has what the backward pass needs
            seen[-1] = forward(block, states)
            return seen[-1]
        return forward(block, states)

    monkeypatch.setattr(LlamaMLP, "forward", watched)
    return seen


@pytest.mark.parametrize("keys", [{}, {"lora.rank": 2}])
def test_gradient_checkpointing_runs_each_block_again(recipe, tmp_path, outputs, keys):
    recipe |= keys | {"train.max_steps": 1}
    tiny.run(recipe, tmp_path / "plain")
    once = len(outputs)
    tiny.run(recipe, tmp_path / "run", train__gradient_checkpointing=True)
    assert (once, len(outputs) - once) == (2, 4)


def test_the_blocks_compute_in_the_precision_asked_for(recipe, tmp_path, outputs):
    tiny.run(recipe, tmp_path / "run", engine__precision="bf16", train__max_steps=1)
    assert {output.dtype for output in outputs} == {torch.bfloat16}


def test_betas_and_the_clipping_norm_reach_the_update(recipe, student, tmp_path):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "uneven.jsonl", UNEVEN), "train.epochs": 3}
    recipe["optim"] = {"lr": 1e-2, "schedule": "constant", "warmup": 0, "betas": [0.5, 0.6], "clip": 0.25}
    stored = tiny.last_tensors(tiny.run(recipe, tmp_path / "run").output)

    model = AutoModelForCausalLM.from_pretrained(student)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.5, 0.6), weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        own_loss(model, UNEVEN).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
    for key in ("exp_avg", "exp_avg_sq"):  # Adam hides the gradient's scale from the weights, but not from these
        expected = optimizer.state[model.model.norm.weight][key]
        torch.testing.assert_close(stored[f"{key}/model.model.norm.weight"], expected, rtol=2e-3, atol=0)


def test_each_micro_batch_draws_its_own_dropout(recipe, tmp_path, outputs):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "equal.jsonl", tiny.sums(1) * 2), "train.micro_batch_size": 1}
    tiny.run(recipe, tmp_path / "run", model__config={"attention_dropout": 0.5})
    assert len(outputs) == 4 and not torch.equal(outputs[0], outputs[2])


def test_the_teacher_has_no_dropout(recipe, tmp_path):
    for name, rate in (("steady", 0.0), ("noisy", 0.5)):
        teacher = tiny.save(tmp_path / f"{name}-teacher", tiny.causal_lm(seed=1, attention_dropout=rate))
        tiny.run(recipe, tmp_path / name, teacher__name=teacher, train__max_steps=1)
    assert tiny.curve(tmp_path / "noisy") == tiny.curve(tmp_path / "steady")


def test_loras_alpha_scales_its_gradient_and_its_dropout_changes_it(recipe, tmp_path):
    def first_norm(name, **lora):
        return tiny.curve(tiny.run(recipe, tmp_path / name, lora={"rank": 2, **lora}, train__max_steps=1).output)[1]

    plain = first_norm("plain")
    assert first_norm("alpha", alpha=12) == pytest.approx(3 * plain, rel=1e-5)
    assert first_norm("dropout", dropout=0.5) != pytest.approx(plain, rel=1e-3)
    assert json.loads((tmp_path / "alpha" / "model" / "adapter_config.json").read_bytes())["lora_alpha"] == 12


def test_log_every_and_keep(recipe, tmp_path):
    tiny.run(recipe, tmp_path / "run", train={"max_steps": 5, "log_every": 2, "save_every": 1, "keep": 3})
    assert [row["step"] for row in tiny.metrics(tmp_path / "run")] == [2, 4, 5]
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["step-3", "step-4", "step-5"]
