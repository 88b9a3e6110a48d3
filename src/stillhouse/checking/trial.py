"""A few real updates and a little validation, through the loop's own code."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.checking.caching import scratch
from stillhouse.data.plan import Plan
from stillhouse.data.store import Examples
from stillhouse.training.loop import update
from stillhouse.training.parts import Parts
from stillhouse.training.state import State
from stillhouse.training.validation import validate

log = logging.getLogger(__name__)

SCANNED = 100_000  # updates of the plan that are weighed; of a longer plan, an even sample
CANDIDATES = 32
QUICK_SECONDS, QUICK_UPDATES = 5, 6  # quick updates are too noisy to time alone, so more of them are made
VALIDATED = 8  # examples of each set, per rank


@dataclass
class Load:
    """What the plan asks. Sizes are those of `Example.size`."""

    heaviest: int  # the position of the update with the largest forward pass
    size: float  # of all updates together
    drawn: np.ndarray  # [training examples] bool: the run meets it
    drawn_size: int  # of those, each once


@dataclass
class Times:
    cold: float  # with nothing in the cache
    cached: float


@dataclass
class Trial:
    first: dict[str, Any]  # the figures of the run's first update
    updates: int
    pace: Times  # seconds per unit of size
    validation: Times  # seconds for all sets, once


def weigh(parts: Parts, plan: Plan) -> Load:
    sizes = parts.sets.train.column("size").astype(np.int64)
    positions = np.linspace(0, plan.steps - 1, min(plan.steps, SCANNED)).round().astype(int)
    drawn, (largest, totals) = np.zeros(len(sizes), bool), np.zeros((2, len(positions)), np.int64)
    for place, position in enumerate(positions.tolist()):
        numbers = plan[position]
        drawn[numbers], largest[place], totals[place] = True, sizes[numbers].max(), sizes[numbers].sum()
    if plan.steps > SCANNED:  # the updates in between are taken to draw other examples, while there are any
        drawn[: plan.steps * plan.batch_size], drawn[plan.steps * plan.batch_size :] = True, False

    def weight(position: int) -> tuple[int, int]:
        own = sizes[plan[position]]
        passes = [own[numbers] for rank in parts.feed.passes(own.tolist()) for numbers in rank]
        return max(one.sum() if parts.modality.packs else len(one) * one.max() for one in passes), own.sum()

    candidates = {*np.lexsort((totals, largest))[-CANDIDATES:], *np.argsort(totals)[-CANDIDATES:]}
    heaviest = max(positions[sorted(candidates)].tolist(), key=weight)
    return Load(heaviest, float(totals.mean()) * plan.steps, drawn, int(sizes[drawn].sum()))


def run_trial(parts: Parts, plan: Plan, load: Load, filled: bool) -> Trial:
    """The first update makes Adam's state and warms the kernels. Only those after it show a run's memory and pace.

    If the run has a cache still to be `filled`, the work is timed twice: with an empty one, and with what that stored.
    """
    sizes, twice = parts.sets.train.column("size"), bool(parts.cache.held) and not filled
    parts.objective.train()

    def tried(position: int) -> tuple[dict[str, Any], int]:
        state = State(step=position)
        while (figures := update(parts, plan, state)) is None:  # as in a run, too many in a row are an error
            pass
        return figures, int(sizes[plan[state.position - 1]].sum())

    def pace(timed: list[tuple[dict[str, Any], int]]) -> float:
        return sum(figures["seconds"] for figures, _ in timed) / sum(size for _, size in timed)

    log.info("Trying the first update, and then the heaviest, that of step %d", load.heaviest + 1)
    with scratch(parts.cache, twice) as forget:
        first, cold, cached = tried(0)[0], [], []
        for position in [load.heaviest, *range(1, min(plan.steps, QUICK_UPDATES + 1))]:
            forget()
            cold.append(tried(position))
            if twice:
                cached.append(tried(position))
            if max(parts.world.gather(sum(figures["seconds"] for figures, _ in cold + cached))) >= QUICK_SECONDS:
                break
        sets = [_time_validation(parts, name, forget, twice) for name in parts.sets.validation]
    parts.engine.weights(parts.objective.model)  # to save a sharded model, one rank gathers it
    validation = Times(sum(one.cold for one in sets), sum(one.cached for one in sets))
    return Trial(first, 1 + len(cold + cached), Times(pace(cold), pace(cached or cold)), validation)


def _time_validation(parts: Parts, name: str, forget: Callable[[], None], twice: bool) -> Times:
    """Scores examples of all lengths, the longest included, and scales their time to the whole set."""
    examples = parts.sets.validation[name]
    sizes = examples.column("size")
    places = np.linspace(len(sizes) - 1, 0, min(len(sizes), VALIDATED * parts.world.size)).round().astype(int)
    sample = examples.where(np.argsort(sizes, kind="stable")[places])

    def scored(some: Examples) -> tuple[dict[str, Any], float]:
        began = time.perf_counter()
        figures = validate(replace(parts, sets=replace(parts.sets, validation={name: some})), name)
        return figures or {}, (time.perf_counter() - began) * float(sizes.sum() / some.column("size").sum())

    forget()
    figures, cold = scored(sample)
    if name == next(iter(parts.sets.validation)) and (key := parts.recipe.train.best_by) not in figures:
        State().judge({name: scored(examples)[0]}, key, 1)  # refuses, unless only the sample lacked that figure
    return Times(cold, scored(sample)[1] if twice else cold)
