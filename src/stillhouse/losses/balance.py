"""A mixture of experts' load-balancing loss, as the model itself computes it."""

from typing import Any, ClassVar

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.losses.terms import LossTerm, StudentOutput


class Balance(LossTerm, name="balance"):
    in_validation = False
    model_inputs: ClassVar[dict[str, Any]] = {"output_router_logits": True}

    def count(self, batch: Batch) -> int:
        return len(batch.state_positions)

    def forward(self, student: StudentOutput) -> Tensor:
        return student.model_output.aux_loss.float() * self.count(student.batch)
