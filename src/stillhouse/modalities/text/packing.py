"""Examples to one forward pass, packed end to end or padded. The shift by one token happens here, and only here."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from stillhouse.batch import Batch
from stillhouse.data.example import Example


def packed(examples: Sequence[Example]) -> Batch:
    """One row. transformers isolates documents whose positions restart, but only with no cache and no mask."""
    tokens = _inputs(examples)
    inputs = {
        "input_ids": torch.cat(tokens)[None],
        "position_ids": torch.cat([torch.arange(len(row)) for row in tokens])[None],
    }
    return _batch(examples, inputs, np.cumsum([0, *map(len, tokens[:-1])]).tolist())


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
        owners=joined(np.full(len(row), number) for number, row in enumerate(rows)),
        real=joined(start + np.arange(len(one.tokens) - 1) for start, one in zip(starts, examples, strict=True)),
        extents=[(len(row), len(one.tokens) - 1) for row, one in zip(rows, examples, strict=True)],
    )
