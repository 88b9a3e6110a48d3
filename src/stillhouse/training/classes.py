"""Class weights. A reply's class is the word or words that it begins with, and the weight falls on their tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.errors import InputError

SPARE_TOKENS = 8  # besides one for each of a class's bytes: special tokens and spaces before it, and one after


def class_weights(recipe: Recipe, tokenizer: Any, examples: Sequence[Example], batch: Batch) -> Tensor:
    """[rows] what multiplies each supervised token's cross-entropy."""
    weights = torch.ones(len(batch.targets))
    for number, example in enumerate(examples):
        task = recipe.data.tasks.get(example.task)
        if classes := (task and task.class_weights) or recipe.loss.class_weights:
            rows = (batch.example_ids == number).nonzero()[:, 0].numpy()
            for reply in _runs(rows, batch.positions.numpy()[rows]):
                if found := _class_of(batch.targets.numpy()[reply], classes, tokenizer):
                    weights[reply[found[1]]] = classes[found[0]]
    return weights


def check_classes(recipe: Recipe, tokenizer: Any, examples: Examples) -> None:
    """A mistyped class would weigh nothing, silently."""
    own = {name: task.class_weights for name, task in recipe.data.tasks.items() if task.class_weights}
    if not (own or recipe.loss.class_weights):
        return
    tasks, nobody = examples.labelled("task"), np.zeros(len(examples), bool)
    scopes = {f"data.tasks.{name}.class_weights": (own[name], tasks.get(name, nobody)) for name in own}
    rest = ~np.any([nobody, *(mask for _, mask in scopes.values())], 0)
    for key, (classes, mask) in (scopes | {"loss.class_weights": (recipe.loss.class_weights, rest)}).items():
        rows = examples.where(mask)
        if unseen := rows.remember(["unseen classes", sorted(classes)], partial(_unseen, classes, rows, tokenizer)):
            raise InputError(f"{key}: no training reply begins with '{min(unseen)}'. Check its spelling, or remove it.")


def _unseen(classes: Mapping[str, float], rows: Examples, tokenizer: Any) -> list[str]:
    unseen = set(classes)
    for example in rows:
        if not unseen:
            break
        places = np.flatnonzero(example.supervised)
        found = (_class_of(reply, classes, tokenizer) for reply in _runs(example.tokens[places], places))
        unseen -= {one[0] for one in found if one}
    return sorted(unseen)


def _runs(values: np.ndarray, places: np.ndarray) -> Iterator[np.ndarray]:
    return filter(len, np.split(values, np.flatnonzero(np.diff(places) != 1) + 1))


def _class_of(reply: np.ndarray, classes: Mapping[str, float], tokenizer: Any) -> tuple[str, slice] | None:
    """The longest class that the reply begins with, in any case, and which of its tokens spell it."""
    tokens = reply[: max(len(name.encode()) for name in classes) + SPARE_TOKENS].tolist()

    def text(count: int) -> str:
        return tokenizer.decode(tokens[:count], skip_special_tokens=True).lstrip().casefold()

    whole = text(len(tokens))
    for name in sorted(classes, key=len, reverse=True):
        if re.match(rf"{re.escape(name.casefold())}(?!\w)", whole):
            counts = range(1, len(tokens) + 1)
            start = next(count for count in counts if text(count)) - 1
            return name, slice(start, next(count for count in counts if text(count).startswith(name.casefold())))
    return None
