"""The training loop. It knows no particular task, teacher, loss term or engine."""

import logging
import math
import time
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch, moved
from stillhouse.data.sampler import Sampler
from stillhouse.errors import Interrupted, StillhouseError
from stillhouse.losses.objective import Sums, add_up
from stillhouse.reporting.privacy import scrubbed
from stillhouse.run.signals import StopRequest, stop_requests
from stillhouse.teachers import TeacherOutput
from stillhouse.terminal import progress
from stillhouse.training import advice
from stillhouse.training.checkpointer import Checkpointer
from stillhouse.training.memory import within_memory
from stillhouse.training.on_policy import with_samples
from stillhouse.training.schedule import learning_rate
from stillhouse.training.state import State
from stillhouse.training.trainer import Trainer, seed_torch
from stillhouse.training.validation import describe, validate

log = logging.getLogger(__name__)

MAX_SKIPPED_IN_A_ROW = 16  # enough for fp16's loss scale to halve its way down from where it starts


def run_loop(trainer: Trainer, sampler: Sampler, checkpointer: Checkpointer) -> State:
    train, state = trainer.recipe.train, checkpointer.state
    trainer.objective.train()
    with stop_requests() as request, progress("Training", sampler.steps, state.step) as advance:
        while True:
            if _validation_due(trainer, sampler, state):
                _validate(trainer, sampler, checkpointer, request)
            signal = _agreed(trainer, request)
            finished = state.step >= sampler.steps or state.stale >= (train.patience or math.inf)
            if finished or signal or checkpointer.checkpoint_due():
                checkpointer.save_checkpoint()
            if signal:
                raise Interrupted(f"Stopped and saved at step {state.step}. Run the same command to go on.", signal)
            if finished:
                checkpointer.settle_model()
                return state
            if metrics := update(trainer, sampler, state):
                if state.step % train.log_every == 0 or state.step == sampler.steps:
                    checkpointer.record("train", metrics)
                advance(state.step, f"loss {metrics['loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s")


def update(trainer: Trainer, sampler: Sampler, state: State) -> dict[str, Any] | None:
    """One optimizer update and its metrics, or None if it was skipped."""
    recipe, world, objective, began = trainer.recipe, trainer.world, trainer.objective, time.perf_counter()
    epoch = int(sampler.epochs_at(state.position))
    if recipe.loss.on_policy:  # the student writes some of the replies, so nothing can be prefetched
        examples = with_samples(trainer, trainer.examples(sampler, state.position), state.position)
        batches = trainer.loader.micro_batches(examples, epoch)
    else:
        examples, batches = trainer.load(sampler, state.position)

    def attempt(is_retry: bool) -> list[Sums]:
        return _accumulate(
            trainer, trainer.loader.micro_batches(examples, epoch) if is_retry else batches, state.position
        )

    sums = within_memory(trainer, examples, attempt)
    lr = learning_rate(recipe.optim, state.step + 1, sampler.steps)
    grad_norm = trainer.engine.update(lr)

    if not math.isfinite(grad_norm):
        state.skipped, state.skipped_in_a_row = state.skipped + 1, state.skipped_in_a_row + 1
        log.warning("The gradient after step %d is not finite, so that update is skipped.", state.step)
        if state.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise StillhouseError(
                f"{state.skipped_in_a_row} updates in a row had a gradient that is not finite. Start again with a "
                f"lower optim.lr or a longer optim.warmup.{advice.for_overflow(recipe)}"
            )
        return None
    state.step, state.skipped_in_a_row = state.step + 1, 0
    metrics = objective.report(add_up(sums, world.sum), training=True)
    metrics |= objective.advance(metrics, state.step / sampler.steps)
    seconds = time.perf_counter() - began
    return metrics | {
        "grad_norm": grad_norm,
        "lr": lr,
        "epoch": sampler.epochs_at(state.position),
        "skipped": state.skipped,
        "seconds": seconds,
        "tokens_per_second": sum(example.size for example in examples) / seconds,
    }


def _accumulate(trainer: Trainer, batches: list[Batch], position: int) -> list[Sums]:
    """Adds up the gradients of this rank's micro-batches."""
    recipe, world, objective = trainer.recipe, trainer.world, trainer.objective
    # Counted over all micro-batches and ranks before any forward pass: a mean of their means would be wrong.
    counts = world.sum(torch.stack([objective.counts(batch) for batch in batches]).sum(0))
    collected = _collect(trainer, batches, position)

    def forward(batch: Batch, teacher_output: TeacherOutput | None, number: int) -> tuple[Tensor, Sums]:
        student_output = objective.run_student(batch, teacher_output)
        student_output.collected, student_output.place = collected, world.rank * len(batches) + number
        return objective.loss(student_output, counts)

    sums = []
    for number, batch in enumerate(batches):
        seed_torch(recipe.train.seed, position, world.rank, number)
        batch, teacher_output = trainer.run_frozen(batch, training=True)
        sums.append(trainer.engine.accumulate(forward, batch, teacher_output, number, last=number == len(batches) - 1))
    return sums


def _collect(trainer: Trainer, batches: list[Batch], position: int) -> dict[str, list[Any]]:
    """For terms over the whole update: what each `collect`s from every micro-batch of every rank (Gao et al. 2021)."""
    world, objective = trainer.world, trainer.objective
    collectors: dict[str, Any] = {
        name: term.collect for name, term in objective.terms.items() if hasattr(term, "collect")
    }
    if not collectors or len(batches) * world.size == 1:
        return {}

    def forward(batch: Batch, teacher_output: TeacherOutput | None) -> dict[str, Any]:
        student_output = objective.run_student(batch, teacher_output)
        return {name: moved(collect(student_output), torch.device("cpu")) for name, collect in collectors.items()}

    own = []
    for number, batch in enumerate(batches):
        seed_torch(trainer.recipe.train.seed, position, world.rank, number)  # the dropout of the pass that trains
        own.append(trainer.engine.infer(forward, *trainer.run_frozen(batch, training=True)))
    everyone = [found for rank in world.gather(own) for found in rank]
    return {name: [moved(found[name], world.device) for found in everyone] for name in collectors}


def _validation_due(trainer: Trainer, sampler: Sampler, state: State) -> bool:
    if not trainer.splits.validation or state.validated_at == state.step:
        return False
    every = trainer.recipe.train.eval_every
    regular = state.step % every == 0 if every else int(sampler.epochs_at(state.position)) > state.epochs_validated
    return regular or state.validated_at < 0 or state.step >= sampler.steps


def _validate(trainer: Trainer, sampler: Sampler, checkpointer: Checkpointer, request: StopRequest) -> None:
    """A stop request abandons it, leaving no trace: the resumed run finds it still due."""
    state, scores = checkpointer.state, {}
    for name in trainer.splits.validation:
        if (metrics := validate(trainer, name, lambda: _agreed(trainer, request) > 0)) is None:
            return
        scores[name] = scrubbed(metrics)  # its samples are the user's rows
    for name, metrics in scores.items():
        checkpointer.record("validation", {"set": name, **metrics})
        log.info("Step %d, %s: %s", state.step, name, describe(metrics))
    state.epochs_validated = int(sampler.epochs_at(state.position))
    key = trainer.recipe.train.best_by
    if state.judge(scores, key, trainer.task.direction(key)):
        checkpointer.save_model()


def _agreed(trainer: Trainer, request: StopRequest) -> int:
    """A signal to any rank stops them all at the same step."""
    return max(trainer.world.gather(request.signal))
