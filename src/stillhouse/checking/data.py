"""Statistics of the encoded data: each set's lengths, its overlap with training, and the rows that are left out.

An `identical` example has the tokens and media of a training example, under any file name. A `related` one shares only
its first user message, its recording, its first image or its `data.group_by` field.
"""

import json
import logging
from dataclasses import asdict
from typing import Any

import numpy as np

from stillhouse.data.example import Example, group_of
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.tasks import Task
from stillhouse.tasks.heads.classes import ClassTask
from stillhouse.tasks.masked.task import Masked
from stillhouse.tasks.speech.task import Speech

log = logging.getLogger(__name__)

MEASURES = np.dtype([("content", "u8"), *((name, "i8") for name in ("trained", "unknown", "samples", "frames"))])
QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
MOST_UNKNOWN = 0.001  # the share of a set's tokens from which it is worth a warning


def describe_data(task: Task, splits: Splits) -> dict[str, Any]:
    measured_train = _measure(task, splits.train)
    validation = {}
    for name, examples in splits.validation.items():
        measured = _measure(task, examples)
        validation[name] = _metrics(task, name, examples, measured)
        validation[name]["overlap"] = _overlap(
            name, examples, measured["content"], splits.train, measured_train["content"]
        )
    sources = {
        key: {
            "name": store.facts["name"],
            "rows": store.facts["rows"],
            "skipped": [_place(problem) for problem in store.problems() if not problem.cut],
            "cut": [_place(problem) for problem in store.problems() if problem.cut],
        }
        for key, store in splits.stores.items()
    }
    return {
        "modality": task.name,
        "max_length": task.recipe.data.max_length,
        "group_by": " or ".join(task.recipe.data.group_by),
        "sources": sources,
        "train": _metrics(task, "train", splits.train, measured_train),
        "validation": validation,
    }


def _measure(task: Task, examples: Examples) -> np.ndarray:
    """One entry of MEASURES for each example. Only one example is in memory at a time."""
    tokenizer = task.tokenizer
    # Byte-level tokenizers know every text, and give the part to a token that has another use.
    unknown = getattr(tokenizer, "unk_token_id", None)
    if unknown is None or unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id):
        unknown = -1

    def measures(example: Example) -> tuple[int, ...]:
        content = example.tokens.tobytes() + json.dumps(_without_paths(example.details)).encode()
        counts = np.count_nonzero(example.supervised), np.count_nonzero(example.tokens == unknown)
        frames = len(example.details.get("frames", ())) if "media" in example.details else 0
        return group_of(content), *map(int, counts), example.details.get("samples", 0), frames

    return np.fromiter((measures(examples[number]) for number in range(len(examples))), MEASURES, len(examples))


def _without_paths(value: Any) -> Any:
    """A recording or an image is the same under another name."""
    if isinstance(value, dict):
        return value.get("digest") or {name: _without_paths(item) for name, item in value.items()}
    return list(map(_without_paths, value)) if isinstance(value, list) else value


def _metrics(task: Task, name: str, examples: Examples, measured: np.ndarray) -> dict[str, Any]:
    lengths = examples.column("tokens" if task.tokenizer else "size")
    tokens, unknown = int(lengths.sum()), int(measured["unknown"].sum())
    rate = task.recipe.masked.rate if isinstance(task, Masked) else 1
    metrics = {
        "examples": len(examples),
        "repeats": len(examples) - len(np.unique(measured["content"])),
        "tokens": tokens,
        "trained_tokens": round(rate * int(measured["trained"].sum())),
        "length": _spread(lengths),
        "tasks": {one: int(mask.sum()) for one, mask in examples.labelled("task").items() if one},
    }
    if isinstance(task, Speech):
        metrics["audio_seconds"] = _spread(measured["samples"] / task.extractor.sampling_rate)
    if isinstance(task, ClassTask):
        metrics["classes"] = dict(task.count_classes(examples).most_common())
    if measured["frames"].any():
        metrics["images"] = _spread(measured["frames"])
    if unknown > MOST_UNKNOWN * tokens:
        first = examples[int(np.flatnonzero(measured["unknown"])[0])]
        log.warning(
            f"{unknown / tokens:.1%} of the tokens of '{name}' are {task.tokenizer.unk_token}: the model cannot "
            f"read that text. The first is in {first.file}, line {first.line}."
        )
    return metrics


def _spread(values: np.ndarray) -> dict[str, float]:
    found = np.quantile(values, list(QUANTILES.values()), method="inverted_cdf").tolist()
    return dict(zip(QUANTILES, found, strict=True)) | {"total": values.sum().item()}


def _overlap(
    name: str, examples: Examples, content: np.ndarray, train: Examples, train_content: np.ndarray
) -> dict[str, int]:
    """`related` examples are no copies, but a held-out split would have kept them with a training example."""
    same = np.isin(content, train_content)
    related = np.isin(examples.column("group"), train.column("group")) & ~same
    if same.any():
        first = int(same.argmax())
        ours, theirs = examples[first], train[int((train_content == content[first]).argmax())]
        log.warning(
            f"{same.sum():,} of the {len(same):,} examples of '{name}' are also in training, so its scores will "
            f"flatter the model. The first is {ours.file}, line {ours.line}, a copy of {theirs.file}, line "
            f"{theirs.line}."
        )
    return {"identical": int(same.sum()), "related": int(related.sum())}


def _place(problem: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(problem).items() if name not in ("cut", "excluded")}
