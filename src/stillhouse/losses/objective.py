"""The student, its projections and the loss of an update:

    sum(weight * (ce * CE + distill * T^2 * D)) / N  +  hidden * H  +  balance * B

A forward pass sees a part of the update. It divides by the whole update's counts and reports sums, never means.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import FACTORS, Batch
from stillhouse.config.schema import Loss
from stillhouse.losses.chunked import LazyLogits, chunked_loss
from stillhouse.losses.divergences import Divergence, kl
from stillhouse.losses.outcomes import STUDENT, TEACHER, Outcomes
from stillhouse.losses.teacher import TeacherOutput
from stillhouse.losses.top_k import TopK, pooled
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.models.head import widened
from stillhouse.models.vocabulary import Match

# The columns of the sums, which have one row per task. Those that are not per token are in the first row.
PER_TOKEN = ("loss", "ce", "distill", "correct", "agreed", "teacher_ce", "teacher_correct", "taught", "tokens")
TERMS = (*PER_TOKEN, "hidden", "balance", "matches", "positions")


class Objective(ModelWrapper):
    table: Tensor  # the teacher's id of each token

    def __init__(
        self,
        student: Any,
        settings: Loss,
        divergence: Divergence,
        tasks: list[str],
        match: Match | None = None,
        teacher_widths: list[int] | None = None,
    ) -> None:
        super().__init__(student, [layer for layer, _ in settings.hidden_layers] if settings.hidden else None)
        self.settings, self.divergence, self.tasks = settings, divergence, tasks
        self.outcomes = nn.ModuleList(
            Outcomes(match, side) for side in (STUDENT, TEACHER) if match and len(match.student)
        )
        self.aligned = bool(match and match.aligned)
        self.row_terms: Callable[..., Tensor] = self._row_terms  # `fused` may replace it
        self.register_buffer("table", match.table.clamp(min=0) if match else None, persistent=False)
        projections = list(map(nn.Linear, self.widths(), teacher_widths or []))
        self.projections = nn.ModuleList(projections)
        for projection in projections:
            if projection.in_features == projection.out_features:  # right at once for a student cut from its teacher
                nn.init.eye_(projection.weight)
                nn.init.zeros_(projection.bias)

    def loss(self, batch: Batch, teacher_output: TeacherOutput | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        """This batch's part of the loss of an update with `counts` (see Batch), and its sums [tasks, TERMS]."""
        settings = self.settings
        balancing = self.training and bool(settings.balance)
        inputs = batch.inputs | {"output_router_logits": True} if balancing else batch.inputs
        hidden, states, output = self.read(batch, inputs)

        taught = teacher_output.rows if teacher_output and (settings.distill or not self.training) else None
        top, taught = (taught, None) if isinstance(taught, TopK) else (None, taught)
        row_loss = partial(self._train_rows, batch, top) if self.training else partial(self._validation_rows, batch)
        total, table = chunked_loss(LazyLogits(hidden, self.hook.head()), taught, row_loss, len(PER_TOKEN))

        matching = balance = total.new_zeros(())
        for projection, ours, theirs in zip(
            self.projections, states, teacher_output.states if teacher_output else [], strict=True
        ):
            matching = matching + (projection(ours).float() - theirs.float()).square().mean(-1).sum() / len(states)
        if balancing:
            balance = output.aux_loss.float() * len(batch.state_positions)

        rows, positions, matches = counts.clamp(min=1).tolist()
        loss = total / rows + settings.hidden * matching / matches + (settings.balance or 0.0) * balance / positions
        sums = table.new_zeros(len(self.tasks), len(TERMS))
        sums[:, : len(PER_TOKEN)].index_add_(0, batch.tasks, table)
        own = [total.new_full((), count) for count in batch.counts[[2, 1]].tolist()]
        sums[0, len(PER_TOKEN) :] = torch.stack([matching, balance, *own]).detach()
        return loss, sums

    def _train_rows(
        self, batch: Batch, top: TopK | None, logits: Tensor, teacher: Tensor | None, rows: slice
    ) -> Tensor:
        per_row = {name: getattr(batch, name)[rows] for name in ("targets", *FACTORS)}
        return self.row_terms(logits, teacher, top and (top.columns[rows], top.log_p[rows]), per_row)

    def _row_terms(self, logits: Tensor, teacher: Tensor | None, top: Any, rows: dict[str, Tensor]) -> Tensor:
        settings, temperature = self.settings, self.settings.temperature
        logits, teacher = widened(logits), None if teacher is None else widened(teacher)  # here, where it is fused
        log_q = logits.log_softmax(-1)
        ce = -log_q.gather(-1, rows["targets"][:, None])[:, 0] * rows["ce_mask"]
        # The clamp keeps the gradient finite where q is exactly 1 and gamma is below 1.
        focused = ce * (-torch.expm1(-ce)).clamp(min=1e-12) ** settings.focal if settings.focal else ce
        loss, terms = settings.ce * rows["class_weights"] * focused, {"ce": ce}
        if top or teacher is not None:
            ours = self.outcomes[STUDENT](logits, temperature, log_q)
            if top:
                distill = self.divergence(pooled(ours, top[0]), top[1])
            elif teacher is not None:
                distill = self.divergence(ours, self.outcomes[TEACHER](teacher, temperature))
            terms["distill"] = distill = distill * rows["kd_mask"]
            loss = (loss if settings.ce else 0.0) + (settings.distill or 0.0) * temperature**2 * distill
        return _columns(rows["weights"] * loss, terms)

    def _validation_rows(self, batch: Batch, logits: Tensor, teacher: Tensor | None, rows: slice) -> Tensor:
        """Cross-entropy and forward KL at temperature 1, whatever is trained: they compare across steps and runs."""
        logits, teacher = widened(logits), None if teacher is None else widened(teacher)
        log_q, targets, taught = logits.log_softmax(-1), batch.targets[rows], batch.kd_mask[rows]
        terms = {"correct": logits.argmax(-1) == targets, "taught": taught}
        if teacher is not None:
            log_p, own = teacher.log_softmax(-1), self.table[targets]
            ours, theirs = self.outcomes[STUDENT](logits, known=log_q), self.outcomes[TEACHER](teacher, known=log_p)
            terms |= {"distill": kl(theirs, ours) * taught, "agreed": (ours.argmax(-1) == theirs.argmax(-1)) * taught}
            terms |= {"teacher_ce": -log_p.gather(-1, own[:, None])[:, 0], "teacher_correct": teacher.argmax(-1) == own}
        return _columns(-log_q.gather(-1, targets[:, None])[:, 0], terms)

    def advance(self, metrics: dict[str, Any], progress: float) -> dict[str, float]:
        """Called after each update with its figures and the share of the run done. Returns more figures."""
        return self.divergence.advance(metrics["distill"], progress) if "distill" in metrics else {}

    def report(self, sums: Tensor, training: bool) -> dict[str, Any]:
        """The figures of an update or a validation, from its sums over all passes and ranks."""

        def per_token(row: Tensor) -> dict[str, Any]:
            total = dict(zip(TERMS, row.tolist(), strict=True))
            names = {"loss": "loss", "ce": "ce"} if training else {"loss": "loss", "accuracy": "correct"}
            if self.outcomes and training:
                names |= {"distill": "distill"} if self.settings.distill else {}
            elif self.outcomes:  # another tokenizer's loss is over other tokens, and does not compare
                own = {"teacher_loss": "teacher_ce", "teacher_accuracy": "teacher_correct"}
                names |= {"forward_kl": "distill", "agreement": "agreed"} | (
                    {"aligned": "taught"} if self.aligned else own
                )
            counts = {name: "taught" if name in ("forward_kl", "agreement") else "tokens" for name in names}
            means = {name: total[term] / max(1, total[counts[name]]) for name, term in names.items()}
            return means | {"tokens": round(total["tokens"])}

        metrics = per_token(sums.sum(0))
        matching, balance, matches, positions = sums[0, len(PER_TOKEN) :].tolist()
        for name, part, count in (("hidden", matching, matches), ("balance", balance, positions)):
            weight = getattr(self.settings, name)
            if weight and (training or name == "hidden"):
                metrics[name] = part / max(1, count)
                metrics["loss"] += weight * metrics[name] if training else 0.0
        if any(self.tasks):
            tasks = {task or "main": per_token(row) for task, row in zip(self.tasks, sums, strict=True)}
            metrics["tasks"] = {task: values for task, values in tasks.items() if values["tokens"]}
        return metrics


def _columns(loss: Tensor, terms: dict[str, Tensor]) -> Tensor:
    """[rows, PER_TOKEN], with a gradient for the loss alone."""
    zeros = torch.zeros_like(loss)
    others = (terms.get(name, zeros).detach().to(loss.dtype) for name in PER_TOKEN[1:-1])
    return torch.stack([loss, *others, zeros + 1], -1)
