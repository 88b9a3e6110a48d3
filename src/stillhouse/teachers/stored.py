"""Rows as the teacher: the likeliest tokens that `label --logprobs` stored in them. No model is loaded."""

import logging

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.losses.top_k import TopK
from stillhouse.models.vocabulary import identity_match
from stillhouse.tasks import Task
from stillhouse.tasks.base import vocabulary_size
from stillhouse.teachers.base import Teacher, TeacherOutput

log = logging.getLogger(__name__)

LEAST_TAIL = 1e-6  # stored log-probabilities are rounded, so a smaller rest cannot be told from none
SHORT_DETAILS = 32  # bytes, in which no top tokens fit


class StoredTeacher(Teacher):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.outcomes = min(len(task.tokenizer), vocabulary_size(task.student))
        self.match = identity_match(self.outcomes)

    @staticmethod
    def is_in(splits: Splits, recipe: Recipe) -> bool:
        """Whether the rows that are trained on have top tokens or, outside training, those that are scored."""
        judged = next(iter(splits.validation.values()), splits.train)
        found = _has_top(splits.train or judged)
        if recipe.train.best_by == "forward_kl" and not (found and _has_top(judged)):
            raise InputError("train.best_by: forward_kl needs teacher.name, or rows with logprobs. Choose loss.")
        if found and splits.train:
            log.info("Distilling from the log-probabilities in the rows. loss.distill=0 turns that off.")
        return found

    def __call__(self, batch: Batch, training: bool) -> TeacherOutput:
        most = self.task.recipe.loss.top_k if training else None
        top_by_row: dict[int, tuple[list[int], list[float]]] = {}
        start = 0
        for example, (count, _) in zip(batch.examples, batch.lengths, strict=True):
            if top := example.details.get("top"):
                for place, ids, log_p in zip(top["at"], top["ids"], top["log_p"], strict=True):
                    top_by_row[start + place] = ids[:most], log_p[:most]
            start += count
        rows, device = len(batch.targets), batch.targets.device
        if not (top_by_row and rows):
            return TeacherOutput()

        width = min(max(len(ids) for ids, _ in top_by_row.values()), self.outcomes - 1)
        columns, masses = np.tile(np.arange(width), (rows, 1)), np.ones((rows, width + 1))
        weights = torch.zeros(rows)
        for row, (ids, log_p) in top_by_row.items():
            columns[row], masses[row] = self._filled(ids[:width], log_p[:width], width)
            weights[row] = 1
        log_masses = torch.from_numpy(np.log(masses / masses.sum(1, keepdims=True))).float()
        top_k = TopK(torch.from_numpy(columns).to(device), log_masses.to(device))
        return TeacherOutput(top_k, weights=weights.to(device))

    def _filled(self, ids: list[int], log_p: list[float], width: int) -> tuple[list[int], np.ndarray]:
        """`width` tokens, and their masses with the rest's. A shorter list takes rare tokens at their even share."""
        masses = np.exp(np.maximum(log_p, -60))
        tail = max(1 - masses.sum(), LEAST_TAIL)
        rarest = range(self.outcomes - 1, self.outcomes - 1 - width, -1)
        added = [number for number in rarest if number not in ids][: width - len(ids)]
        share = tail / (self.outcomes - len(ids))
        return ids + added, np.r_[masses, [share] * len(added), tail - share * len(added)]


def _has_top(examples: Examples) -> bool:
    long = np.flatnonzero(examples.column("details") > SHORT_DETAILS)
    return any("top" in examples[int(number)].details for number in long)
