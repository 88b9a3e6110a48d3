"""A run as its folder records it, whether it has finished, has stopped or is still going.

`report.json` holds what the other files lack:

    modality, steps   the kind of model, and the updates planned
    medium            what a model with a head reads: text, image or audio
    scores            the metrics that come from generated answers; -1 where higher is better
    sets              each validation set's digest
    samples           for each set, a list of {file, line, task, input, reference, audio, images}, with media in
                      base64, and the flags `masked` and `letters` (of a sequence)
    models            for `teacher`, `before` and `after`: parameters, bytes, first_seconds, tokens_per_second,
                      hardware, `outputs` for each set's samples, the teacher's `scores`, and a `key` of all its inputs
    notes             why something is missing

A text is a list of [characters, mark]. The mark is "", "role", "hidden", "right" or "wrong".

The teacher's part is also kept in `reports/` under `cache.dir`, so that later runs need not load it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.config.loading import flatten, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError
from stillhouse.reporting.privacy import scrubbed, short_name
from stillhouse.run import VERSION as FOLDER_VERSION
from stillhouse.run.files import write_text

FINDINGS, VERSION = "report.json", 1
TRAINING_ROWS = "training rows"  # stands for a set's name where the run has no validation

Metrics = dict[str, Any]


@dataclass
class Run:
    path: Path
    name: str
    recipe: Recipe
    weights: dict[str, str]  # the digests of the starting weights, by recipe key
    train: list[Metrics]
    validation: dict[str, dict[int, Metrics]]  # by set and step
    findings: dict[str, Any]
    step: int | None  # of the weights in `model/`

    @property
    def last_step(self) -> int:
        return max([0, *(row["step"] for row in self.train[-1:]), *(max(rows) for rows in self.validation.values())])

    @property
    def first_step(self) -> int:
        branch = self.recipe.train.branch_from
        return int(branch.rpartition("-")[2]) if branch else 0

    @property
    def base(self) -> str:
        return short_name(self.recipe.model.name)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.recipe.model_dump(mode="json"))

    @property
    def teachers(self) -> str:
        """In words. Empty for a run without distillation."""
        names = " and ".join(short_name(one.name) for one in self.recipe.all_teachers.values())
        return names or ("the log-probabilities in its rows" if self.recipe.loss.distill else "")

    def model(self, role: str) -> dict[str, Any]:
        """What was measured on a model, unless the run has saved other weights since."""
        found = self.findings.get("models", {}).get(role, {})
        return found if role != "after" or found.get("step") == self.step else {}

    def metrics(self, role: str, name: str) -> Metrics:
        """One model's metrics on one set, flat: a task's are `tasks.TASK.METRIC`."""
        rows = self.validation.get(name, {})
        if role != "teacher":
            return flatten(rows.get(self.first_step if role == "before" else self.step or -1, {}))
        teacher_metrics = {}
        for key, value in flatten(rows[min(rows)] if rows else {}).items():
            place, dot, metric = key.rpartition(".")
            # Where `accuracy` is of generated answers, the teacher's accuracy per token is another metric.
            if metric.startswith("teacher_") and (metric := metric[8:]) not in self.findings.get("scores", {}):
                teacher_metrics[place + dot + metric] = value
        return teacher_metrics | flatten(self.model("teacher").get("scores", {}).get(name, {}))

    def problems(self, name: str) -> Iterator[Metrics]:
        return read_rows(self.path / name, {"file": str, "line": int, "reason": str})


def read_run(path: Path) -> Run:
    path = path.expanduser().resolve()
    if not (path / "run.json").is_file():
        raise InputError(f"{path} is not a run: it has no run.json. Name the `output` folder of `stillhouse train`.")
    header = _read_object(path / "run.json", FOLDER_VERSION)
    if not (path / "recipe.yaml").is_file():
        raise InputError(f"The run {path} has not begun to train, so there is nothing to report. Train it first.")
    train: list[Metrics] = []
    validation: dict[str, dict[int, Metrics]] = {}
    for row in read_rows(path / "metrics.jsonl", {"step": int, "split": str}):
        if row["split"] == "train":
            train.append(row)
        else:
            validation.setdefault(str(row.get("set")), {})[row["step"]] = row
    step = _read_object(path / "model" / "stillhouse.json", None).get("step")
    recipe, weights = load_recipe(path / "recipe.yaml"), header.get("weights", {})
    return Run(path, path.name, recipe, weights, train, validation, read_findings(path), step)


def read_findings(folder: Path) -> dict[str, Any]:
    return _read_object(folder / FINDINGS, VERSION)


def write_findings(folder: Path, findings: dict[str, Any]) -> None:
    write_text(folder / FINDINGS, json.dumps(scrubbed(findings) | {"version": VERSION}))


def read_rows(path: Path, fields: dict[str, type]) -> Iterator[Metrics]:
    """The rows of a JSONL file, but for a last one that is still being written."""
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    row = json.loads(line)
                    whole = all(isinstance(row[name], kind) for name, kind in fields.items())
                except (ValueError, KeyError, TypeError):
                    whole = False
                if whole:
                    yield row
                elif line.endswith(b"\n") and line.strip():
                    raise InputError(f"{path}, line {number} is damaged. Restore the file, or remove that line.")
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None


def _read_object(path: Path, version: int | None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        later = content["version"] > (version or content["version"])
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        remedy = "Remove it, and run the training command again" if path.name == FINDINGS else "Restore it"
        raise InputError(f"{path} is damaged ({error}). {remedy}.") from None
    if later:
        raise InputError(f"{path} was written by a later stillhouse. Upgrade to read it.")
    return content
