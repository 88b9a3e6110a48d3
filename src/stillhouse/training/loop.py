"""The training loop. It knows no modality, objective or engine."""

import logging
import math
import time
from typing import Any

import torch

from stillhouse.data.plan import Plan
from stillhouse.errors import Interrupted, StillhouseError
from stillhouse.run.signals import StopRequest, stop_requests
from stillhouse.terminal import progress
from stillhouse.training.keeper import Keeper
from stillhouse.training.parts import Parts, seed_torch
from stillhouse.training.schedule import learning_rate
from stillhouse.training.state import State
from stillhouse.training.validation import describe, validate

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 16  # enough for fp16's loss scale to halve its way down from where it starts


def run_loop(parts: Parts, plan: Plan, keeper: Keeper) -> State:
    train, state = parts.recipe.train, keeper.state
    parts.objective.train()
    with stop_requests() as request, progress("Training", plan.steps, state.step) as advance:
        while True:
            if _validation_due(parts, plan, state):
                _validate(parts, plan, keeper, request)
            signal = _agreed(parts, request)
            finished = state.step >= plan.steps or state.stale >= (train.patience or math.inf)
            if finished or signal or keeper.checkpoint_due():
                keeper.save_checkpoint()
            if signal:
                raise Interrupted(f"Stopped and saved at step {state.step}. Run the same command to go on.", signal)
            if finished:
                keeper.settle_model()
                return state
            if figures := update(parts, plan, state):
                if state.step % train.log_every == 0 or state.step == plan.steps:
                    keeper.record("train", figures)
                advance(state.step, f"loss {figures['loss']:.4f}  {figures['tokens_per_second']:,.0f} tokens/s")


def update(parts: Parts, plan: Plan, state: State) -> dict[str, Any] | None:
    """One optimizer update and its figures, or None if it was skipped."""
    recipe, world, began = parts.recipe, parts.world, time.perf_counter()
    size, batches = parts.batches(plan, state.position)

    # Counted over all passes and ranks before any forward pass: a mean of the passes' means would be wrong.
    counts = world.sum(torch.stack([batch.counts for batch in batches]).sum(0))
    sums = []
    for number, batch in enumerate(batches):
        seed_torch(recipe.train.seed, state.position, world.rank, number)
        sums.append(parts.learn(batch, counts, last=number == len(batches) - 1))
    lr = learning_rate(recipe.optim, state.step + 1, plan.steps)
    grad_norm = parts.engine.update(lr)

    if not math.isfinite(grad_norm):
        state.skipped, state.skipped_in_a_row = state.skipped + 1, state.skipped_in_a_row + 1
        log.warning("The gradient after step %d is not finite, so that update is skipped.", state.step)
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise StillhouseError(
                f"{state.skipped_in_a_row} updates in a row had a gradient that is not finite. Start again with a "
                "lower optim.lr or a longer optim.warmup; in fp16, try engine.precision=bf16 or fp32."
            )
        return None
    state.step, state.skipped_in_a_row = state.step + 1, 0
    figures = parts.objective.report(world.sum(torch.stack(sums).sum(0)), training=True)
    figures |= parts.objective.advance(figures, state.step / plan.steps)
    seconds = time.perf_counter() - began
    return figures | {
        "grad_norm": grad_norm,
        "lr": lr,
        "epoch": plan.epochs_at(state.position),
        "skipped": state.skipped,
        "seconds": seconds,
        "tokens_per_second": size / seconds,
    }


def _validation_due(parts: Parts, plan: Plan, state: State) -> bool:
    if not parts.sets.validation or state.validated_at == state.step:
        return False
    every = parts.recipe.train.eval_every
    regular = state.step % every == 0 if every else int(plan.epochs_at(state.position)) > state.epochs_validated
    return regular or state.step == 0 or state.step >= plan.steps


def _validate(parts: Parts, plan: Plan, keeper: Keeper, request: StopRequest) -> None:
    """A stop request abandons it, leaving no trace: the resumed run finds it still due."""
    state, scores = keeper.state, {}
    for name in parts.sets.validation:
        if (figures := validate(parts, name, lambda: _agreed(parts, request) > 0)) is None:
            return
        scores[name] = figures
    for name, figures in scores.items():
        keeper.record("validation", {"set": name, **figures})
        log.info("Step %d, %s: %s", state.step, name, describe(figures))
    state.epochs_validated = int(plan.epochs_at(state.position))
    key = parts.recipe.train.best_by
    if state.judge(scores, key, parts.modality.direction(key)):
        keeper.save_model()


def _agreed(parts: Parts, request: StopRequest) -> int:
    """A signal to any rank stops them all at the same step."""
    return max(parts.world.gather(request.signal))
