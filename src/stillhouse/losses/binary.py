"""Several labels for a row: each class is a decision of its own. A row's value is the mean over the classes."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from stillhouse.losses.terms import LossTerm, StudentOutput


class BinaryCrossEntropy(LossTerm, name="bce"):
    """A class's weight falls on the rows that have it, as torch's `pos_weight` does."""

    head = "classify"

    def forward(self, student: StudentOutput) -> Tensor:
        batch, logits = student.batch, student.logits()
        weights = batch.extra("class_weights") if self.training else None
        values = binary_cross_entropy_with_logits(logits, batch.targets, reduction="none", pos_weight=weights)
        if self.settings.focal and self.training:
            doubt = (logits.sigmoid() - batch.targets).abs().clamp(min=1e-12)
            values = values * doubt**self.settings.focal
        return values.mean(-1) * batch.ce_mask


class BinaryDistillation(LossTerm, name="binary_distill"):
    """T^2 times the forward KL between the two models' decisions, over the classes that both have."""

    head = "classify"

    def forward(self, student: StudentOutput) -> Tensor:
        assert self.match
        temperature = self.settings.temperature
        ours = student.logits()[:, self.match.student.to(student.hidden.device)] / temperature
        theirs = student.teacher_logits()[:, self.match.teacher.to(ours.device)] / temperature
        p = torch.sigmoid(theirs)
        cross, entropy = (binary_cross_entropy_with_logits(one, p, reduction="none") for one in (ours, theirs))
        return temperature**2 * (cross - entropy).mean(-1)
