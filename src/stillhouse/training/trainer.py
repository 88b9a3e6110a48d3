"""The connected parts of a run, and the two kinds of pass through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache
from stillhouse.config.schema import Recipe
from stillhouse.data.sampler import Sampler
from stillhouse.data.splits import Splits
from stillhouse.engines import Engine, World
from stillhouse.losses.objective import Objective
from stillhouse.tasks import Task
from stillhouse.training.loader import BatchLoader
from stillhouse.training.on_policy import with_samples
from stillhouse.training.prefetch import Prefetcher

# On a CPU, a second thread would only take cores from the products.
PREFETCHES = ("cuda", "mps")


@dataclass
class Trainer:
    recipe: Recipe
    world: World
    task: Task
    splits: Splits
    loader: BatchLoader
    cache: Cache
    objective: Objective
    engine: Engine

    def __post_init__(self) -> None:
        self._prefetcher = Prefetcher()

    def batches(self, sampler: Sampler, position: int) -> tuple[int, list[Batch]]:
        """An update's size in tokens, over all ranks, and this rank's passes."""

        def draw(place: int) -> tuple[list[int], int, int]:
            return [int(number) for number in sampler[place]], int(sampler.epochs_at(place)), place

        early = self.world.device.type in PREFETCHES and not self.recipe.loss.on_policy and position + 1 < sampler.steps
        return self._prefetcher(self._collated, draw(position), draw(position + 1) if early else None)

    def _collated(self, drawn: tuple[list[int], int, int]) -> tuple[int, list[Batch]]:
        numbers, epoch, position = drawn
        examples = [self.splits.train[number] for number in numbers]
        if self.recipe.loss.on_policy:
            with self.evaluating():
                examples = with_samples(self.task, self.engine, self.objective.model, examples, position)
        batches = self.loader.micro_batches(examples, epoch)
        if self.world.device.type in PREFETCHES:
            for batch in batches:
                self.cache.prepare(batch, training=True)
        return sum(example.size for example in examples), batches

    def learn(self, batch: Batch, counts: Tensor, last: bool) -> Tensor:
        """Adds the batch's gradient, and returns its sums."""
        return self.engine.accumulate(self.objective.loss, *self.cache.complete(batch, True), counts, last=last)

    def measure(self, batch: Batch) -> Tensor:
        """The batch's sums. Call it while `evaluating`."""
        return self.engine.infer(self.objective.loss, *self.cache.complete(batch, False), batch.counts)[1]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._prefetcher.pause()
        training = self.objective.training
        self.objective.eval()
        try:
            with self.cache.serving():
                yield
        finally:
            self.objective.train(training)


def seed_torch(*position: int) -> None:
    """Randomness follows from the position in the run, so a checkpoint needs no generator's state."""
    torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
