"""Regressors: one number for a text, a pair of texts, an image or a recording.

The head trains on standardised targets. The saved one has the mean and the deviation folded into its weights, so it
answers in the labels' own units wherever it is loaded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models.classifier import output_layer
from stillhouse.models.head import Head
from stillhouse.models.loading import ModelSource
from stillhouse.models.saved_head import saved_keys
from stillhouse.models.vocabulary import Match, identity_match
from stillhouse.tasks.heads import scores
from stillhouse.tasks.heads.linear import LinearHeadTask
from stillhouse.tasks.heads.regression import fit_head

SCATTER_POINTS = 200


class Regress(LinearHeadTask):
    name = head = "regress"
    media = ("text", "image", "audio")
    head_keys = ("head.pooling", "head.init", "head.mean", "head.std")
    scores = {"spearman": -1, "pearson": -1, "rmse": 1}  # noqa: RUF012
    metric = "spearman"

    # While it trains, the label is `shift + scale * output`.
    shift, scale = 0.0, 1.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.keeps_head = self.saved.head == self.head and not self.student.random

    def learn_labels(self, splits: Splits) -> None:
        if not self.training:
            return
        if values := [label for label in self.labels_of(splits.train) if label is not None]:
            mean, std = float(np.mean(values)), float(np.std(values))
        else:
            teacher_keys = saved_keys(self.teacher) if self.teacher else {}
            mean, std = teacher_keys.get("head.mean") or 0.0, teacher_keys.get("head.std") or 1.0
        if not (std or self.teacher):
            raise InputError(
                f"All training rows have the label {mean:g}, so there is nothing to learn. Check the column."
            )
        given = self.recipe.head
        self.derive({"head.mean": mean if given.mean is None else given.mean, "head.std": given.std or std or 1.0})

    def head_config(self, source: ModelSource) -> tuple[list[str], str | None]:
        return ["value"], "regression"

    def load(self, source: ModelSource, dtype: Any) -> Any:
        model = super().load(source, dtype)
        if source.trains:  # a causal model's head has no bias to hold the mean
            self.shift = (self.recipe.head.mean or 0.0) if output_layer(model).bias is not None else 0.0
            self.scale = self.recipe.head.std or 1.0
        return model

    def match(self, teacher: ModelSource) -> Match:
        return identity_match(1)

    def loss_weights(self) -> dict[str, float]:
        names = {"ce": "mse", "distill": "mse_distill"}
        return {names.get(name, name): weight for name, weight in super().loss_weights().items()}

    def _standard(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([(one.details.get("label", self.shift) - self.shift) / self.scale for one in examples])

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        units = torch.tensor([self.shift, self.scale, self.recipe.head.std or 1.0]).expand(len(examples), -1)
        return self.batch(examples, self._standard(examples), units=units)

    def fit_head(
        self, examples: Sequence[Example], features: Tensor, teacher_logits: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor] | None:
        if self.keeps_head:
            bias = torch.zeros(1) if head.bias is None else head.bias
            return head.weight / self.scale, (bias - self.shift) / self.scale
        if not examples:
            return None
        targets = self._standard(examples)[:, None]
        if teacher_logits is not None:
            labelled = torch.tensor([["label" in example.details] for example in examples])
            targets = torch.where(labelled, targets, (teacher_logits.float() - self.shift) / self.scale)
        return fit_head(
            features, targets, lambda ours, wanted: (ours - wanted).square().sum() / 2, head.bias is not None
        )

    def weights_to_save(self, model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        layer = output_layer(model)
        name = next(name for name, module in model.named_modules() if module is layer)
        own = {f"{name}.weight": weights[f"{name}.weight"] * self.scale}
        if layer.bias is not None:
            own[f"{name}.bias"] = weights[f"{name}.bias"] * self.scale + self.shift
        return weights | own

    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Any]:
        return [self.shift + self.scale * value for value in rows[:, 0].tolist()]

    def describe(self, example: Example, answer: Any) -> tuple[str, dict[str, Any]]:
        return f"{answer:.6g}", {"label": float(f"{answer:.7g}")}

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        if "label" not in examples[0].details:
            return {}
        truth, guess = np.array([example.details["label"] for example in examples]), np.array(answers)
        mistakes = self.mistakes(examples, answers, np.abs(truth - guess).tolist())
        return scores.number_scores(truth, guess) | {"mistakes": mistakes, "scatter": scatter(truth, guess)}


def scatter(truth: np.ndarray, guess: np.ndarray) -> list[list[float]]:
    """Pairs of a label and its prediction, spread evenly over the set."""
    rows = np.linspace(0, len(truth) - 1, min(SCATTER_POINTS, len(truth))).astype(int)
    return [[float(f"{value:.4g}") for value in (truth[row], guess[row])] for row in rows]
