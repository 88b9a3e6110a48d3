"""Unlikelihood (Welleck et al. 2020): -log(1 - q) of each token with which the student's own reply repeats itself.

No divergence ends a loop, as a teacher goes along with one that has begun.
"""

from torch import Tensor, nn

from stillhouse.losses.terms import LossTerm, StudentOutput


class Unlikelihood(LossTerm, name="unlikelihood"):
    in_validation = False

    def forward(self, student: StudentOutput) -> Tensor:
        batch, head = student.batch, student.head
        assert head
        repeats = batch.extras["repeats"][: len(batch.targets)]  # [rows]; few, so their logits may all exist
        logits = head.finish(nn.functional.linear(student.hidden[repeats], head.weight, head.bias))
        others = logits.scatter(1, batch.targets[repeats, None], -float("inf"))
        return (logits.logsumexp(-1) - others.logsumexp(-1)).sum()
