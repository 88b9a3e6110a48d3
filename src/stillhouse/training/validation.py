"""Scores the student on one set. The ranks share the rows, and each row counts once."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.errors import StillhouseError
from stillhouse.losses.objective import Sums, add_up
from stillhouse.run.metrics import unit_of
from stillhouse.tasks.protocols import Baselines, CountsBytes, DirectAnswers, Scoring
from stillhouse.teachers import TeacherOutput
from stillhouse.terminal import progress
from stillhouse.training import advice
from stillhouse.training.memory import within_memory
from stillhouse.training.trainer import Trainer

ROUND = 32  # examples per rank between two looks at the stop request
GENERATING_ROUND = 256  # a batch of generation stays full only while prompts are waiting


def validate(
    trainer: Trainer,
    name: str,
    stopping: Callable[[], bool] = lambda: False,
    on_answers: Callable[[list[Example], list[Any]], None] | None = None,
) -> dict[str, Any] | None:
    """The set's metrics, or None if the run was asked to stop first. `on_answers` is shown what was scored."""
    examples, task = trainer.splits.validation[name], trainer.task
    order = np.argsort(examples.column("size"), kind="stable")  # like lengths together waste least padding
    size = GENERATING_ROUND if task.scores and task.schedules_generation else ROUND
    stride = max(size * trainer.world.size, trainer.recipe.train.batch_size)
    totals: Sums = {}
    answers: dict[int, Any] = {}
    with trainer.evaluating(), progress(f"Scoring {name}", len(order)) as advance:
        for start in range(0, len(order), stride):
            if stopping():
                return None
            numbers = order[start : start + stride].tolist()
            some = [examples[number] for number in numbers]
            sums, found = within_memory(trainer, some, partial(_measure, trainer, some))
            totals = {metric: totals.get(metric, 0) + sums[metric] for metric in sums}
            answers |= {numbers[row]: answer for row, answer in found.items()}
            advance(start + len(numbers), "")

    metrics: dict[str, Any] = trainer.objective.report(totals, training=False) | {"examples": len(examples)}
    if not metrics["tokens"] or not math.isfinite(metrics["loss"]):
        raise StillhouseError(
            f"The loss on '{name}' is {metrics['loss'] if metrics['tokens'] else 'over no tokens'}, so nothing can be "
            f"judged by it. If training made it so, lower optim.lr.{advice.for_overflow(trainer.recipe)}"
        )
    if "accuracy" in metrics:
        metrics["accuracy_per"] = "token"
    if answers and isinstance(task, Scoring):
        scored = [examples[number] for number in sorted(answers)], [answers[number] for number in sorted(answers)]
        scores = task.score(*scored)
        for data_task, values in scores.pop("tasks", {}).items():
            metrics.setdefault("tasks", {}).setdefault(data_task, {}).update(values)
        if "accuracy" in scores:  # a task whose own accuracy is per token says so among its scores
            metrics["accuracy_per"] = "row"
        metrics |= scores
        if on_answers:
            on_answers(*scored)
    if isinstance(task, CountsBytes) and (size := task.target_bytes(examples)):
        for model in ("", "teacher_"):  # unlike the loss, it compares across tokenizers
            if f"{model}loss" in metrics:
                metrics[f"{model}bits_per_byte"] = metrics[f"{model}loss"] * metrics["tokens"] / size / math.log(2)
    if isinstance(task, Baselines):
        metrics |= task.baselines(examples)
    return metrics


def _measure(trainer: Trainer, examples: list[Example], _: bool) -> tuple[Sums, dict[int, Any]]:
    """The examples' sums and, where the task scores them, the answers by their place. Both are over all ranks."""
    task, objective, world = trainer.task, trainer.objective, trainer.world
    mine = trainer.loader.split([example.size for example in examples])[world.rank]
    answers: dict[int, Any] = {}

    def forward(batch: Batch, teacher_output: TeacherOutput | None, number: int) -> Sums:
        student = objective.run_student(batch, teacher_output)
        if isinstance(task, DirectAnswers) and number < len(mine):  # the rest only keep pace with other ranks
            answers.update(zip(mine[number], task.answers(batch, student.hidden, student.head), strict=True))
        return objective.loss(student, objective.counts(batch))[1]

    def generate(task: Any) -> None:
        for places in [list(chain(*mine))] if task.schedules_generation else mine:
            generated = task.generate(objective.model, [examples[place] for place in places])
            answers.update(zip(places, generated, strict=True))

    sums = []
    for number, batch in enumerate(trainer.loader.micro_batches(examples, None)):
        sums.append(trainer.engine.infer(forward, *trainer.run_frozen(batch, training=False), number))
    if task.scores and isinstance(task, Scoring):
        if not isinstance(task, DirectAnswers):
            trainer.engine.infer(generate, task, alone=True)
        answers = {place: answer for rank in world.gather(answers) for place, answer in rank.items()}
    return add_up(sums, world.sum), answers


def describe(metrics: dict[str, Any]) -> str:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return ", ".join(f"{name} {value:.4f}{unit_of(name, metrics)}" for name, value in numbers.items())
