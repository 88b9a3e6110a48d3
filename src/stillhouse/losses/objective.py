"""The student and the loss of an update: over its terms, the sum of weight * (the term's sum / the term's count).

A micro-batch is a part of the update. It divides by the whole update's counts, and reports sums, never means.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from stillhouse.batch import FACTORS, Batch
from stillhouse.config.schema import Loss
from stillhouse.losses import token_metrics
from stillhouse.losses.chunked import LazyLogits, chunked_loss
from stillhouse.losses.terms import Chunk, LogitTerm, LossTerm, StudentOutput, term_named
from stillhouse.losses.top_k import TopK
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.models.head import Hook, widened

if TYPE_CHECKING:
    from stillhouse.teachers import Teacher, TeacherOutput

# By metric, [1 + tasks, 2]: its sum and its count, over all rows and then over those of each of `data.tasks`.
Sums = dict[str, Tensor]


class Objective(ModelWrapper):
    """Checkpoints name weights by these attributes, so `model`, `projections` and `terms` keep their names."""

    def __init__(
        self,
        student: Any,
        hook: Hook,
        settings: Loss,
        weights: Mapping[str, float],
        tasks: list[str],
        teacher: "Teacher | None" = None,
        layers: list[int] | None = None,
    ) -> None:
        """`weights` names the terms. `layers` are the student's whose states are compared with the teacher's."""
        super().__init__(student, hook, layers)
        match = teacher.match if teacher else None
        self.weights, self.tasks = dict(weights), tasks
        self.projections = nn.ModuleList(map(_projection, self.widths(), teacher.state_widths if teacher else []))
        self.terms = nn.ModuleDict({name: term_named(name)(settings, match) for name in weights})
        self.token_metrics = token_metrics.TokenMetrics(match)
        self.chunk_loss: Callable[..., Tensor] = self._chunk_loss  # `engine.compile` may replace it

    def named_terms(self) -> dict[str, LossTerm]:
        return {name: cast(LossTerm, self.terms[name]) for name in self.weights}

    def counts(self, batch: Batch) -> Tensor:
        """[1 + terms]: the supervised rows, and each term's count. Summed over an update, they divide its loss."""
        return torch.tensor([len(batch.targets), *(term.count(batch) for term in self.named_terms().values())])

    def run_student(self, batch: Batch, teacher: "TeacherOutput | None") -> StudentOutput:
        inputs = dict(batch.inputs)
        for term in self._whole_batch_terms().values():
            inputs |= term.model_inputs
        hidden, states, output = self.read(batch, inputs)
        projected = [project(state) for project, state in zip(self.projections, states, strict=False)]
        return StudentOutput(batch, hidden, self.hook.head(), projected, output, teacher)

    def loss(self, student: StudentOutput, counts: Tensor) -> tuple[Tensor, Sums]:
        """This micro-batch's part of the loss of an update with `counts`, and its sums for `report`."""
        batch = student.batch
        rows, *term_counts = counts.clamp(min=1).tolist()
        divisors = dict(zip(self.weights, term_counts, strict=True))

        total, sums = self._logit_terms(student)
        loss = total / rows
        for name, term in self._whole_batch_terms().items():
            values = term(student)
            sums[name] = sums["tokens"].new_zeros(1 + len(self.tasks), 2)
            if values.ndim:
                values = values * batch.weights
                sums[name] = self._by_task(batch, values)
            total = values.sum()
            sums[name][0, 0], sums[name][0, 1] = total.detach(), term.count(batch)
            loss = loss + self.weights[name] * total / divisors[name]
        return loss, sums

    def report(self, sums: Sums, training: bool) -> dict[str, Any]:
        """The metrics of an update or a validation, from its sums over all micro-batches and ranks."""
        metrics = self._means(sums, 0, training)
        if any(self.tasks):
            tasks = {task or "main": self._means(sums, row, training) for row, task in enumerate(self.tasks, 1)}
            metrics["tasks"] = {task: means for task, means in tasks.items() if means["tokens"]}
        return metrics

    def advance(self, metrics: dict[str, Any], progress: float) -> dict[str, float]:
        """Called after each update with its metrics and the share of the run done. Returns more metrics."""
        more: dict[str, float] = {}
        for name, term in self.named_terms().items():
            if name in metrics:
                more |= term.advance(metrics[name], progress)
        return more

    def _whole_batch_terms(self) -> dict[str, LossTerm]:
        terms = {name: term for name, term in self.named_terms().items() if not isinstance(term, LogitTerm)}
        return {name: term for name, term in terms.items() if self.training or term.in_validation}

    def _logit_terms(self, student: StudentOutput) -> tuple[Tensor, Sums]:
        """The weighted sum of all the terms that need logits, through the chunked head."""
        batch = student.batch
        names = [name for name, term in self.named_terms().items() if isinstance(term, LogitTerm)]
        sums = {"tokens": self._by_task(batch, torch.ones_like(batch.weights))}
        if not names:
            return batch.weights.new_zeros(()), sums

        factors = {name: getattr(batch, name) for name in ("targets", *FACTORS)}
        teacher_logits = student.teacher.logits if student.teacher else None
        if student.teacher and student.teacher.weights is not None:
            factors["kd_mask"] = batch.kd_mask * student.teacher.weights
        if self.training and names == ["ce"]:  # it teaches states alone, so its logits need not be made
            teacher_logits = None
        top_k = teacher_logits if isinstance(teacher_logits, TopK) else None
        plain = self._validates_plainly(self.training)

        def row_loss(logits: Tensor, teacher: Tensor | None, rows: slice) -> Tensor:
            own = {name: values[rows] for name, values in factors.items()}
            top = (top_k.columns[rows], top_k.log_p[rows]) if top_k else None
            if plain:
                return self.token_metrics(_chunk(logits, teacher, top, own))
            return self.chunk_loss(logits, teacher, top, own)

        assert student.head
        columns = 2 * len(token_metrics.NAMES) if plain else 1 + len(names)
        dense = None if isinstance(teacher_logits, TopK) else teacher_logits
        total, table = chunked_loss(LazyLogits(student.hidden, student.head), dense, row_loss, columns)
        if plain:
            for name, pair in zip(token_metrics.NAMES, table.split(2, dim=1), strict=True):
                sums[name] = self._by_task(batch, pair[:, 0], pair[:, 1])
        else:
            for name, values in zip(["loss", *names], table.T, strict=True):
                sums[name] = self._by_task(batch, values)
        return total, sums

    def _chunk_loss(self, logits: Tensor, teacher: Tensor | None, top: Any, rows: dict[str, Tensor]) -> Tensor:
        """[rows, 1 + logit terms]: the loss, with its gradient, and then each term's logged value."""
        chunk = _chunk(logits, teacher, top, rows)
        terms = {name: term for name, term in self.terms.items() if isinstance(term, LogitTerm)}
        loss, logged = torch.zeros_like(rows["weights"]), []
        for name, term in terms.items():
            values = term(chunk)
            logged.append(values.detach())
            if self.weights[name] or len(terms) == 1:  # the chunked head needs a gradient, if only one of zeros
                loss = loss + self.weights[name] * term.reweighted(values, chunk)
        return torch.stack([rows["weights"] * loss, *logged], -1)

    def _validates_plainly(self, training: bool) -> bool:
        """A task with cross-entropy is validated by that alone. Any other is validated by its own loss."""
        return not training and "ce" in self.weights

    def _by_task(self, batch: Batch, values: Tensor, counts: Tensor | None = None) -> Tensor:
        values = widened(values.detach())
        pairs = torch.stack([values, torch.ones_like(values) if counts is None else counts], -1)
        by_task = pairs.new_zeros(len(self.tasks), 2).index_add_(0, batch.tasks, pairs)
        return torch.cat([by_task.sum(0, keepdim=True), by_task])

    def _means(self, sums: Sums, row: int, training: bool) -> dict[str, Any]:
        means: dict[str, Any] = {"loss": 0.0}
        for name, table in sums.items():
            total, count = table[row].tolist()
            if name == "tokens":
                means[name] = round(count)
            elif count:
                means[name] = total / count
        if self._validates_plainly(training) and "accuracy" not in means:  # rows without labels: the teacher judges
            means["loss"] = means.get("forward_kl", 0.0)
        if not self._validates_plainly(training):
            for name, term in self.named_terms().items():
                if name in means and not isinstance(term, LogitTerm):  # those are in "loss" already
                    means["loss"] += self.weights[name] * means[name]
        return means


def add_up(parts: list[Sums], over_ranks: Callable[[Tensor], Tensor]) -> Sums:
    """The micro-batches' sums as one, on the CPU, with a single collective."""
    total = torch.stack([torch.stack(list(sums.values())) for sums in parts]).sum(0)
    return dict(zip(parts[0], over_ranks(total).cpu().double(), strict=True))


def _chunk(logits: Tensor, teacher: Tensor | None, top: Any, rows: dict[str, Tensor]) -> Chunk:
    """Logits are widened here, inside what is compiled."""
    logits = widened(logits)
    teacher = None if teacher is None else widened(teacher)
    top_k = TopK(*top) if top else None
    masks = rows["ce_mask"], rows["kd_mask"], rows["class_weights"]
    return Chunk(logits, logits.log_softmax(-1), teacher, top_k, rows["targets"], *masks)


def _projection(student_width: int, teacher_width: int) -> nn.Linear:
    projection = nn.Linear(student_width, teacher_width)
    if student_width == teacher_width:  # right at once for a student pruned from its teacher
        nn.init.eye_(projection.weight)
        nn.init.zeros_(projection.bias)
    return projection
