"""What the whole run will need, in memory, time and disk, beside what this machine has.

Memory is the process's peak after the trial, so from Python it includes whatever the process held before. Time is the
trial's pace, scaled by tokens to the whole run and its validations. It leaves out start-up, saving, the report and
early stopping. Disk follows from the trained weights and `train.keep`.
"""

import logging
import math
import shutil
from pathlib import Path
from typing import Any

import psutil
import torch

from stillhouse.checking.models import size_of
from stillhouse.checking.trial import Load, Times, Trial
from stillhouse.config.engine import launcher_number
from stillhouse.data.sampler import Sampler
from stillhouse.run.metrics import memory
from stillhouse.training import advice
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

TIGHT = 0.9  # of the memory that is there


def estimate(
    trainer: Trainer, sampler: Sampler, load: Load, trial: Trial, cache: dict[str, Any], done: int
) -> dict[str, Any]:
    """`done` steps are in a checkpoint already. Every rank must call it."""
    left, validations = max(0, sampler.steps - done), _validations(trainer, sampler, done)

    def seconds(times: Times, total: float, once: float) -> float:
        """Of `total` work, `once` is met for the first time. What does not fit in the cache is cold every time."""
        once = min(once, total)
        cold = once * (1 - cache["filled"]) + (total - once) * (1 - cache["fitting"])
        return cold * times.cold + (total - cold) * times.cached

    validating = seconds(trial.validation, validations, 1)
    return {
        "steps": sampler.steps,
        "steps_done": done,
        "lr": trainer.recipe.optim.lr,
        "epochs": sampler.epochs_at(sampler.steps),
        "validations": validations,
        "seconds": seconds(trial.pace, load.size * left / sampler.steps, load.drawn_size) + validating,
        "validation_seconds": validating,
        **_memory(trainer),
        **_disk(trainer, warn=not done),
        "cache": cache,
    }


def _validations(trainer: Trainer, sampler: Sampler, done: int) -> int:
    """How many the run has still to make."""
    if not trainer.splits.validation or done >= sampler.steps:
        return 0
    if every := trainer.recipe.train.eval_every:
        return math.ceil(sampler.steps / every) - done // every + (done == 0)
    return math.ceil(sampler.epochs_at(sampler.steps)) - int(sampler.epochs_at(done)) + (done == 0)


def _memory(trainer: Trainer) -> dict[str, float]:
    """The fullest rank's peak. What is available to it is what it holds now, and its share of what is free."""
    world, device = trainer.world, trainer.world.device
    mine, sharing = memory(device), launcher_number("LOCAL_WORLD_SIZE") or 1
    mine["memory_available_gb"] = mine.pop("memory_gb") + psutil.virtual_memory().available / 1e9 / sharing
    if device.type == "cuda":
        mine["device_memory_available_gb"] = (
            torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        ) / 1e9
    ranks = world.gather(mine)
    found = {name: round((min if "available" in name else max)(rank[name] for rank in ranks), 3) for name in mine}
    for prefix, place in (("", "host"), ("device_", "device")):
        peak, available = found.get(f"{prefix}peak_memory_gb"), found.get(f"{prefix}memory_available_gb")
        if peak and available and peak > TIGHT * available:
            log.warning(f"The trial took {peak:.1f} of the {place}'s {available:.1f} GB. {advice.for_memory('check')}")
    return found


def _disk(trainer: Trainer, warn: bool) -> dict[str, float]:
    """A checkpoint holds each trained weight and its two moments in fp32. A new one is written before an old goes."""
    model, recipe = trainer.objective.model, trainer.recipe
    checkpoint = 3 * 4 * sum(map(size_of, trainer.engine.trained.values()))
    saved = [weight for weight in model.parameters() if weight.requires_grad or not hasattr(model, "peft_config")]
    weights = sum(size_of(weight) * (4 if weight.requires_grad else weight.element_size()) for weight in saved)
    most, output = (recipe.train.keep + 1) * checkpoint + weights, Path(recipe.output or "")
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.exists())).free
    if warn and most > free:
        log.warning(
            f"The run's folder may grow to {most / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} free. Lower "
            "train.keep, or choose another output."
        )
    return {"checkpoint_gb": checkpoint / 1e9, "output_gb": most / 1e9, "disk_free_gb": free / 1e9}
