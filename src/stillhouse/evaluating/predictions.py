"""`--predictions`: a line of JSON for each answer, with its `file`, `line`, `input`, `reference` and `prediction`.

`scores` has the row's own. A set's score is their mean, by `weights` where a row has those: its fields or words.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.config.text import TextSection
from stillhouse.errors import InputError
from stillhouse.run.files import replacing
from stillhouse.tasks.text.grading import Answer, Counts, Grader
from stillhouse.tasks.text.scoring import shown

VERSION = 1
OPENING = b'{"version": '

Row = dict[str, Any]


@dataclass
class Predictions:
    rows: list[Row]
    metric: str  # the score that matters most
    baseline: float | None = None  # None: the task's own metrics have it

    def metrics(self) -> dict[str, Any]:
        found: dict[str, Any] = {"metric": self.metric}
        if (score := mean_score(self.rows, self.metric)) is not None:
            found[self.metric] = score
        return found | ({} if self.baseline is None else {f"baseline_{self.metric}": self.baseline})


def prediction_row(place: Any, given: str, reference: Any, prediction: Any, counts: Counts) -> Row:
    """`place` has a `file` and a `line`."""
    row = {"version": VERSION, "file": place.file, "line": place.line, "input": given}
    row |= {"reference": reference, "prediction": prediction}
    row["scores"] = {name: float(right / total) for name, (right, total) in counts.items() if total}
    weights = {name: int(total) for name, (_, total) in counts.items() if total > 1}
    return row | ({"weights": weights} if weights else {})


def counts_of(row: Row, metric: str) -> tuple[float, float]:
    if metric not in row["scores"]:
        return 0.0, 0.0
    weight = row.get("weights", {}).get(metric, 1)
    return row["scores"][metric] * weight, weight


def mean_score(rows: Sequence[Row], metric: str) -> float | None:
    counts = [counts_of(row, metric) for row in rows]
    total = sum(weight for _, weight in counts)
    return sum(right for right, _ in counts) / total if total else None


def reply_predictions(
    places: Sequence[Any], answers: Sequence[Answer], settings: TextSection, choices: Sequence[str] = ()
) -> Predictions:
    grader, rows = Grader(answers, settings, choices), []
    for place, one in zip(places, answers, strict=True):
        reference, prediction = shown(one.reference, one.reference_calls), shown(one.text, one.calls)
        rows.append(prediction_row(place, one.prompt, reference, prediction, grader.counts(one)))
    return Predictions(rows, grader.metric, grader.baseline())


def checked_path(name: str | Path) -> Path:
    """Earlier predictions may be replaced, and nothing else."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if path.suffix != ".jsonl":
        raise InputError(f"--predictions: the rows are JSON Lines, so end the name '{name}' with .jsonl.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            with path.open("rb") as file:
                first = file.readline()
            if first and not (first.startswith(OPENING) and b'"prediction": ' in first):
                raise InputError(f"--predictions: {path} exists, and holds something else. Choose another file.")
    except OSError as error:
        raise InputError(f"--predictions: cannot write {path}: {error.strerror}. Choose another file.") from None
    return path


def write_predictions(rows: Sequence[Row], path: Path) -> None:
    with replacing(path) as aside, aside.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_predictions(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_bytes().splitlines()))
