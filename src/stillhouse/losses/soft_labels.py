"""Cross-entropy with a distribution that the row holds, such as the probabilities that `label` wrote."""

from torch import Tensor

from stillhouse.losses.terms import LossTerm, StudentOutput


class SoftCrossEntropy(LossTerm, name="soft_ce"):
    """`soft_targets` [rows, classes] is zero in the rows that plain cross-entropy serves."""

    head = "classify"
    in_validation = False

    def forward(self, student: StudentOutput) -> Tensor:
        log_q = student.logits().log_softmax(-1)
        values = -log_q * student.batch.extra("soft_targets") * student.batch.extra("class_weights")
        if self.settings.focal:
            values = values * (1 - log_q.exp()).clamp(min=1e-12) ** self.settings.focal
        return values.sum(-1)
