"""Knowledge distillation: T^2 times a divergence between the two models' distributions at temperature T."""

import torch
from torch import Tensor

from stillhouse.config.schema import Loss
from stillhouse.losses.divergences import make_divergence
from stillhouse.losses.outcomes import STUDENT, TEACHER, Outcomes
from stillhouse.losses.terms import Chunk, LogitTerm
from stillhouse.losses.top_k import pooled
from stillhouse.models.vocabulary import Match


class Distillation(LogitTerm, name="distill"):
    def __init__(self, settings: Loss, match: Match) -> None:
        super().__init__(settings, match)
        self.student_outcomes, self.teacher_outcomes = Outcomes(match, STUDENT), Outcomes(match, TEACHER)
        self.divergence = make_divergence(settings)
        self.state = self.divergence.state

    def forward(self, chunk: Chunk) -> Tensor:
        temperature = self.settings.temperature
        log_q = self.student_outcomes(chunk.logits, temperature, chunk.log_probs)
        if chunk.top_k is not None:
            log_q, log_p = pooled(log_q, chunk.top_k.columns), chunk.top_k.log_p
        elif chunk.teacher_logits is not None:
            log_p = self.teacher_outcomes(chunk.teacher_logits, temperature)
        else:  # the teacher has nothing to say about this micro-batch
            return torch.zeros_like(chunk.kd_mask)
        return self.divergence(log_q, log_p) * chunk.kd_mask

    def reweighted(self, values: Tensor, chunk: Chunk) -> Tensor:
        return self.settings.temperature**2 * values

    def advance(self, mean: float, progress: float) -> dict[str, float]:
        return self.divergence.advance(mean, progress)
