"""A model's speed at inference, measured so that it does not depend on how much the model has to say."""

import platform
import re
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

EXAMPLES, TOKENS = 3, 12


class _Enough(Exception):
    pass


def measure_speed(model: Any, answer: Callable[[Any], Any], examples: Sequence[Any]) -> dict[str, float]:
    """Each call of the output head is one token. The model must be warm.

    `first_seconds` runs from an example to its first token, so it holds the prompt, and any audio or images and
    their encoder. `tokens_per_second` is of the tokens after it. Both are from medians.
    """
    firsts, gaps = [], []
    times: list[float] = []
    head = model.get_output_embeddings()

    def note(*_: Any) -> None:
        if model.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter())
        if len(times) > TOKENS:
            raise _Enough

    for example in examples[:EXAMPLES]:
        times.clear()
        note()
        with head.register_forward_hook(note) if head is not None else nullcontext(), suppress(_Enough):
            answer(example)
            if len(times) == 1:  # a classifier has no such head, and ERNIE-RNA never calls its own
                note()
        firsts.append(times[1] - times[0])
        gaps += [later - earlier for earlier, later in pairwise(times[1:])]
    return {"first_seconds": median(firsts)} | ({"tokens_per_second": 1 / median(gaps)} if gaps else {})


def hardware(device: torch.device, precision: str) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, {precision}"
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            name = found[1]
    threads = torch.get_num_threads()
    where = f"{threads} thread{'s' * (threads > 1)} of {name}" if device.type == "cpu" else f"{device.type} ({name})"
    return f"{where}, {precision}"
