"""The student, its projections and the loss of an update:

    sum(weight * (ce * CE + distill * T^2 * D)) / N  +  hidden * H  +  balance * B

A forward pass sees a part of the update. It divides by the whole update's counts and reports sums, never means.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.models.vocabulary import Match, as_selector
from stillhouse.objective.chunked import Rows, chunked_loss
from stillhouse.objective.divergences import Divergence, kl
from stillhouse.objective.root import Root
from stillhouse.objective.teacher import Lesson
from stillhouse.objective.top_k import Top, pooled
from stillhouse.recipe.schema import Loss

# The columns of the sums, which have one row per task. Those that are not per token are in the first row.
PER_TOKEN = ("loss", "ce", "distill", "correct", "agreed", "teacher_ce", "teacher_correct", "tokens")
TERMS = (*PER_TOKEN, "hidden", "balance", "matches", "positions")


class Objective(Root):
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
        self.columns = (
            (as_selector(match.student), as_selector(match.teacher)) if match and len(match.student) else None
        )
        self.register_buffer("table", match and match.table.clamp(min=0), persistent=False)
        projections = list(map(nn.Linear, self.widths(), teacher_widths or []))
        self.projections = nn.ModuleList(projections)
        for projection in projections:
            if projection.in_features == projection.out_features:  # right at once for a student cut from its teacher
                nn.init.eye_(projection.weight)
                nn.init.zeros_(projection.bias)

    def loss(self, batch: Batch, lesson: Lesson | None, counts: Tensor) -> tuple[Tensor, Tensor]:
        """This batch's part of the loss of an update with `counts` (see Batch), and its sums [tasks, TERMS]."""
        settings = self.settings
        balancing = self.training and bool(settings.balance)
        inputs = batch.inputs | {"output_router_logits": True} if balancing else batch.inputs
        hidden, states, output = self.read(batch, inputs)

        taught = lesson.rows if lesson and (settings.distill or not self.training) else None
        top, taught = (taught, None) if isinstance(taught, Top) else (None, taught)
        row_loss = partial(self._train_rows, batch, top) if self.training else partial(self._validation_rows, batch)
        total, table = chunked_loss(Rows(hidden, self.tap.head()), taught, row_loss, len(PER_TOKEN))

        matching = balance = total.new_zeros(())
        for projection, ours, theirs in zip(self.projections, states, lesson.states if lesson else [], strict=True):
            matching = matching + (projection(ours).float() - theirs.float()).square().mean(-1).sum() / len(states)
        if balancing:
            balance = output.aux_loss.float() * len(batch.real)

        rows, positions, matches = counts.clamp(min=1).tolist()
        loss = total / rows + settings.hidden * matching / matches + (settings.balance or 0.0) * balance / positions
        sums = table.new_zeros(len(self.tasks), len(TERMS))
        sums[:, : len(PER_TOKEN)].index_add_(0, batch.tasks, table)
        own = [total.new_full((), count) for count in batch.counts[[2, 1]].tolist()]
        sums[0, len(PER_TOKEN) :] = torch.stack([matching, balance, *own]).detach()
        return loss, sums

    def _train_rows(self, batch: Batch, top: Top | None, logits: Tensor, teacher: Tensor | None, rows: slice) -> Tensor:
        settings, temperature = self.settings, self.settings.temperature
        log_q = logits.log_softmax(-1)
        ce = -log_q.gather(-1, batch.targets[rows, None])[:, 0] * batch.given[rows]
        # The clamp keeps the gradient finite where q is exactly 1 and gamma is below 1.
        focused = ce * (-torch.expm1(-ce)).clamp(min=1e-12) ** settings.focal if settings.focal else ce
        loss = settings.ce * batch.class_weights[rows] * focused
        distill = zeros = torch.zeros_like(ce)
        if top or teacher is not None:
            ours = self._shared(0, logits, temperature, log_q)
            if top:
                distill = self.divergence(pooled(ours, top.columns[rows]), top.log_p[rows])
            elif teacher is not None:
                distill = self.divergence(ours, self._shared(1, teacher, temperature))
            loss = (loss if settings.ce else 0.0) + (settings.distill or 0.0) * temperature**2 * distill
        return _columns(batch.weights[rows] * loss, ce, distill, zeros, zeros, zeros, zeros, zeros + 1)

    def _validation_rows(self, batch: Batch, logits: Tensor, teacher: Tensor | None, rows: slice) -> Tensor:
        """Cross-entropy and forward KL at temperature 1, whatever is trained: they compare across steps and runs."""
        log_q = logits.log_softmax(-1)
        ce = -log_q.gather(-1, batch.targets[rows, None])[:, 0]
        distill = agreed = own_ce = own_correct = zeros = torch.zeros_like(ce)
        if teacher is not None:
            log_p, targets = teacher.log_softmax(-1), self.table[batch.targets[rows]]
            own_ce, own_correct = -log_p.gather(-1, targets[:, None])[:, 0], zeros + (teacher.argmax(-1) == targets)
            ours, theirs = self._shared(0, logits, 1.0, log_q), self._shared(1, teacher, 1.0, log_p)
            distill, agreed = kl(theirs, ours), zeros + (ours.argmax(-1) == theirs.argmax(-1))
        correct = zeros + (logits.argmax(-1) == batch.targets[rows])
        return _columns(ce, ce, distill, correct, agreed, own_ce, own_correct, zeros + 1)

    def _shared(self, side: int, logits: Tensor, temperature: float, known: Tensor | None = None) -> Tensor:
        """The student's (0) or teacher's (1) log-probabilities [rows, shared]. `known` are those over all columns."""
        assert self.columns
        columns = self.columns[side]
        if temperature != 1:
            return (logits[:, columns] / temperature).log_softmax(-1)
        whole = isinstance(columns, slice) and columns.stop == logits.shape[-1]
        return known if whole and known is not None else logits[:, columns].log_softmax(-1)

    def advance(self, figures: dict[str, Any], progress: float) -> dict[str, float]:
        """Called after each update with its figures and the share of the run done. Returns more figures."""
        return self.divergence.advance(figures["distill"], progress) if "distill" in figures else {}

    def report(self, sums: Tensor, training: bool) -> dict[str, Any]:
        """The figures of an update or a validation, from its sums over all passes and ranks."""

        def per_token(row: Tensor) -> dict[str, Any]:
            total = dict(zip(TERMS, row.tolist(), strict=True))
            names = {"loss": "loss", "ce": "ce"} if training else {"loss": "loss", "accuracy": "correct"}
            if self.columns and (self.settings.distill or not training):
                names |= {"distill": "distill"} if training else {"forward_kl": "distill", "agreement": "agreed"}
                names |= {} if training else {"teacher_loss": "teacher_ce", "teacher_accuracy": "teacher_correct"}
            means = {name: total[term] / max(1, total["tokens"]) for name, term in names.items()}
            return means | {"tokens": round(total["tokens"])}

        figures = per_token(sums.sum(0))
        matching, balance, matches, positions = sums[0, len(PER_TOKEN) :].tolist()
        for name, part, count in (("hidden", matching, matches), ("balance", balance, positions)):
            weight = getattr(self.settings, name)
            if weight and (training or name == "hidden"):
                figures[name] = part / max(1, count)
                figures["loss"] += weight * figures[name] if training else 0.0
        if any(self.tasks):
            tasks = {task or "main": per_token(row) for task, row in zip(self.tasks, sums, strict=True)}
            figures["tasks"] = {task: values for task, values in tasks.items() if values["tokens"]}
        return figures


def _columns(loss: Tensor, *others: Tensor) -> Tensor:
    return torch.stack([loss, *(other.detach() for other in others)], -1)
