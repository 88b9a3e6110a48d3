"""Marks the tokens with which a student's own reply loops, for the unlikelihood loss."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.data.example import Example

GRAM = 6  # tokens. Shorter runs recur in any text
MARGIN = 0.1  # a reply loops if this much more of it repeats than of the row's own, which may be a table or JSON
MOST = 32  # of a reply's repeats are trained on; what follows them is more of the same


def with_repeats(sample: Example, original: Example) -> Example:
    """A sample that loops gets "repeats" in its details: their places among its targets."""
    found, usual = (_repeats(one.tokens[one.supervised].tolist()) for one in (sample, original))
    if found.mean() <= usual.mean() + MARGIN:
        return sample
    places = np.flatnonzero(found)[:MOST]
    end = int(sample.supervised.argmax() + places[-1] + 1)
    details = sample.details | {"repeats": places.tolist()}
    return replace(sample, tokens=sample.tokens[:end], supervised=sample.supervised[:end], details=details, size=end)


def add_repeats(batch: Batch, examples: Sequence[Example]) -> None:
    """The teacher is not asked about them."""
    masks = [np.isin(np.arange(one.supervised.sum()), one.details.get("repeats", [])) for one in examples]
    batch.extras["repeats"] = torch.from_numpy(np.concatenate(masks))
    batch.kd_mask = batch.kd_mask * ~batch.extras["repeats"]


def _repeats(tokens: list[int]) -> np.ndarray:
    """[tokens] whether each is part of a run of GRAM that occurred before."""
    found, seen = np.zeros(max(1, len(tokens)), bool), set()
    for start in range(len(tokens) - GRAM + 1):
        if (gram := tuple(tokens[start : start + GRAM])) in seen:
            found[start : start + GRAM] = True
        seen.add(gram)
    return found
