"""The frozen teacher. It hands over hidden rows and its head, so its logits too are made a chunk at a time."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.losses.chunked import LazyLogits
from stillhouse.losses.outcomes import TEACHER, Outcomes
from stillhouse.losses.top_k import TopK, top_of
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.models.head import FinalStateHook
from stillhouse.models.vocabulary import Match


@dataclass
class TeacherOutput:
    rows: LazyLogits | TopK | None  # None from a teacher without a head
    states: list[Tensor]  # each [real, width]


class Teacher(ModelWrapper):
    table: Tensor

    def __init__(self, model: Any, layers: list[int] | None, match: Match) -> None:
        super().__init__(model.requires_grad_(False), layers)
        # Rows with a token that the teacher lacks were listed as unusable, so only padding maps to -1.
        self.register_buffer("table", match.table.clamp(min=0), persistent=False)
        self.outcomes = Outcomes(match, TEACHER)
        self.eval()

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """The batch's inputs in the teacher's own token ids."""
        inputs = {name: self.table[value] if "input_ids" in name else value for name, value in batch.inputs.items()}
        own = batch.teacher_inputs or {}
        return {name: value for name, value in (inputs | own).items() if value is not None or name not in own}

    def matched(self, states: Tensor, batch: Batch) -> Tensor:
        return states[batch.state_positions if batch.teacher_state_positions is None else batch.teacher_state_positions]

    def teach(self, batch: Batch, top_k: int | None = None, temperature: float = 1.0) -> TeacherOutput:
        """All in the head's dtype, as the cache holds it."""
        own = batch if batch.teacher_positions is None else replace(batch, positions=batch.teacher_positions)
        hidden, states, _ = self.read(own, self.inputs(batch))
        head = self.hook.head()
        rows, states = LazyLogits(hidden.to(head.weight.dtype), head), [state.to(head.weight.dtype) for state in states]
        return TeacherOutput(top_of(rows, self.outcomes, top_k, temperature) if top_k else rows, states)


class HeadlessTeacher(Teacher):
    """An encoder alone. It shares no token with the student, and teaches hidden states only."""

    hook_class = FinalStateHook

    def teach(self, batch: Batch, top_k: int | None = None, temperature: float = 1.0) -> TeacherOutput:
        return TeacherOutput(None, self.read(replace(batch, positions=batch.positions[:0]), self.inputs(batch))[1])
