"""Which examples make each update: epochs, the task mixture and the curriculum, as a pure function of the seed."""

import bisect
import logging
import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from stillhouse.config.schema import Data, Train
from stillhouse.data.store import Examples
from stillhouse.errors import InputError

log = logging.getLogger(__name__)


@dataclass
class _Pool:
    members: np.ndarray
    quota: int  # draws per epoch


class Sampler:
    """An endless sequence of updates. A position counts updates drawn, from 0, whether or not they were applied."""

    def __init__(self, examples: Examples, data: Data, train: Train) -> None:
        self.seed, self.batch_size = train.seed, train.batch_size
        tasks, difficulties = examples.labelled("task"), examples.labelled("difficulty")
        shares = {name: task.share for name, task in data.tasks.items() if task.share}
        shares |= {"mix": data.mix_share} if data.mix else {}
        if missing := [name for name in data.tasks if name not in tasks]:
            raise InputError(f"data.tasks.{missing[0]} has no training rows. Set its `train`, or the rows' `task`.")
        if tasks.keys() - shares.keys() and sum(shares.values()) >= 1:
            raise InputError(
                "The shares in data.tasks and data.mix_share leave nothing for the other rows. Lower them."
            )

        self._stage_ends = [stage.until_epoch for stage in data.curriculum]
        self._stages = []
        for number, stage in enumerate(data.curriculum, 1):
            if not any(name in difficulties for name in stage.difficulties):
                found = ", ".join(filter(None, difficulties)) or "none"
                raise InputError(
                    f"data.curriculum, stage {number}: no row has the difficulty {' or '.join(stage.difficulties)}. "
                    f"The rows' `difficulty` fields hold: {found}."
                )
            allowed = np.any([difficulties[name] for name in ["", *stage.difficulties] if name in difficulties], 0)
            self._stages.append(_pools({name: mask & allowed for name, mask in tasks.items()}, shares))
        self._stages.append(_pools(tasks, shares))
        if absent := {name for stage in data.curriculum for name in stage.difficulties} - difficulties.keys():
            log.warning("data.curriculum: no row is %s. Check the spelling.", " or ".join(sorted(absent)))

        self._starts = [0]  # the first position of each epoch met so far
        self._cached: tuple[int, np.ndarray] | None = None
        whole, part = int(train.epochs), train.epochs % 1
        by_epochs = sum(map(self._updates, range(whole))) + math.ceil(round(part * self._updates(whole), 6))
        self.steps = train.max_steps or max(1, by_epochs)

        last = self._locate(self.steps - 1)[0]
        if self._stage_ends and last < self._stage_ends[-1]:
            reached = data.curriculum[: bisect.bisect_right(self._stage_ends, last) + 1]
            if unmet := difficulties.keys() - {"", *(name for stage in reached for name in stage.difficulties)}:
                log.warning(
                    f"The run ends in epoch {last + 1}, before data.curriculum draws the rows that are "
                    f"{' or '.join(sorted(unmet))}. Train for longer, or shorten its stages."
                )

    def __getitem__(self, position: int) -> np.ndarray:
        """The numbers of the examples at this position. An epoch's last update may be short."""
        epoch, within = self._locate(position)
        if self._cached is None or self._cached[0] != epoch:
            self._cached = None  # or two epochs' orders would be in memory
            self._cached = epoch, self._order(epoch)
        return self._cached[1][within * self.batch_size : (within + 1) * self.batch_size]

    def epochs_at(self, position: int) -> float:
        """How many epochs lie before this position."""
        epoch, within = self._locate(position)
        return epoch + within / self._updates(epoch)

    def _locate(self, position: int) -> tuple[int, int]:
        while self._starts[-1] <= position:
            self._starts.append(self._starts[-1] + self._updates(len(self._starts) - 1))
        epoch = bisect.bisect_right(self._starts, position) - 1
        return epoch, position - self._starts[epoch]

    def _updates(self, epoch: int) -> int:
        pools = self._stages[bisect.bisect_right(self._stage_ends, epoch)]
        return math.ceil(sum(pool.quota for pool in pools) / self.batch_size)

    def _order(self, epoch: int) -> np.ndarray:
        """Each pool is read as shuffled passes laid end to end, so no row repeats before all have been drawn."""
        stage = bisect.bisect_right(self._stage_ends, epoch)
        age = epoch - (self._stage_ends[stage - 1] if stage else 0)
        draws = []
        for number, pool in enumerate(self._stages[stage]):
            first, offset = divmod(age * pool.quota, len(pool.members))
            laps = range(first, first + math.ceil((offset + pool.quota) / len(pool.members)))
            passes = [np.random.default_rng([self.seed, stage, number, lap]).permutation(pool.members) for lap in laps]
            draws.append((np.concatenate(passes) if passes[1:] else passes[0])[offset : offset + pool.quota])
        if len(draws) == 1:
            return draws[0]
        places = np.concatenate([(np.arange(len(one)) + 0.5) / len(one) for one in draws])
        return np.concatenate(draws)[places.argsort(kind="stable")]  # spread evenly: each update has the mixture


def _pools(tasks: dict[str, np.ndarray], shares: dict[str, float]) -> list[_Pool]:
    """Rows of tasks without a share are drawn once per epoch, and the tasks with one are drawn to match."""
    masks = {name: mask for name, mask in tasks.items() if mask.any()}
    shares = {name: share for name, share in shares.items() if name in masks}
    if free := [mask for name, mask in masks.items() if name not in shares]:
        rows = _members(reduce(np.logical_or, free))
        pools, total = [_Pool(rows, len(rows))], len(rows) / (1 - sum(shares.values()))
    else:
        pools, total = [], sum(int(mask.sum()) for mask in masks.values()) / sum(shares.values())
    return pools + [_Pool(_members(masks[name]), max(1, round(total * share))) for name, share in shares.items()]


def _members(mask: np.ndarray) -> np.ndarray:
    return np.arange(len(mask), dtype=np.int32 if len(mask) < 2**31 else np.int64)[mask]
