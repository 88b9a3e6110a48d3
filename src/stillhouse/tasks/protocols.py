"""What a task may provide beyond `Task`. It needs only the methods: nothing is inherited or registered."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.models.head import Head


@runtime_checkable
class Scoring(Protocol):
    """Validation scores the model's answers too, where the task's `scores` names any."""

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """The model's answer to each example."""

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        """Metrics for a validation row."""


@runtime_checkable
class DirectAnswers(Protocol):
    """The answers follow from validation's own forward pass, so that it need not `generate`."""

    def answers(self, batch: Batch, hidden: Tensor, head: Head | None) -> list[Any]:
        """One for each of the batch's examples, from its supervised rows [rows, width]."""


@runtime_checkable
class FitsHead(Protocol):
    """The head's last layer is set from the frozen model's features before the first step."""

    def examples_to_fit(self, train: Examples) -> list[Example]: ...

    def fit_head(
        self, examples: Sequence[Example], features: Tensor, teacher_logits: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor] | None:
        """The layer's weight and bias, or None to leave it. `teacher_logits` are for the same rows."""


@runtime_checkable
class Sampling(Protocol):
    """For on-policy distillation."""

    def sample(self, model: Any, examples: Sequence[Example], seeds: Sequence[Any]) -> list[Example]:
        """Each example with a reply that the model draws, and "sampled" in its details."""


@runtime_checkable
class Baselines(Protocol):
    def baselines(self, examples: Iterable[Example]) -> dict[str, float]:
        """Metrics for a validation row that need no model: what a trivial guess would score."""


@runtime_checkable
class CountsBytes(Protocol):
    def target_bytes(self, examples: Iterable[Example]) -> int:
        """The length in UTF-8 of the text that is predicted, for `bits_per_byte`. Special tokens have none."""
