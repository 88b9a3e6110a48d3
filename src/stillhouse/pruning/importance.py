"""Ranks layers, and ranks neurons where nothing is refitted."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice

import torch
from torch import Tensor, nn

from stillhouse.pruning.stack import Stack, Unprunable, columns
from stillhouse.pruning.trial import Trial
from stillhouse.terminal import progress

SHORTLIST = 4  # the layers that are tried again for each drop after the first


def drop_order(trial: Trial) -> Iterator[tuple[int, float]]:
    """The layers, each time that whose loss beside those already gone does least damage, with the damage so far.

    Two layers that can stand in for each other are each cheap to lose, but not both, so costs are measured again as
    layers go. The first layer always stays: it is the dearest to lose, and several families build it differently.
    """
    costs, reached = dict.fromkeys(range(1, len(trial.stack.layers)), 0.0), 0.0
    while costs:
        shortlist = sorted(costs, key=costs.__getitem__)[: SHORTLIST if trial.dropped else None]
        with progress(f"Trying layers, {len(trial.dropped)} dropped", len(shortlist)) as advance:
            for done, layer in enumerate(shortlist, 1):
                costs[layer] = _damage_without(trial, layer) - reached
                advance(done, "")
        ranked = sorted(costs, key=lambda layer: (layer not in shortlist, costs[layer]))
        cheapest = next((layer for layer in ranked if trial.can_drop(trial.dropped | {layer})), None)
        if cheapest is None:
            return
        if cheapest not in shortlist:
            costs[cheapest] = _damage_without(trial, cheapest) - reached
        reached += costs.pop(cheapest)
        trial.dropped.add(cheapest)
        yield cheapest, reached


def _damage_without(trial: Trial, layer: int) -> float:
    try:
        return trial.damage(trial.without(trial.dropped | {layer}))
    except KeyError:  # a later layer reads the keys and values that this one leaves for it
        return math.inf


def choose_layers(stack: Stack, trial: Trial | None, count: int) -> list[int]:
    """Without a trial nothing is measured, and the layers are evenly spaced."""
    depth = len(stack.layers)
    if trial is None:
        return torch.linspace(0, depth - 1, count).round().long().tolist()
    dropped = {layer for layer, _ in islice(drop_order(trial), depth - count)}
    if len(dropped) < depth - count:
        reason = f"its layers act by their position, so at least {depth - len(dropped)} must stay"
        raise Unprunable(stack.model.config, reason)
    return [layer for layer in range(depth) if layer not in dropped]


def choose_neurons(stack: Stack, trial: Trial | None, width: int) -> dict[nn.Module, tuple[int, Tensor]]:
    """For each feed-forward block's output map: its layer, and the neurons that add most to that layer's output.

    Without a trial they go by their weights alone.
    """
    projections = {
        stack.layers[layer].get_submodule(name): (layer, count)
        for layer, found in enumerate(stack.projections("ffn_width", width))
        for name, count in found.items()
    }
    activity = _activity(trial, list(projections)) if trial else {}
    chosen = {}
    for projection, (layer, count) in projections.items():
        sizes = columns(projection).float().norm(dim=0) * activity.get(projection, 1.0)
        chosen[projection] = layer, sizes.topk(count).indices.sort().values.cpu()
    return chosen


def _activity(trial: Trial, projections: list[nn.Module]) -> dict[nn.Module, Tensor]:
    """For each layer that stays, the norm [width] of each neuron's activations over all positions."""
    squares: dict[nn.Module, Tensor] = {}

    def note(projection: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        squares[projection] = squares.get(projection, 0.0) + arguments[0].flatten(0, -2).float().square().sum(0)

    trial.forget()
    with ExitStack() as held:
        for projection in projections:
            held.enter_context(projection.register_forward_pre_hook(note))
        list(trial.without(trial.dropped))
    return {projection: total.sqrt() for projection, total in squares.items()}
