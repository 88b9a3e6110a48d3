"""What a task provides so that the part of its model that hears or sees runs only once while it is frozen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.loading import ModelSource

Tensors = dict[str, Tensor]
Known = Callable[[Sequence[Example]], list[Tensors] | None]


class FrozenEncoder(ABC):
    """An example has pieces: its recording, or each of its frames. A piece's features depend on nothing else."""

    name: str  # in messages
    not_cacheable: str | None = None  # why the same piece gives other features at another time, if it does
    bulky = False  # most of an example's size is this module's work, so a micro-batch without it may hold more

    def __init__(self) -> None:
        # For generation: the features of the examples' pieces, if the cache has them all.
        self.known: Known = lambda _: None

    @contextmanager
    def serving(self, known: Known) -> Iterator[None]:
        """Meanwhile, generation takes its features from `known`."""
        before, self.known = self.known, known
        try:
            yield
        finally:
            self.known = before

    @abstractmethod
    def module(self, model: Any) -> nn.Module:
        """What makes the features."""

    @abstractmethod
    def settings(self, source: ModelSource) -> Any:
        """All that features depend on besides the piece and the module's weights, as JSON."""

    @abstractmethod
    def pieces(self, example: Example) -> list[Any]:
        """The content of each, as JSON."""

    @abstractmethod
    def decode(self, example: Example, numbers: Sequence[int]) -> list[Tensors]:
        """The module's inputs for these pieces."""

    @abstractmethod
    def run(self, model: Any, decoded: Sequence[Tensors]) -> list[Tensors]:
        """Each piece's features, as "states". Blocks that an engine shards are called once, for all the pieces."""

    @abstractmethod
    def collate_without_media(self, examples: Sequence[Example]) -> Batch:
        """What `collate` gives, without reading any media."""

    @abstractmethod
    def inputs(self, features: Sequence[Tensors]) -> dict[str, Any]:
        """The model's arguments that take the place of the media."""
