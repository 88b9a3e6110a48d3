"""Divides a cut between the axes of a model, for the least damage. Damages are taken to add up."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

Axis = tuple[str | None, str]  # a part of the model, and what is pruned in it


@dataclass
class Option:
    """One size of one axis."""

    size: int
    saved: np.ndarray  # [layers] the parameters that it saves in each layer
    damage: float = 0.0
    dropped: tuple[int, ...] = ()  # the layers that go, for the axis of layers


@dataclass
class Allocation:
    saved: int = 0
    damage: float = 0.0
    options: dict[Axis, Option] = field(default_factory=dict)

    def __add__(self, other: "Allocation") -> "Allocation":
        return Allocation(self.saved + other.saved, self.damage + other.damage, self.options | other.options)


def combinations(part: str | None, axes: dict[str, list[Option]]) -> list[Allocation]:
    """The best ways to prune one part. Nothing more is saved inside a layer that is dropped."""
    found = []
    for chosen in product(*axes.values()):
        dropped = [layer for option in chosen for layer in option.dropped]
        saved = sum(option.saved.sum() - (0 if option.dropped else option.saved[dropped].sum()) for option in chosen)
        options = {(part, axis): option for axis, option in zip(axes, chosen, strict=True)}
        found.append(Allocation(int(saved), sum(option.damage for option in chosen), options))
    return _frontier(found)


def allocate(parts: Iterable[list[Allocation]], needed: int) -> Allocation:
    """The least damaging way to save `needed` parameters or, if there is none, the way that saves most."""
    frontier = [Allocation()]
    for ways in parts:
        frontier = _frontier([ours + theirs for ours in frontier for theirs in ways], needed)
    return frontier[0]


def _frontier(ways: list[Allocation], enough: float = math.inf) -> list[Allocation]:
    """Those that no other beats in both saving and damage, the most saving first."""
    frontier: list[Allocation] = []
    for way in sorted(ways, key=lambda way: (-min(way.saved, enough), way.damage, way.saved)):
        if not frontier or way.damage < frontier[-1].damage:
            frontier.append(way)
    return frontier


def damage_curve(measured: Sequence[Option]) -> Callable[[float], float]:
    """The damage at any saving, by a power law through the one or two measured options. It is at least linear."""
    (low, low_damage), *_, (high, high_damage) = sorted(
        (float(option.saved.sum()), max(option.damage, 1e-12)) for option in [*measured, *measured]
    )
    power = 2.0 if low == high else math.log(high_damage / low_damage) / math.log(high / low)
    return lambda saved: high_damage * (saved / high) ** min(max(power, 1.0), 5.0)
