"""Where a run stands. With the engine's tensors, this is all that a checkpoint needs."""

from dataclasses import dataclass, field
from typing import Any

from stillhouse.errors import InputError

Scores = dict[str, dict[str, Any]]  # by validation set


@dataclass
class State:
    step: int = 0  # updates applied
    skipped: int = 0  # updates not applied, as their gradient was not finite
    skipped_in_a_row: int = 0
    epochs_validated: int = 0
    validated_at: int = -1
    stale: int = 0  # validations since the best
    best_step: int | None = None
    first: Scores = field(default_factory=dict)
    best: Scores = field(default_factory=dict)
    start: int = 0  # the step at which this run branched from another
    scoring: int = 0  # how often the scores that choose the best model have been changed

    @property
    def position(self) -> int:
        """The place in the sampler's order: a skipped update uses up its data, but not its place in the schedule."""
        return self.step + self.skipped

    def judge(self, scores: Scores, key: str, sign: int) -> bool:
        """Notes a validation, and says whether it is the best: the lowest `sign * key` on the first set.

        The untrained model does not compete, so that `model/` always holds trained weights.
        """
        name = next(iter(scores))
        if key not in scores[name]:
            raise InputError(f"train.best_by: the answers in '{name}' give no {key}. Choose another metric.")
        self.validated_at = self.step
        if self.step == self.start:
            self.first = scores
            return False
        if self.best and sign * scores[name][key] >= sign * next(iter(self.best.values()))[key]:
            self.stale += 1
            return False
        self.best, self.best_step, self.stale = scores, self.step, 0
        return True
