"""A loss term, a teacher and an optimizer that the package does not know. Each is one file, and touches no other."""

import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import cross_entropy

from stillhouse import InputError, Interrupted
from stillhouse.engines import Engine
from stillhouse.engines.optimizers import OPTIMIZERS
from stillhouse.losses.terms import LossTerm
from stillhouse.teachers import Teacher
from tests import tiny

TEXTS = ["one and two", "three", "four, five and six", "seven"]


@pytest.fixture
def add(monkeypatch):
    """Imports a file, for this test only."""
    monkeypatch.setattr(LossTerm, "named", dict(LossTerm.named))
    monkeypatch.setattr(Teacher, "known", list(Teacher.known))
    with patch.dict(OPTIMIZERS):
        yield lambda name: runpy.run_path(str(Path(__file__).with_name(name)))


@pytest.fixture
def recipe(recipe, tmp_path):
    rows = [{"input_ids": tiny.tokenizer()(text)["input_ids"]} for text in TEXTS]
    return recipe | {"data.train": tiny.write_rows(tmp_path / "ids.jsonl", rows)}


def plain(model):
    """The model's own logits, final states and targets on all the texts, in float64."""
    rows = [torch.tensor(tiny.tokenizer()(text)["input_ids"]) for text in TEXTS]
    outputs = [model.double()(row[None, :-1], output_hidden_states=True) for row in rows]
    logits, states = torch.cat([one.logits[0] for one in outputs]), [one.hidden_states[-1][0] for one in outputs]
    return logits, torch.cat(states), torch.cat([row[1:] for row in rows])


def gradient_norm(model, loss):
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()


@pytest.mark.parametrize("micro_batch_size", [4, 1])
def test_loss_terms(add, recipe, micro_batch_size, tmp_path):
    recipe |= {"loss.terms": {"entropy": 0.3, "variance": 0.1}, "train.micro_batch_size": micro_batch_size}
    with pytest.raises(InputError, match="'entropy' is not one of"):
        tiny.run(recipe, tmp_path / "run")
    add("entropy.py")
    tiny.run(recipe, tmp_path / "run")
    logits, states, targets = plain(model := tiny.causal_lm())
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()
    variance = states.var(0, correction=0).sum()
    loss = cross_entropy(logits, targets) + 0.3 * entropy + 0.1 * variance
    [row] = tiny.metrics(tmp_path / "run")
    expected = [entropy.item(), variance.item(), loss.item(), gradient_norm(model, loss)]
    assert [row["entropy"], row["variance"], row["loss"], row["grad_norm"]] == pytest.approx(expected, rel=1e-5)


def test_a_teacher_that_is_no_model(add, recipe, tmp_path, reports):
    add("smoothing.py")
    recipe |= {"teacher.name": "smoothing", "loss.ce": 0, "data.validation": recipe["data.train"]}
    result = tiny.run(recipe, tmp_path / "run", train__best_by="forward_kl")
    logits, _, targets = plain(model := tiny.causal_lm())
    smoothed = cross_entropy(logits, targets, label_smoothing=0.1)
    entropy = torch.special.entr(torch.tensor([0.9 + 0.1 / 259, *[0.1 / 259] * 258])).sum()
    expected = [(smoothed - entropy).item(), gradient_norm(model, smoothed)]
    assert tiny.curve(tmp_path / "run") == pytest.approx(expected, rel=1e-5)
    assert result.before["validation"]["forward_kl"] == pytest.approx(expected[0], rel=1e-5)
    assert result.before["validation"]["teacher_accuracy"] == 1 and (result.output / "report.html").exists()


def test_an_optimizer_with_other_state_resumes_exactly(add, recipe, tmp_path, monkeypatch):
    recipe |= {"optim.name": "muon", "train": {"batch_size": 2, "max_steps": 5, "save_every": 2}}
    with pytest.raises(InputError, match="'muon' is not one of adamw"):
        tiny.run(recipe, tmp_path / "run")
    add("muon.py")
    with pytest.raises(InputError, match="DeepSpeed runs adamw only"):
        tiny.run(recipe, tmp_path / "run", engine__zero_stage=2)
    tiny.run(recipe, tmp_path / "unbroken")

    update, updates = Engine.update, []

    def dying(engine, lr):
        updates.append(lr)
        if len(updates) == 4:
            raise Interrupted("killed", 9)
        return update(engine, lr)

    monkeypatch.setattr(Engine, "update", dying)
    with pytest.raises(Interrupted):
        tiny.run(recipe, tmp_path / "run")
    tiny.run(recipe, tmp_path / "run")
    assert len(updates) == 4 + 3  # from the checkpoint of step 2
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    stored = tiny.last_tensors(tmp_path / "run")
    assert {name.split("/")[0] for name in stored if "q_proj" in name} == {"weight", "momentum_buffer"}
    assert {name.split("/")[0] for name in stored if "norm" in name} == {"weight", "exp_avg", "exp_avg_sq"}
