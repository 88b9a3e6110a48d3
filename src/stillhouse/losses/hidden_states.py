"""Hidden-state matching: the mean squared error of the student's projected states, averaged over pairs of layers."""

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.losses.terms import LossTerm, StudentOutput


class HiddenStates(LossTerm, name="hidden"):
    def count(self, batch: Batch) -> int:
        return len(batch.state_positions if batch.pooled is None else batch.pooled)

    def forward(self, student: StudentOutput) -> Tensor:
        assert student.teacher
        total = student.hidden.new_zeros(()).float()
        for ours, theirs in zip(student.states, student.teacher.states, strict=True):
            errors = (ours.float() - theirs.float()).square().mean(-1)  # [states]
            total = total + errors.sum() / len(student.states)
        return total
