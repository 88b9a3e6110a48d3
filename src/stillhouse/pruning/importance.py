"""Chooses the layers and the neurons that stay."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from stillhouse.pruning.stack import Cut, Stack, columns
from stillhouse.pruning.trial import Trial
from stillhouse.terminal import progress

SHORTLIST = 4  # the layers that are tried again for each drop after the first


def choose(stack: Stack, trial: Trial | None, layers: int, width: int | None) -> Cut:
    """Without a trial nothing is measured: the layers are evenly spaced, and neurons go by their weights alone."""
    depth = len(stack.layers)
    projections = stack.projections() if width else []  # a refusal comes before the long part
    if trial:
        kept = _layers_that_matter(trial, depth, layers)
    else:
        kept = torch.linspace(0, depth - 1, layers).round().long().tolist()
    if not width:
        return Cut(kept, {})
    activity = _activity(trial, projections) if trial else {}
    neurons = {}
    for layer in kept:
        # The size of what a neuron adds to the layer's output.
        size = columns(projections[layer]).float().norm(dim=0) * activity.get(layer, 1.0)
        neurons[layer] = size.topk(width).indices.sort().values.cpu()
    return Cut(kept, neurons)


def _layers_that_matter(trial: Trial, depth: int, count: int) -> list[int]:
    """Drops one layer at a time: that whose loss, beside those already gone, moves the predictions least.

    Two layers that can stand in for each other are each cheap to lose, but not both, so costs are measured again as
    layers go. The first layer always stays: it is the dearest to lose, and several families build it differently.
    """
    costs, reached, done = dict.fromkeys(range(1, depth), 0.0), 0.0, 0
    rounds = [min(SHORTLIST, left) if left < depth - 1 else left for left in range(depth - 1, count - 1, -1)]
    with progress("Trying layers", sum(rounds)) as advance:
        for tries in rounds:
            shortlist = sorted(costs, key=costs.__getitem__)[:tries]
            for layer in shortlist:
                costs[layer] = trial.distance(trial.dropped | {layer}) - reached
                advance(done := done + 1, "")
            cheapest = min(shortlist, key=costs.__getitem__)
            reached += costs.pop(cheapest)
            trial.dropped.add(cheapest)
    return [0, *costs]


def _activity(trial: Trial, projections: list[nn.Module]) -> dict[int, Tensor]:
    """For each layer that stays, the norm [width] of each neuron's activations over all positions."""
    squares: dict[int, Tensor] = {}

    def note(layer: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        squares[layer] = squares.get(layer, 0.0) + arguments[0].flatten(0, -2).float().square().sum(0)

    trial.forget()
    with ExitStack() as held:
        for layer, projection in enumerate(projections):
            held.enter_context(projection.register_forward_pre_hook(partial(note, layer)))
        trial.distance(trial.dropped)
    return {layer: total.sqrt() for layer, total in squares.items()}
