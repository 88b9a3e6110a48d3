"""A regressor's squared error from the label or from its teacher, in standard deviations of the training labels.

A batch's `units` [rows, 3] are a shift, a scale and that deviation. The student's output and the batch's targets stand
for `shift + scale * value`. The teacher's is in the labels' own units.
"""

from torch import Tensor

from stillhouse.losses.terms import LossTerm, StudentOutput


class SquaredError(LossTerm, name="mse"):
    head = "regress"

    def forward(self, student: StudentOutput) -> Tensor:
        batch = student.batch
        _, scale, deviation = batch.extra("units").T
        return ((student.logits()[:, 0] - batch.targets) * scale / deviation).square() * batch.ce_mask


class SquaredErrorFromTeacher(LossTerm, name="mse_distill"):
    head = "regress"

    def forward(self, student: StudentOutput) -> Tensor:
        shift, scale, deviation = student.batch.extra("units").T
        targets = (student.teacher_logits()[:, 0] - shift) / scale
        return ((student.logits()[:, 0] - targets) * scale / deviation).square()
