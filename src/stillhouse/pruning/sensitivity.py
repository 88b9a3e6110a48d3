"""How much the teacher's predictions mind an error in each neuron's output, from the diagonal of the Fisher matrix.

Least squares sees only the size of an error in the hidden state. With a neuron's value a, the gradient g at it, its
output weights w and the hidden state h, summed over positions:

    sensitivity = sum (a g)^2 / sum (a |w| / |h|)^2
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.pruning.least_squares import row_weights
from stillhouse.pruning.predictions import Predictor, spread
from stillhouse.pruning.stack import Stack, columns, states_of
from stillhouse.terminal import progress

PREDICTIONS = 256  # of one example
PRIOR = 0.05  # the weight of the layer's average neuron in each estimate, for those that seldom fire
POWER = 0.5  # on SmolLM2-135M-Instruct, this prunes better than 0 or 1


@dataclass
class _Call:
    """One pass through one layer's feed-forward block."""

    layer: int
    neurons: Tensor  # [..., neurons]
    weights: Tensor | None = None  # [positions, 1], once the layer has ended


def neuron_weights(
    stack: Stack, maps: Sequence[dict[str, int]], batches: Sequence[Batch], predictor: Predictor
) -> dict[int, Tensor]:
    """By layer, [neurons] what multiplies each one's saliency. `maps` are those of `Stack.projections`."""
    readers = {number: stack.layers[number].get_submodule(name) for number, own in enumerate(maps) for name in own}
    effects: dict[int, Any] = dict.fromkeys(readers, 0)
    sizes: dict[int, Any] = dict.fromkeys(readers, 0)
    random = torch.Generator().manual_seed(0)
    with progress(f"Weighing the neurons of {stack.shape.describe()}", len(batches)) as advance:
        for done, batch in enumerate(batches, 1):
            for call, gradient in _gradients(stack, readers, batch.to(stack.model.device), predictor, random):
                assert call.weights is not None
                values, gradient = (one.detach().flatten(0, -2).float() for one in (call.neurons, gradient))
                counts = gradient.any(-1, keepdim=True)  # padding bears on no prediction
                effects[call.layer] += (values * gradient).square().sum(0)
                sizes[call.layer] += (values * call.weights[: len(values)] * counts).square().sum(0)
            advance(done, "")
    found = {}
    for number, reader in readers.items():
        effect, size = effects[number], sizes[number] * columns(reader).float().square().sum(0)
        if isinstance(effect, Tensor) and 0 < effect.sum() < torch.inf:  # else no prediction depends on this layer
            found[number] = (_with_prior(effect) / _with_prior(size)) ** POWER
    return found


def _with_prior(sums: Tensor) -> Tensor:
    return sums / sums.median().clamp(min=1e-6 * sums.mean()) + PRIOR


def _gradients(
    stack: Stack, readers: dict[int, nn.Module], batch: Batch, predictor: Predictor, random: torch.Generator
) -> Iterator[tuple[_Call, Tensor]]:
    """Of the predictions in a random direction, so that their squares average to the Fisher matrix's diagonal."""
    calls: list[_Call] = []

    def note(layer: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        calls.append(_Call(layer, arguments[0].requires_grad_()))

    def weigh(layer: int, _: nn.Module, __: Any, output: Any) -> None:
        for call in calls:
            if call.layer == layer and call.weights is None:
                call.weights = row_weights(states_of(output).detach().flatten(0, -2))

    with ExitStack() as held, torch.enable_grad():
        for number, reader in readers.items():
            held.enter_context(reader.register_forward_pre_hook(partial(note, number)))
            held.enter_context(stack.layers[number].register_forward_hook(partial(weigh, number)))
        outputs = predictor.outputs(stack.model, batch.inputs, spread(batch.positions, PREDICTIONS)).float()
        direction = (2.0 * torch.randint(2, outputs.shape, generator=random) - 1).to(outputs.device)
        if predictor.is_categorical:
            outputs = outputs.log_softmax(-1)
            direction *= (outputs.detach() / 2).exp()
    if calls and outputs.requires_grad:  # a row without an image does not use the vision encoder
        gradients = torch.autograd.grad(outputs, [call.neurons for call in calls], direction, allow_unused=True)
        yield from ((call, one) for call, one in zip(calls, gradients, strict=True) if one is not None)
