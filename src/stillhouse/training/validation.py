"""Scores the student on one set. The ranks share the rows, and each row counts once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.errors import StillhouseError
from stillhouse.terminal import progress
from stillhouse.training.trainer import Trainer

ROUND = 32  # examples per rank between two looks at the stop request


def validate(trainer: Trainer, name: str, stopping: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """The set's figures, or None if the run was asked to stop first."""
    examples: Examples = trainer.splits.validation[name]
    order = np.argsort(examples.column("size"), kind="stable")  # like lengths together waste least padding
    stride = max(ROUND * trainer.world.size, trainer.recipe.train.batch_size)
    sums = torch.zeros((), dtype=torch.float64)
    answers: dict[int, Any] = {}
    with trainer.evaluating(), progress(f"Scoring {name}", len(order)) as advance:
        for start in range(0, len(order), stride):
            if stopping():
                return None
            numbers = order[start : start + stride].tolist()
            rows = [examples[number] for number in numbers]
            measured = torch.stack([trainer.measure(batch) for batch in trainer.loader.micro_batches(rows, None)])
            sums = sums + trainer.world.sum(measured.sum(0)).double()
            if trainer.task.scores:
                for found in trainer.world.gather(trainer.engine.infer(_answers, trainer, rows, alone=True)):
                    answers |= {numbers[row]: answer for row, answer in found.items()}
            advance(start + len(rows), "")
    metrics: dict[str, Any] = trainer.objective.report(sums, training=False) | {"examples": len(examples)}
    if not metrics["tokens"] or not math.isfinite(metrics["loss"]):
        raise StillhouseError(
            f"The loss on '{name}' is {metrics['loss'] if metrics['tokens'] else 'over no tokens'}, so nothing can be "
            "judged by it. If training made it so, lower optim.lr; in fp16, try engine.precision=bf16 or fp32."
        )
    if answers:
        scores = trainer.task.score([examples[n] for n in sorted(answers)], [answers[n] for n in sorted(answers)])
        for task, values in scores.pop("tasks", {}).items():
            metrics.setdefault("tasks", {}).setdefault(task, {}).update(values)
        metrics |= scores
    return metrics | trainer.task.baselines(examples[number] for number in range(len(examples)))


def _answers(trainer: Trainer, rows: list[Example]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for numbers in trainer.loader.split([row.size for row in rows])[trainer.world.rank]:
        answers = trainer.task.generate(trainer.objective.model, [rows[number] for number in numbers])
        found.update(zip(numbers, answers, strict=True))
    return found


def describe(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if isinstance(value, float))
