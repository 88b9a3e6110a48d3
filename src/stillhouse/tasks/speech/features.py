"""Log-mel features, and SpecAugment (Park et al. 2019)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

STRIDE = 2  # mel frames to one encoder position
SPAN = 10  # frames (0.1 s) or mel bins under one mask, as in transformers


def log_mel(extractor: Any, clips: Sequence[np.ndarray]) -> Tensor:
    """[clips, bins, frames], each clip padded to the model's window."""
    with torch.autocast("cpu", enabled=False):  # decoding runs under autocast, which would round the filter bank
        return extractor(list(clips), sampling_rate=extractor.sampling_rate, return_tensors="pt")["input_features"]


def spec_augment(features: Tensor, frames: int, share: float, random: np.random.Generator) -> Tensor:
    """A copy of [bins, frames] with spans of time and of frequency zeroed in its first `frames`; the rest is padding.

    The model's own SpecAugment is not used: it draws from numpy's global generator, so a resumed run would differ,
    and it masks in place, so a teacher's inputs would be masked too.
    """
    masked = features.clone()
    for view in (masked[:, :frames], masked[:, :frames].T):
        span = max(1, min(SPAN, len(view) // 4))
        count = int(share * len(view) / span + random.random())  # rounded so that the mean is right
        for start in random.integers(0, len(view) - span + 1, count):
            view[start : start + span] = 0
    return masked
