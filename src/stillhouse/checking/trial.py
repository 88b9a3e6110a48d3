"""A few real updates and a little validation, through the loop's own code, and what follows for the whole run."""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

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
class Trial:
    first: dict[str, Any]  # the figures of the run's first update
    heaviest: int  # the step that needs most memory
    updates: int
    training_seconds: float  # for the whole plan
    validation_seconds: float  # for all sets, once


def run_trial(parts: Parts, plan: Plan) -> Trial:
    """The first update makes Adam's state and warms the kernels. Only those after it show a run's memory and pace."""
    sizes = parts.sets.train.column("size").astype(np.int64)
    heaviest, mean_size = _weigh(parts, plan, sizes)
    parts.objective.train()

    def tried(position: int) -> tuple[dict[str, Any], int]:
        state = State(step=position)
        while (figures := update(parts, plan, state)) is None:  # as in a run, too many in a row are an error
            pass
        return figures, int(sizes[plan[state.position - 1]].sum())

    log.info("Trying the first update, and then the heaviest, that of step %d", heaviest + 1)
    first, timed = tried(0)[0], [tried(heaviest)]
    for position in range(1, min(plan.steps, QUICK_UPDATES + 1)):
        if max(parts.world.gather(sum(figures["seconds"] for figures, _ in timed))) >= QUICK_SECONDS:
            break
        timed.append(tried(position))
    pace = sum(figures["seconds"] for figures, _ in timed) / sum(size for _, size in timed)
    validation = sum(_time_validation(parts, name) for name in parts.sets.validation)
    parts.engine.weights(parts.objective.model)  # to save a sharded model, one rank gathers it
    return Trial(first, heaviest + 1, 1 + len(timed), pace * mean_size * plan.steps, validation)


def validations(parts: Parts, plan: Plan, done: int) -> int:
    """How many the run has still to make, after `done` steps."""
    if not parts.sets.validation or done >= plan.steps:
        return 0
    if every := parts.recipe.train.eval_every:
        return math.ceil(plan.steps / every) - done // every + (done == 0)
    return math.ceil(plan.epochs_at(plan.steps)) - int(plan.epochs_at(done)) + (done == 0)


def _weigh(parts: Parts, plan: Plan, sizes: np.ndarray) -> tuple[int, float]:
    """The position of the update with the largest forward pass, and the mean size of an update."""
    positions = np.linspace(0, plan.steps - 1, min(plan.steps, SCANNED)).round().astype(int)
    drawn = (sizes[plan[position]] for position in positions.tolist())
    largest, totals = np.array([(one.max(), one.sum()) for one in drawn]).T

    def weight(position: int) -> tuple[int, int]:
        own = sizes[plan[position]]
        passes = [own[numbers] for rank in parts.feed.passes(own.tolist()) for numbers in rank]
        return max(one.sum() if parts.modality.packs else len(one) * one.max() for one in passes), own.sum()

    candidates = {*np.lexsort((totals, largest))[-CANDIDATES:], *np.argsort(totals)[-CANDIDATES:]}
    return max(positions[sorted(candidates)].tolist(), key=weight), float(totals.mean())


def _time_validation(parts: Parts, name: str) -> float:
    """Scores examples of all lengths, the longest included, and scales their time to the whole set."""
    examples = parts.sets.validation[name]
    sizes = examples.column("size")
    places = np.linspace(len(sizes) - 1, 0, min(len(sizes), VALIDATED * parts.world.size)).round().astype(int)
    chosen = np.argsort(sizes, kind="stable")[places]

    def scored(some: Examples) -> dict[str, Any]:
        return validate(replace(parts, sets=replace(parts.sets, validation={name: some})), name) or {}

    began = time.perf_counter()
    figures = scored(examples.where(chosen))
    seconds = (time.perf_counter() - began) * float(sizes.sum() / sizes[chosen].sum())
    if name == next(iter(parts.sets.validation)) and (key := parts.recipe.train.best_by) not in figures:
        State().judge({name: scored(examples)}, key, 1)  # refuses, unless only the sample lacked that figure
    return seconds
