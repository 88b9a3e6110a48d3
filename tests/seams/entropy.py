"""Two loss terms from outside the package. Once this file is imported, `loss.terms={entropy: 0.1}` selects one."""

import torch

from stillhouse.losses.terms import LogitTerm, LossTerm


class Entropy(LogitTerm, name="entropy"):
    """Of the student's prediction. It needs logits, so the chunked head serves it."""

    def forward(self, chunk):  # -> [rows]
        return -(chunk.log_probs.exp() * chunk.log_probs).sum(-1)


class Variance(LossTerm, name="variance"):
    """Each hidden row's squared distance from the mean of the whole update's."""

    def collect(self, student):
        return student.hidden

    def forward(self, student):
        rows = student.collected.get("variance", [student.hidden.detach()])
        return (student.hidden - torch.cat(rows).mean(0)).square().sum(-1)
