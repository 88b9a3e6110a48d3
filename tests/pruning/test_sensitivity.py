"""The neurons' weights, against the Fisher matrix's diagonal summed over every prediction and token."""

import torch

from stillhouse.config.loading import load_recipe
from stillhouse.data.records import Record
from stillhouse.pruning import sensitivity
from stillhouse.pruning.least_squares import LeastSquares
from stillhouse.pruning.predictions import Predictor
from stillhouse.pruning.stack import Stack
from stillhouse.training.build import resolve_run
from tests import tiny


def exact(model, batch, layer):
    seen = {}
    with (
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.update(a=given[0].requires_grad_())),
        layer.register_forward_hook(lambda _, __, states: seen.update(h=states.detach())),
    ):
        log_probs = model(**batch.inputs).logits[0, batch.positions].log_softmax(-1).flatten()
    [gradients] = torch.autograd.grad(log_probs, seen["a"], torch.eye(len(log_probs)), is_grads_batched=True)
    values = seen["a"].detach()[0]
    effect = log_probs.detach().exp() @ (values * gradients[:, 0]).square().sum(1)
    size = (values / seen["h"][0].norm(dim=-1, keepdim=True)).square().sum(0)
    return effect / size / layer.mlp.down_proj.weight.square().sum(0)


def test_the_random_directions_average_to_the_fisher_diagonal(tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "PRIOR", 0.0)
    task = resolve_run(load_recipe({"model.name": tiny.save(tmp_path), "model.attention": "eager"})).task
    model = task.load_frozen(task.student, torch.float32)
    batch = task.collate(list(task.encode([Record("", 1, {"text": "abc"})], "")), None)
    stack = Stack(model, None)
    with torch.no_grad():
        model.model.norm.weight[:16] = 0.1  # the predictions hardly read what the first neurons write
        stack.layers[-1].mlp.down_proj.weight[16:, :24] = 0
        predictor = Predictor(task, model, batch)
        found = sensitivity.neuron_weights(stack, stack.projections("ffn_width", 8), [batch] * 400, predictor)
    for number, layer in enumerate(stack.layers):
        wanted = exact(model, batch, layer) ** sensitivity.POWER
        torch.testing.assert_close(found[number] / found[number].mean(), wanted / wanted.mean(), rtol=0.15, atol=0)
    assert found[1][:24].max() < found[1][24:].min()


def test_a_small_neuron_stays_if_the_predictions_mind_it():
    weight, inputs = torch.diag(torch.tensor([1.0, 2.0, 3.0])), torch.eye(3)
    problem = LeastSquares(weight, None)
    problem.add(inputs, inputs @ weight.T, torch.ones(3, 1))
    assert problem.choose(2).tolist() == [1, 2]
    assert problem.choose(2, factors=torch.tensor([5.0, 1.0, 1.0])).tolist() == [0, 2]
