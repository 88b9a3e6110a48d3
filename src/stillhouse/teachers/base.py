"""What a teacher is: anything that maps a batch to a `TeacherOutput`, be it a model, stored rows or a mixture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache
from stillhouse.caching.features import Features
from stillhouse.config import schema
from stillhouse.engines import Engine, World
from stillhouse.losses.chunked import Logits
from stillhouse.losses.top_k import TopK
from stillhouse.models.loading import ModelSource
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task


@dataclass
class TeacherOutput:
    logits: Logits | TopK | None = None  # a row for each of the batch's targets; None from a teacher without a head
    states: list[Tensor] = field(default_factory=list)  # each [states, width]
    weights: Tensor | None = None  # [rows] multiplies the divergence; 0 where the teacher has nothing to say


class Teacher(ABC):
    """Subclass it, and say which recipes it `accepts`. Where none does, `teacher.name` is a model."""

    known: ClassVar[list[type["Teacher"]]] = []

    match: Match  # which of its columns are which of the student's; see `identity_match`
    state_widths: Sequence[int] = ()
    sources: Sequence[ModelSource] = ()  # its models besides `task.teacher`, whose weights a resumed run compares
    encoder_digest: str | None = None  # of its frozen encoder, if it can `share` the student's

    def __init_subclass__(cls) -> None:
        cls.known.insert(0, cls)  # the latest wins, so a user's own can replace ours

    def __init__(self, task: Task) -> None:
        self.task = task

    @classmethod
    def accepts(cls, recipe: schema.Recipe) -> bool:
        return False

    @classmethod
    def collated_for(cls, recipe: schema.Recipe) -> schema.Teacher | None:
        """The model, if any, that the run's task takes as its `teacher`, and so prepares its batches for."""
        return None

    @classmethod
    def build(cls, task: Task, world: World, cache: Cache) -> "Teacher":
        return cls(task)

    def start(self, engine: Engine, batch: Batch) -> None:  # noqa: B027
        """Called once the engine holds the student, with the shortest example on the device."""

    def share(self, features: Features) -> None:  # noqa: B027
        """Offers the student's frozen encoder."""

    def prefetch(self, batch: Batch, training: bool) -> None:  # noqa: B027
        """Reads what the batch will need. Another thread may call it, so it must touch no model."""

    @abstractmethod
    def __call__(self, batch: Batch, training: bool) -> TeacherOutput:
        """`batch` is on the device. All ranks call this equally often, some with a batch that has no targets."""


def teacher_class(recipe: schema.Recipe) -> type[Teacher] | None:
    return next((kind for kind in Teacher.known if kind.accepts(recipe)), None)
