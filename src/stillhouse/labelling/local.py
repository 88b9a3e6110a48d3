"""A model in this process as the labeller."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch

from stillhouse.config.schema import Recipe
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError, StillhouseError
from stillhouse.labelling.journal import Journal
from stillhouse.models.loading import weights_digest
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import Fields, Label, Question, labeller_for
from stillhouse.training import advice
from stillhouse.training.build import resolve_run

SORTED_BATCHES = 16  # the batches that are read ahead, so that questions of like size go together


class LocalModel:
    def __init__(self, recipe: Recipe, options: LabelOptions) -> None:
        if recipe.engine.world_size() > 1:
            raise InputError("label runs in one process. For several GPUs, give each its own DATA and --output.")
        self.task = resolve_run(recipe).task
        self.reader = labeller_for(self.task, options)
        self.batch_size = recipe.train.batch_size if "batch_size" in recipe.train.model_fields_set else None
        self.identity: dict[str, str] = {}
        self.failed: dict[str, str] = {}

    @contextmanager
    def started(self, journal: Journal) -> Iterator[None]:
        task = self.task
        with join_world(task.recipe) as world, torch.no_grad():
            self.model = task.load_frozen(task.student, DTYPES[task.recipe.engine.precision]).to(world.device)
            processor = hashlib.sha256(json.dumps(task.fingerprint(), sort_keys=True).encode()).hexdigest()[:16]
            self.identity = {"weights": weights_digest(task.student), "processor": processor}
            yield

    def remark(self) -> str:
        return ""

    def totals(self) -> Fields:
        return {}

    def answer(
        self, questions: Iterable[tuple[str, Question]], options: LabelOptions
    ) -> Iterator[dict[str, list[Label]]]:
        """The labels by their questions' keys, as soon as they are known."""
        labeller = self.reader if options is self.reader.options else labeller_for(self.task, options)
        waiting, size = iter(questions), self.batch_size or labeller.batch_size_for(self.model)
        while ahead := dict(islice(waiting, SORTED_BATCHES * size)):
            keys = list(ahead)
            for answers in labeller.answer_all(self.model, list(ahead.values()), size):
                if not all(math.isfinite(one.confidence or 0) for labels in answers.values() for one in labels):
                    raise StillhouseError(
                        f"The model's output is not finite. Check its weights.{advice.for_overflow(self.task.recipe)}"
                    )
                yield {keys[number]: labels for number, labels in answers.items()}
