"""What a loss term is, and what it sees. Subclass one with a name, and `loss.terms={name: weight}` selects it.

A term gives sums, never means: a micro-batch is only a part of the update, whose count divides them.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.config.schema import Loss
from stillhouse.errors import InputError
from stillhouse.losses.top_k import TopK
from stillhouse.models.head import Head, widened
from stillhouse.models.vocabulary import Match

if TYPE_CHECKING:
    from stillhouse.teachers import TeacherOutput


@dataclass
class StudentOutput:
    """The student's forward pass on one micro-batch."""

    batch: Batch
    hidden: Tensor  # [rows, width] at the supervised positions
    head: Head | None
    states: list[Tensor]  # each [states, teacher's width]: projected, to compare with `teacher.states`
    model_output: Any
    teacher: "TeacherOutput | None"
    # By term, what `collect` gave for each micro-batch of all ranks. Empty in validation, and if this is the only one.
    collected: dict[str, list[Any]] = field(default_factory=dict)
    place: int = 0  # of this micro-batch in those lists

    def logits(self) -> Tensor:
        """[rows, classes], all at once. For a vocabulary that is too much memory: write a `LogitTerm`."""
        assert self.head
        return self.head.finish(nn.functional.linear(self.hidden, self.head.weight, self.head.bias))

    def teacher_logits(self) -> Tensor:
        """[rows, the teacher's classes], all at once and in at least fp32."""
        assert self.teacher and self.teacher.logits is not None and not isinstance(self.teacher.logits, TopK)
        return widened(self.teacher.logits[:])


@dataclass
class Chunk:
    """A few of a micro-batch's supervised rows, with their logits in at least fp32."""

    logits: Tensor  # [rows, vocab]
    log_probs: Tensor  # [rows, vocab]
    teacher_logits: Tensor | None  # [rows, teacher's vocab]
    top_k: TopK | None  # in place of `teacher_logits`
    targets: Tensor  # [rows], as are the rest: see Batch
    ce_mask: Tensor
    kd_mask: Tensor
    class_weights: Tensor


class LossTerm(nn.Module):
    """`forward(student: StudentOutput)` gives a value for each supervised row [rows], or their sum.

    A loss over the whole update, such as a contrastive one, also defines `collect(student)`. That runs first, on every
    micro-batch, without gradients and with the same dropout.
    """

    named: ClassVar[dict[str, type["LossTerm"]]] = {}
    in_validation = True
    head: ClassVar[str | None] = None  # the task model that picks this term for itself, by its rows and its teacher
    model_inputs: ClassVar[dict[str, Any]] = {}  # arguments that make the model give what this term reads

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.named[name] = cls

    def __init__(self, settings: Loss, match: Match | None) -> None:
        super().__init__()
        self.settings, self.match = settings, match
        self.state: dict[str, Any] = {}  # JSON; it goes into checkpoints, as do the term's parameters

    def count(self, batch: Batch) -> int:
        """How many things the term sums over. It is asked before any forward pass."""
        return len(batch.targets)

    def advance(self, mean: float, progress: float) -> dict[str, float]:
        """Called after each update with the term's mean and the share of the run done. Returns metrics to log."""
        return {}


class LogitTerm(LossTerm):
    """`forward(chunk: Chunk)` gives [rows], which is logged. The chunked head serves it, so full logits never exist."""

    def reweighted(self, values: Tensor, chunk: Chunk) -> Tensor:
        """What is minimised, if that is not the logged value itself."""
        return values


def term_named(name: str) -> type[LossTerm]:
    if name not in LossTerm.named:
        raise InputError(f"loss.terms: '{name}' is not one of {', '.join(sorted(LossTerm.named))}.")
    return LossTerm.named[name]
