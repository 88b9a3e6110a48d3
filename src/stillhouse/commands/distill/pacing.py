"""Fits a training run into its share of `--minutes`, by the speed that `check` measures."""

import logging
import math
from typing import Any

from stillhouse.commands.check import check

log = logging.getLogger(__name__)

VALIDATIONS = 4  # in a run, besides the one before its first step


def pace_of(recipe: dict[str, Any]) -> dict[str, float]:
    """The recipe's own `steps`, `lr` and `epochs`, and the seconds of one `step` and of one `validation`."""
    found = check(recipe, examples=0)["estimates"]
    validating = found["validation_seconds"]
    seconds = {"step": (found["seconds"] - validating) / found["steps"]}
    seconds["validation"] = validating / max(1, found["validations"])
    return {name: found[name] for name in ("steps", "lr", "epochs")} | seconds


def steps_within(pace: dict[str, float], seconds: float | None, validations: int = VALIDATIONS) -> int:
    """Validation is never allowed more than half of the time, so that something is trained."""
    if seconds is None:
        return int(pace["steps"])
    left = max(seconds / 2, seconds - (validations + 1) * pace["validation"])
    return max(1, min(int(pace["steps"]), int(left / max(pace["step"], 1e-9))))


def with_steps(recipe: dict[str, Any], steps: int) -> dict[str, Any]:
    """A run's keys for this length. Only its last checkpoint is kept."""
    return {"train.eval_every": math.ceil(steps / VALIDATIONS), "train.keep": 1} | recipe | {"train.max_steps": steps}
