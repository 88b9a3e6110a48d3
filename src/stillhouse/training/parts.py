"""The connected parts of a run, and the two kinds of pass through them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache
from stillhouse.data.sets import Sets
from stillhouse.engines import Engine, World
from stillhouse.modalities import Modality
from stillhouse.objective.objective import Objective
from stillhouse.recipe.schema import Recipe
from stillhouse.training.feed import Feed


@dataclass
class Parts:
    recipe: Recipe
    world: World
    modality: Modality
    sets: Sets
    feed: Feed
    cache: Cache
    objective: Objective
    engine: Engine

    def learn(self, batch: Batch, counts: Tensor, last: bool) -> Tensor:
        """Adds the batch's gradient, and returns its sums."""
        return self.engine.accumulate(self.objective.loss, *self.cache.complete(batch, True), counts, last=last)

    def measure(self, batch: Batch) -> Tensor:
        """The batch's sums. Call it while `evaluating`."""
        return self.engine.infer(self.objective.loss, *self.cache.complete(batch, False), batch.counts)[1]

    @contextmanager
    def evaluating(self) -> Iterator[None]:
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
