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
from stillhouse.training.parts import Parts

ROUND = 32  # examples per rank between two looks at the stop request


def validate(parts: Parts, name: str, stopping: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
    """The set's figures, or None if the run was asked to stop first."""
    examples: Examples = parts.sets.validation[name]
    order = np.argsort(examples.column("size"), kind="stable")  # like lengths together waste least padding
    stride = max(ROUND * parts.world.size, parts.recipe.train.batch_size)
    sums = torch.zeros((), dtype=torch.float64)
    answers: dict[int, Any] = {}
    with parts.evaluating(), progress(f"Scoring {name}", len(order)) as advance:
        for start in range(0, len(order), stride):
            if stopping():
                return None
            numbers = order[start : start + stride].tolist()
            rows = [examples[number] for number in numbers]
            measured = torch.stack([parts.measure(batch) for batch in parts.feed.batches(rows, None)])
            sums = sums + parts.world.sum(measured.sum(0)).double()
            if parts.modality.scores:
                for found in parts.world.gather(parts.engine.infer(_answers, parts, rows, alone=True)):
                    answers |= {numbers[row]: answer for row, answer in found.items()}
            advance(start + len(rows), "")
    figures: dict[str, Any] = parts.objective.report(sums, training=False) | {"examples": len(examples)}
    if not figures["tokens"] or not math.isfinite(figures["loss"]):
        raise StillhouseError(
            f"The loss on '{name}' is {figures['loss'] if figures['tokens'] else 'over no tokens'}, so nothing can be "
            "judged by it. If training made it so, lower optim.lr; in fp16, try engine.precision=bf16 or fp32."
        )
    if answers:
        scores = parts.modality.score([examples[n] for n in sorted(answers)], [answers[n] for n in sorted(answers)])
        for task, values in scores.pop("tasks", {}).items():
            figures.setdefault("tasks", {}).setdefault(task, {}).update(values)
        figures |= scores
    return figures | parts.modality.baselines(examples[number] for number in range(len(examples)))


def _answers(parts: Parts, rows: list[Example]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for numbers in parts.feed.passes([row.size for row in rows])[parts.world.rank]:
        answers = parts.modality.generate(parts.objective.model, [rows[number] for number in numbers])
        found.update(zip(numbers, answers, strict=True))
    return found


def describe(figures: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if isinstance(value, float))
