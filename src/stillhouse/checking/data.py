"""Figures of the encoded data: each set's lengths, its overlap with training, and the rows that are left out."""

import json
import logging
from dataclasses import asdict
from typing import Any

import numpy as np

from stillhouse.data.example import Example, group_of
from stillhouse.data.sets import Sets
from stillhouse.data.store import Examples
from stillhouse.tasks import Modality
from stillhouse.tasks.masked.modality import Masked
from stillhouse.tasks.speech.modality import Speech

log = logging.getLogger(__name__)

MEASURES = np.dtype([("content", "u8"), *((name, "i8") for name in ("trained", "unknown", "samples", "frames"))])
QUANTILES = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
MOST_UNKNOWN = 0.001  # the share of a set's tokens from which it is worth a warning


def describe_data(modality: Modality, sets: Sets) -> dict[str, Any]:
    taught = _measure(modality, sets.train)
    validation = {}
    for name, examples in sets.validation.items():
        measured = _measure(modality, examples)
        validation[name] = _figures(modality, name, examples, measured)
        validation[name]["overlap"] = _overlap(name, examples, measured["content"], sets.train, taught["content"])
    sources = {
        key: {
            "name": store.facts["name"],
            "rows": store.facts["rows"],
            "skipped": [_place(problem) for problem in store.problems() if not problem.cut],
            "cut": [_place(problem) for problem in store.problems() if problem.cut],
        }
        for key, store in sets.stores.items()
    }
    return {
        "modality": modality.name,
        "max_length": modality.recipe.data.max_length,
        "group_by": " or ".join(modality.recipe.data.group_by),
        "sources": sources,
        "train": _figures(modality, "train", sets.train, taught),
        "validation": validation,
    }


def _measure(modality: Modality, examples: Examples) -> np.ndarray:
    """One entry of MEASURES for each example. Only one example is in memory at a time."""
    tokenizer = modality.tokenizer
    # Byte-level tokenizers know every text, and give the part to a token that has another use.
    shared = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id)
    unknown = -1 if shared or tokenizer.unk_token_id is None else tokenizer.unk_token_id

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


def _figures(modality: Modality, name: str, examples: Examples, measured: np.ndarray) -> dict[str, Any]:
    lengths = examples.column("tokens")
    tokens, unknown = int(lengths.sum()), int(measured["unknown"].sum())
    rate = modality.recipe.masked.rate if isinstance(modality, Masked) else 1
    figures = {
        "examples": len(examples),
        "repeats": len(examples) - len(np.unique(measured["content"])),
        "tokens": tokens,
        "trained_tokens": round(rate * int(measured["trained"].sum())),
        "length": _spread(lengths),
        "tasks": {task: int(mask.sum()) for task, mask in examples.labelled("task").items() if task},
    }
    if isinstance(modality, Speech):
        figures["audio_seconds"] = _spread(measured["samples"] / modality.extractor.sampling_rate)
    if measured["frames"].any():
        figures["images"] = _spread(measured["frames"])
    if unknown > MOST_UNKNOWN * tokens:
        first = examples[int(np.flatnonzero(measured["unknown"])[0])]
        log.warning(
            f"{unknown / tokens:.1%} of the tokens of '{name}' are {modality.tokenizer.unk_token}: the model cannot "
            f"read that text. The first is in {first.file}, line {first.line}."
        )
    return figures


def _spread(values: np.ndarray) -> dict[str, float]:
    found = np.quantile(values, list(QUANTILES.values()), method="inverted_cdf").tolist()
    return dict(zip(QUANTILES, found, strict=True)) | {"total": values.sum().item()}


def _overlap(name: str, examples: Examples, content: np.ndarray, train: Examples, taught: np.ndarray) -> dict[str, int]:
    """`related` examples are no copies, but a held-out split would have kept them with a training example."""
    same = np.isin(content, taught)
    related = np.isin(examples.column("group"), train.column("group")) & ~same
    if same.any():
        first = int(same.argmax())
        ours, theirs = examples[first], train[int((taught == content[first]).argmax())]
        log.warning(
            f"{same.sum():,} of the {len(same):,} examples of '{name}' are also in training, so its scores will "
            f"flatter the model. The first is {ours.file}, line {ours.line}, a copy of {theirs.file}, line "
            f"{theirs.line}."
        )
    return {"identical": int(same.sum()), "related": int(related.sum())}


def _place(problem: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(problem).items() if name != "cut"}
