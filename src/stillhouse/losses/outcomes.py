"""One model's logits as log-probabilities over the outcomes that the student and the teacher share."""

import torch
from torch import Tensor, nn

from stillhouse.models.vocabulary import Match

STUDENT, TEACHER = 0, 1


class Outcomes(nn.Module):
    columns: Tensor
    classes: Tensor | None

    def __init__(self, match: Match, side: int) -> None:
        super().__init__()
        self.register_buffer("columns", (match.student, match.teacher)[side], persistent=False)
        self.leading = torch.equal(self.columns, torch.arange(len(self.columns)))  # selected without a copy
        self.register_buffer("classes", match.classes[side] if match.classes else None, persistent=False)
        self.count = len(self.columns) if self.classes is None else int(self.classes.max()) + 1

    def are_all_of(self, logits: Tensor) -> bool:
        return self.leading and self.classes is None and self.count == logits.shape[-1]

    def forward(self, logits: Tensor, temperature: float = 1.0, known: Tensor | None = None) -> Tensor:
        """[rows, vocab] to [rows, outcomes]. `known` is `logits.log_softmax(-1)`, if the caller has it."""
        if known is not None and temperature == 1 and self.are_all_of(logits):
            return known
        logits = logits[:, : len(self.columns)] if self.leading else logits[:, self.columns]
        logits = logits if temperature == 1 else logits / temperature
        if self.classes is None:
            return logits.log_softmax(-1)
        masses = logits.new_zeros(len(logits), self.count)
        masses = masses.scatter_add(1, self.classes.expand_as(logits), logits.softmax(-1))
        return masses.clamp(min=1e-30).log()
