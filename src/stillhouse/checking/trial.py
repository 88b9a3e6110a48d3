"""A few real updates and a little validation, through the loop's own code.

The trial makes the run's first update, then the one with the largest micro-batch and, if that took under five seconds,
up to six more. It then scores eight examples of each validation set on each rank, from the shortest to the longest.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stillhouse.checking.caching import scratch
from stillhouse.data.sampler import Sampler
from stillhouse.data.store import Examples
from stillhouse.training.loop import update
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer
from stillhouse.training.validation import validate

log = logging.getLogger(__name__)

SCANNED = 100_000  # updates that are weighed; of a longer run, an even sample
CANDIDATES = 32
QUICK_SECONDS, QUICK_UPDATES = 5, 6  # quick updates are too noisy to time alone, so more of them are made
VALIDATED = 8  # examples of each set, per rank


@dataclass
class Load:
    """What the sampler asks. Sizes are those of `Example.size`."""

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
    first: dict[str, Any]  # the metrics of the run's first update
    updates: int
    pace: Times  # seconds per unit of size
    validation: Times  # seconds for all sets, once


def weigh(trainer: Trainer, sampler: Sampler) -> Load:
    sizes = trainer.splits.train.column("size").astype(np.int64)
    positions = np.linspace(0, sampler.steps - 1, min(sampler.steps, SCANNED)).round().astype(int)
    drawn, (largest, totals) = np.zeros(len(sizes), bool), np.zeros((2, len(positions)), np.int64)
    for place, position in enumerate(positions.tolist()):
        numbers = sampler[position]
        drawn[numbers], largest[place], totals[place] = True, sizes[numbers].max(), sizes[numbers].sum()
    if sampler.steps > SCANNED:  # the updates in between are taken to draw other examples, while there are any
        drawn[: sampler.steps * sampler.batch_size], drawn[sampler.steps * sampler.batch_size :] = True, False

    def weight(position: int) -> tuple[int, int]:
        own = sizes[sampler[position]]
        batches = [own[numbers] for rank in trainer.loader.split(own.tolist()) for numbers in rank]
        return max(trainer.loader.cost(one.tolist()) for one in batches), own.sum()

    candidates = {*np.lexsort((totals, largest))[-CANDIDATES:], *np.argsort(totals)[-CANDIDATES:]}
    heaviest = max(positions[sorted(candidates)].tolist(), key=weight)
    return Load(heaviest, float(totals.mean()) * sampler.steps, drawn, int(sizes[drawn].sum()))


def run_trial(trainer: Trainer, sampler: Sampler, load: Load, filled: bool) -> Trial:
    """The first update makes Adam's state and warms the kernels. Only those after it show a run's memory and pace.

    If the run has a cache still to be `filled`, the work is timed twice: with an empty one, and with what that stored.
    """
    sizes, twice = trainer.splits.train.column("size"), bool(trainer.cache.held) and not filled
    trainer.objective.train()

    def tried(position: int) -> tuple[dict[str, Any], int]:
        state = State(step=position)
        while (metrics := update(trainer, sampler, state)) is None:  # as in a run, too many in a row are an error
            pass
        return metrics, int(sizes[sampler[state.position - 1]].sum())

    def pace(timed: list[tuple[dict[str, Any], int]]) -> float:
        return sum(metrics["seconds"] for metrics, _ in timed) / sum(size for _, size in timed)

    log.info("Trying the first update, and then the heaviest, that of step %d", load.heaviest + 1)
    with scratch(trainer.cache, twice) as forget:
        first, cold, cached = tried(0)[0], [], []
        for position in [load.heaviest, *range(1, min(sampler.steps, QUICK_UPDATES + 1))]:
            forget()
            cold.append(tried(position))
            if twice:
                cached.append(tried(position))
            if max(trainer.world.gather(sum(metrics["seconds"] for metrics, _ in cold + cached))) >= QUICK_SECONDS:
                break
        splits = [_time_validation(trainer, name, forget, twice) for name in trainer.splits.validation]
    trainer.engine.weights(trainer.objective.model)  # to save a sharded model, one rank gathers it
    validation = Times(sum(one.cold for one in splits), sum(one.cached for one in splits))
    return Trial(first, 1 + len(cold + cached), Times(pace(cold), pace(cached or cold)), validation)


def _time_validation(trainer: Trainer, name: str, forget: Callable[[], None], twice: bool) -> Times:
    """Scores examples of all lengths, the longest included, and scales their time to the whole set."""
    examples = trainer.splits.validation[name]
    sizes = examples.column("size")
    places = np.linspace(len(sizes) - 1, 0, min(len(sizes), VALIDATED * trainer.world.size)).round().astype(int)
    sample = examples.where(np.argsort(sizes, kind="stable")[places])

    def scored(some: Examples) -> tuple[dict[str, Any], float]:
        began = time.perf_counter()
        metrics = validate(replace(trainer, splits=replace(trainer.splits, validation={name: some})), name)
        return metrics or {}, (time.perf_counter() - began) * float(sizes.sum() / some.column("size").sum())

    forget()
    metrics, cold = scored(sample)
    if name == next(iter(trainer.splits.validation)) and (key := trainer.recipe.train.best_by) not in metrics:
        State().judge({name: scored(examples)[0]}, key, 1)  # refuses, unless only the sample lacked that metric
    return Times(cold, scored(sample)[1] if twice else cold)
