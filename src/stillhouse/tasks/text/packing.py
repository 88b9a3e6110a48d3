"""Examples to one forward pass, packed end to end or padded. The shift by one token happens here, and only here."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from stillhouse.batch import Batch
from stillhouse.data.example import Example


def packed(examples: Sequence[Example], share: bool = False) -> Batch:
    """One row. transformers isolates documents whose positions restart, but only with no cache and no mask.

    With `share`, what a prompt has in common with the first example's is left out (see attention.py). `real` then
    counts the examples' positions, but does not point at them.
    """
    tokens = _inputs(examples)
    skips = [0, *(_shared(examples[0], *pair) if share else 0 for pair in pairwise(examples))]
    kept = [row[skip:] for row, skip in zip(tokens, skips, strict=True)]
    positions = [torch.arange(skip, len(row)) for row, skip in zip(tokens, skips, strict=True)]
    inputs = {"input_ids": torch.cat(kept)[None], "position_ids": torch.cat(positions)[None]}
    return _batch(examples, inputs, (np.cumsum([0, *map(len, kept[:-1])]) - skips).tolist())


def _shared(first: Example, before: Example, example: Example) -> int:
    """How many of the example's leading tokens are the first's too, and predict no target."""
    most = min(int(example.supervised.argmax()), len(first.tokens)) - 1
    count = int(np.append(first.tokens[:most] != example.tokens[:most], True).argmax())
    return count - (count == len(before.tokens) - 1)  # positions that ran on would join the two documents


def padded(examples: Sequence[Example], pad: int) -> Batch:
    tokens = _inputs(examples)
    ids = pad_sequence(tokens, batch_first=True, padding_value=pad)
    mask = pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True)
    return _batch(examples, {"input_ids": ids, "attention_mask": mask}, range(0, ids.numel(), ids.shape[1]))


def _inputs(examples: Sequence[Example]) -> list[torch.Tensor]:
    """An example's last token is a target, but predicts nothing."""
    return [torch.from_numpy(example.tokens[:-1]).long() for example in examples]


def _batch(examples: Sequence[Example], inputs: dict[str, Any], starts: Sequence[int]) -> Batch:
    rows = [np.flatnonzero(example.supervised[1:]) for example in examples]

    def joined(parts: Any) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(list(parts))).long()

    return Batch(
        inputs | {"use_cache": False},
        positions=joined(start + row for start, row in zip(starts, rows, strict=True)),
        targets=joined(example.tokens[row + 1] for example, row in zip(examples, rows, strict=True)),
        example_ids=joined(np.full(len(row), number) for number, row in enumerate(rows)),
        state_positions=joined(
            start + np.arange(len(one.tokens) - 1) for start, one in zip(starts, examples, strict=True)
        ),
        lengths=[(len(row), len(one.tokens) - 1) for row, one in zip(rows, examples, strict=True)],
    )
