"""The learning rate of each update."""

import math

from stillhouse.config.schema import Optim


def learning_rate(optim: Optim, step: int, steps: int) -> float:
    """For update `step`, from 1 to `steps`. Neither the first nor the last update has a rate of 0."""
    peak = optim.lr or 0.0
    warmup = math.ceil(round(optim.warmup * steps, 6)) if optim.warmup < 1 else int(optim.warmup)
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    if optim.schedule == "cosine":
        return peak * (optim.floor + (1 - optim.floor) * (1 + math.cos(math.pi * done)) / 2)
    return peak * (1 - done) if optim.schedule == "linear" else peak
