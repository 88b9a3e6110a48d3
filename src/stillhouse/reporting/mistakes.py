"""Where a head goes wrong on each validation set: a confusion matrix or a scatter plot, and its worst mistakes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillhouse.reporting.curves import COLOURS, GREY, drawn
from stillhouse.reporting.record import Run

CLASSES = 16  # the most in a drawn matrix


@dataclass
class Matrix:
    names: list[str]
    rows: list[list[tuple[int, float]]]  # each count, and its share of its label's rows
    others: list[int]  # for each label, the answers of classes that are not drawn
    classes: int


@dataclass
class Mistakes:
    title: str
    matrix: Matrix | None
    scatter: str  # as SVG
    rows: list[dict[str, Any]]


def mistakes_of(runs: Sequence[Run]) -> list[Mistakes]:
    found = []
    for run in runs:
        for name, by_step in run.validation.items():
            if "mistakes" in (row := by_step.get(run.step or -1, {})):
                title = f"“{name}”" + f" in {run.name}" * (len(runs) > 1)
                matrix = _matrix(row["confusion"]) if "confusion" in row else None
                scatter = _scatter(row["scatter"], "rmse" in row, title) if "scatter" in row else ""
                found.append(Mistakes(title, matrix, scatter, row["mistakes"] if run.recipe.track.samples else []))
    return found


def _matrix(confusion: dict[str, dict[str, int]]) -> Matrix:
    """Of many classes, those of the commonest mix-ups."""
    counts = Counter({(label, answer): n for label, answers in confusion.items() for answer, n in answers.items()})
    everyone = sorted({name for pair in counts for name in pair})
    confused = [name for pair, _ in counts.most_common() if pair[0] != pair[1] for name in pair]
    names = sorted([*dict.fromkeys([*confused, *everyone])][:CLASSES])
    totals = [sum(confusion.get(name, {}).values()) for name in names]
    rows = [
        [(counts[label, answer], counts[label, answer] / max(1, total)) for answer in names]
        for label, total in zip(names, totals, strict=True)
    ]
    others = [total - sum(count for count, _ in row) for total, row in zip(totals, rows, strict=True)]
    return Matrix(names, rows, others, len(everyone))


def _scatter(points: list[list[float]], same_units: bool, title: str) -> str:
    labels, answers = np.array(points, float).T

    def draw(figure: Any) -> None:
        axes = figure.add_axes((0.14, 0.14, 0.83, 0.83))
        axes.scatter(labels, answers, s=9, color=COLOURS[0], alpha=0.55, linewidths=0)
        if same_units:
            axes.axline((labels.mean(), labels.mean()), slope=1, color=GREY, linestyle=(0, (4, 3)), linewidth=1.1)
        axes.set(xlabel="label", ylabel="prediction" if same_units else "cosine similarity")
        axes.grid(axis="y")

    return drawn(draw, (4.2, 3.2), title)
