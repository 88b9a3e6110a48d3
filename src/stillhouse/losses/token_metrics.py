"""Validation's metrics: cross-entropy and forward KL at temperature 1, whatever is trained, so that runs compare."""

import torch
from torch import Tensor, nn

from stillhouse.losses.cross_entropy import cross_entropy
from stillhouse.losses.divergences import kl
from stillhouse.losses.outcomes import STUDENT, TEACHER, Outcomes
from stillhouse.losses.terms import Chunk
from stillhouse.losses.top_k import pooled
from stillhouse.models.vocabulary import Match

NAMES = ("loss", "accuracy", "forward_kl", "agreement", "aligned", "teacher_loss", "teacher_accuracy")


class TokenMetrics(nn.Module):
    teacher_ids: Tensor

    def __init__(self, match: Match | None) -> None:
        super().__init__()
        self.aligned = bool(match and match.aligned)
        if match and len(match.student):
            self.student_outcomes, self.teacher_outcomes = Outcomes(match, STUDENT), Outcomes(match, TEACHER)
            self.register_buffer("teacher_ids", match.table.clamp(min=0), persistent=False)

    def forward(self, chunk: Chunk) -> Tensor:
        """[rows, 2 * NAMES]: each metric's value times its count, and then the count: 0 where it does not apply."""
        values = {"loss": cross_entropy(chunk.log_probs, chunk.targets)}
        values["accuracy"] = chunk.logits.argmax(-1) == chunk.targets
        counts = dict.fromkeys(values, chunk.ce_mask)
        compared = self._against_teacher(chunk)
        values |= compared
        counts |= dict.fromkeys(compared, chunk.kd_mask)
        counts |= {name: chunk.kd_mask * chunk.ce_mask for name in compared if name.startswith("teacher_")}
        if self.aligned:
            values["aligned"], counts["aligned"] = chunk.kd_mask, torch.ones_like(chunk.kd_mask)

        zeros, columns = torch.zeros_like(values["loss"]), []
        for name in NAMES:
            count = counts.get(name, zeros).to(zeros.dtype)
            columns += [values.get(name, zeros) * count, count]
        return torch.stack(columns, -1)

    def _against_teacher(self, chunk: Chunk) -> dict[str, Tensor]:
        if chunk.top_k is None and chunk.teacher_logits is None:
            return {}
        log_q = self.student_outcomes(chunk.logits, known=chunk.log_probs)
        if (top := chunk.top_k) is not None:
            likeliest = top.columns.gather(1, top.log_p[:, :-1].argmax(-1, keepdim=True))[:, 0]
            return {"forward_kl": kl(top.log_p, pooled(log_q, top.columns)), "agreement": log_q.argmax(-1) == likeliest}
        assert chunk.teacher_logits is not None
        teacher_log_probs = chunk.teacher_logits.log_softmax(-1)
        log_p = self.teacher_outcomes(chunk.teacher_logits, known=teacher_log_probs)
        values = {"forward_kl": kl(log_p, log_q), "agreement": log_q.argmax(-1) == log_p.argmax(-1)}
        if not self.aligned:  # another tokenizer's loss is over other tokens, and does not compare
            targets = self.teacher_ids[chunk.targets]
            values["teacher_loss"] = cross_entropy(teacher_log_probs, targets)
            values["teacher_accuracy"] = chunk.teacher_logits.argmax(-1) == targets
        return values
