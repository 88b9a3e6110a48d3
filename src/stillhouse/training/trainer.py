"""A run's connected parts. `build.py` makes them, and `loop.py` drives them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache
from stillhouse.caching.features import Features
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.sampler import Sampler
from stillhouse.data.splits import Splits
from stillhouse.engines import Engine, World
from stillhouse.losses.objective import Objective
from stillhouse.tasks import Task
from stillhouse.teachers import Teacher, TeacherOutput
from stillhouse.training.loader import BatchLoader
from stillhouse.training.prefetch import Prefetcher

# On a CPU, a second thread would only take cores from the matmuls.
PREFETCHES = ("cuda", "mps")


@dataclass
class Trainer:
    world: World
    task: Task
    splits: Splits
    loader: BatchLoader
    cache: Cache
    teacher: Teacher | None
    objective: Objective
    engine: Engine
    features: Features | None = None  # of the student's frozen encoder
    prefetcher: Prefetcher = field(default_factory=Prefetcher)

    @property
    def recipe(self) -> Recipe:
        return self.task.recipe

    def examples(self, sampler: Sampler, position: int) -> list[Example]:
        """An update's, over all ranks."""
        return [self.splits.train[int(number)] for number in sampler[position]]

    def load(self, sampler: Sampler, position: int) -> tuple[list[Example], list[Batch]]:
        """An update's examples, and this rank's micro-batches. The next update's are prefetched meanwhile."""
        prefetches = self.world.device.type in PREFETCHES

        def draw(place: int) -> tuple[list[int], int]:
            """In this thread: the sampler is not safe in two."""
            return sampler[place].tolist(), int(sampler.epochs_at(place))

        def collate(drawn: tuple[list[int], int]) -> tuple[list[Example], list[Batch]]:
            numbers, epoch = drawn
            examples = [self.splits.train[number] for number in numbers]
            batches = self.loader.micro_batches(examples, epoch)
            if prefetches and self.features:
                for batch in batches:
                    self.features.prefetch(batch)
                    if self.teacher:
                        self.teacher.prefetch(batch, training=True)
            return examples, batches

        following = draw(position + 1) if prefetches and position + 1 < sampler.steps else None
        return self.prefetcher(collate, draw(position), following)

    def run_frozen(self, batch: Batch, training: bool) -> tuple[Batch, TeacherOutput | None]:
        """The batch on the device with its frozen encoder's features, and the teacher's output for it."""
        batch = self.features.attach(batch) if self.features else batch.to(self.world.device)
        return batch, self.teacher(batch, training) if self.teacher else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.prefetcher.pause()
        training = self.objective.training
        self.objective.eval()
        try:
            with self.features.encoder.serving(self.features.known) if self.features else nullcontext():
                yield
        finally:
            self.objective.train(training)


def seed_torch(*position: int) -> None:
    """Randomness follows from the position in the run, so a checkpoint needs no generator's state."""
    torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))
