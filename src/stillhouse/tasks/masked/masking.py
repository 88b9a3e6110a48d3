"""Chooses the tokens to predict and hides them, as BERT does (Devlin et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.data.example import Example
from stillhouse.tasks.masked.alphabet import Alphabet

MASKED, REPLACED = 0.8, 0.1  # of the selected tokens; the rest are kept


@dataclass
class Puzzle:
    shown: np.ndarray  # [length] what the models read
    truth: np.ndarray  # [length]
    selected: np.ndarray  # [length] bool
    frames: list[int]  # see `encoding.Window`


@dataclass
class Masker:
    alphabet: Alphabet
    replacements: np.ndarray
    rate: float
    seed: int

    def __call__(self, example: Example, epoch: int | None) -> Puzzle:
        """Validation's draws follow from the example alone, so they are the same at every step and in every run."""
        position = [] if epoch is None else [self.seed, epoch + 1]
        random = np.random.default_rng([*example.details["seed"], *position])
        truth, eligible, frames = example.tokens, example.supervised, example.details.get("frames", [])
        if excess := len(truth) - example.size:
            offset, opening = int(random.integers(excess + 1)), len(self.alphabet.opening)
            kept = np.arange(example.size) + offset
            kept[:opening] -= offset
            kept[example.size - len(self.alphabet.closing) :] += excess - offset
            truth, eligible, frames = truth[kept], eligible[kept], [(frame - offset) % 3 for frame in frames]

        candidates = np.flatnonzero(eligible)
        count = max(1, int(self.rate * len(candidates) + random.random()))  # rounded at random, so the rate is unbiased
        chosen = random.permutation(candidates)[:count]
        fate, others = random.random(len(chosen)), random.choice(self.replacements, len(chosen))
        shown, selected = truth.copy(), np.zeros(len(truth), bool)
        shown[chosen] = np.select(
            [fate < MASKED, fate < MASKED + REPLACED], [self.alphabet.mask, others], truth[chosen]
        )
        selected[chosen] = True
        return Puzzle(shown, truth, selected, frames)


def padded(rows: Sequence[np.ndarray], filler: int) -> Tensor:
    """[rows, longest], padded on the right."""
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=filler)


def model_inputs(rows: Sequence[np.ndarray], pad: int) -> dict[str, Tensor]:
    return {"input_ids": padded(rows, pad), "attention_mask": padded([np.ones_like(row) for row in rows], 0)}
