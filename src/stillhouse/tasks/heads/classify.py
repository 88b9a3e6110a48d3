"""Classifiers: one class, or any number of them, for a text, a pair of texts, an image or a recording."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.data.records import Record, UnusableRow
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models.head import Head
from stillhouse.models.loading import ModelSource
from stillhouse.models.saved_head import saved_head
from stillhouse.tasks.heads import cells, scores
from stillhouse.tasks.heads.classes import ClassTask, listed
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.heads.preprocessors import Details
from stillhouse.tasks.heads.regression import fit_head

log = logging.getLogger(__name__)

IN_WORDS = re.compile(r"\D*[^\W\d]{3}\D*")  # unlike `A`, `7` and `class 3`
FLAGS = {"0": False, "false": False, "1": True, "true": True}


class Classify(ClassTask):
    """A row's details may also have "probabilities", as `label` writes them: those are then its target."""

    name = head = "classify"
    media = ("text", "image", "audio")
    head_keys = ("head.labels", "head.multi_label", "head.separator", "head.pooling", "head.init")
    scores = {"accuracy": -1, "f1": -1}  # noqa: RUF012

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.multi_label, self._soft = self.recipe.head.multi_label, False
        if not self.training:
            self.multi_label = self.saved.multi_label or bool(self.multi_label)
        if self.teacher:
            if self.multi_label not in (None, teacher_multi_label := saved_head(self.teacher).multi_label):
                raise InputError("teacher.name: only one of the two models gives a row several classes. Use another.")
            self.multi_label = teacher_multi_label

    @property
    def metric(self) -> str:  # type: ignore[override]
        return "f1" if self.multi_label else "accuracy"

    def label(self, record: Record, columns: Columns) -> Details:
        found = [record.fields.get(name) for name in columns.labels]
        if not found or (all(map(cells.is_empty, found)) and not (self.recipe.head.separator and found == [""])):
            return {}
        if len(found) > 1:
            flags = [FLAGS.get(cells.class_name(cell)) for cell in found]
            if None in flags:
                raise UnusableRow(f"'{columns.labels[flags.index(None)]}' is neither 0 nor 1")
            return {"label": [name for name, flag in zip(self._label_columns or (), flags, strict=True) if flag]}
        label, separator = cells.unpacked(found[0]), self.recipe.head.separator
        if separator and isinstance(label, str):
            label = [part for part in label.split(separator) if part.strip()]
        if isinstance(label, list) and label and all(type(one) is float for one in label) and {*label} <= {0, 1}:
            label = [number for number, flag in enumerate(label) if flag]  # as transformers takes several labels
        label = sorted({*map(cells.class_name, label)}) if isinstance(label, list) else cells.class_name(label)
        if cells.is_empty(given := record.fields.get("probabilities")):
            return {"label": label}
        probabilities = cells.probabilities(given)
        # A label that was corrected since the model wrote the row wins over the model's probabilities.
        if isinstance(label, str):
            agrees = probabilities.get(label, 0) >= max(probabilities.values(), default=1) > 0
        else:
            agrees = all((name in label) == (p > 0.5) or p == 0.5 for name, p in probabilities.items())
        return {"label": label} | ({"probabilities": probabilities} if agrees else {})

    def learn_labels(self, splits: Splits) -> None:
        if self.training:
            self._settle_kind(splits.train)
        for name, examples in {"data.train": splits.train, **splits.validation}.items():
            counts = [len(label) if isinstance(label, list) else 1 for label in self.labels_of(examples)]
            if (
                not self.multi_label
                and (odd := next((n for n, count in enumerate(counts) if count != 1), None)) is not None
            ):
                raise InputError(
                    f"{examples[odd].file}, line {examples[odd].line}: this row of '{name}' has {counts[odd]} labels, "
                    "and the model gives each row one. Fix the row, or train with head.multi_label=true."
                )
        super().learn_labels(splits)
        if self.training:
            self.keeps_head &= self.saved.multi_label == self.multi_label
            self._report_conflicts(splits.train)

    def _settle_kind(self, train: Examples) -> None:
        labels = self.labels_of(train)
        if self.multi_label is None:
            names = {label for label in labels if isinstance(label, str)}
            for name in sorted(names):
                if (mark := re.search("[;|,]", name)) and {part.strip() for part in name.split(mark[0])} <= names:
                    raise InputError(
                        f"The label '{name}' may be one class or several. For several, set head.separator='{mark[0]}'. "
                        "For one, set head.multi_label=false."
                    )
            several = any(isinstance(label, list) and len(label) != 1 for label in labels)
            self.multi_label = several or bool(self.recipe.head.separator)
        if self.multi_label and self.recipe.loss.divergence != "forward_kl":
            raise InputError("loss.divergence: with several labels a row, only forward_kl is offered. Remove the key.")
        self.derive({"head.multi_label": self.multi_label})
        self._soft = train.remember("soft", lambda: any("probabilities" in one.details for one in train))

    def _report_conflicts(self, train: Examples) -> None:
        first: dict[int, tuple[int, list[str]]] = {}
        conflicts: dict[int, tuple[int, int]] = {}
        for number, (group, label) in enumerate(
            zip(train.column("group").tolist(), self.labels_of(train), strict=True)
        ):
            if label is not None and first.setdefault(group, (number, self.names_in(label)))[1] != self.names_in(label):
                conflicts.setdefault(group, (first[group][0], number))
        if conflicts and not self.recipe.data.group_by:
            one, other = (train[number] for number in next(iter(conflicts.values())))
            log.warning(
                f"{len(conflicts):,} inputs come with two different labels, and are trained on both. The first has "
                f"{listed([self.reference(one)])} in {one.file}, line {one.line}, and "
                f"{listed([self.reference(other)])} in {other.file}, line {other.line}."
            )

    def strata(self, examples: Examples) -> np.ndarray:
        """Of several classes, a row counts for its rarest."""
        counts, free = self.count_classes(examples), super().strata(examples)
        rarest = [min(self.names_in(label), key=counts.__getitem__, default="") for label in self.labels_of(examples)]
        numbers = np.unique(np.array(rarest)[free == 0], return_inverse=True)[1]
        free[free == 0] = numbers
        return free

    def head_config(self, source: ModelSource) -> tuple[list[str], str | None]:
        return super().head_config(source)[0], f"{'multi' if self.multi_label else 'single'}_label_classification"

    def loss_weights(self) -> dict[str, float]:
        weights = super().loss_weights()
        if self.multi_label:
            return {{"ce": "bce", "distill": "binary_distill"}.get(name, name): one for name, one in weights.items()}
        return weights | ({"soft_ce": self.recipe.loss.ce} if self._soft else {})

    def _distributions(self, examples: Sequence[Example]) -> Tensor:
        """[rows, classes] each class's target probability. Rows without a label have zeros."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        targets = np.zeros((len(examples), len(self.classes)), np.float32)
        for row, example in zip(targets, examples, strict=True):
            given = example.details.get("probabilities") or dict.fromkeys(
                self.names_in(example.details.get("label")), 1
            )
            for name, probability in given.items():
                if self.name_of(name) in numbers:
                    row[numbers[self.name_of(name)]] = probability
        found = torch.from_numpy(targets)
        return found if self.multi_label else functional.normalize(found, p=1)

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        weights = torch.stack(list(map(self.weights_of, examples)))
        if self.multi_label:
            return self.batch(examples, self._distributions(examples), class_weights=weights)
        targets, known = self.numbers_of(
            [next(iter(self.names_in(one.details.get("label"))), None) for one in examples]
        )
        soft = torch.tensor([epoch is not None and "probabilities" in example.details for example in examples])
        extras = (
            {"soft_targets": self._distributions(examples) * soft[:, None], "class_weights": weights}
            if self._soft
            else {}
        )
        batch = self.batch(examples, targets, **extras)
        batch.ce_mask, batch.class_weights = known * ~soft, weights.gather(1, targets[:, None])[:, 0]
        return batch

    def examples_to_fit(self, train: Examples) -> list[Example]:
        """A class's name, where it is made of words, counts as one more text of that class.

        From 5 rows a class of Banking77, that is worth two points.
        """
        examples = super().examples_to_fit(train)
        if not examples or self.medium != "text" or self.preprocessor.letters or self.multi_label:
            return examples
        texts = [" ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_/.-]", " ", name).split()) for name in self.classes]
        if len(examples[0].details["texts"]) > 1 or not all(IN_WORDS.fullmatch(text) for text in texts):
            return examples
        for number, (name, text) in enumerate(zip(self.classes, texts, strict=True), 1):
            details = {"texts": [text], "label": name}
            example = self.example(Record("head.labels", number, {}), details, *self.preprocessor.measure(details)[:2])
            examples.append(replace(example, task=examples[0].task))
        return examples

    def fit_head(
        self, examples: Sequence[Example], features: Tensor, teacher_logits: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor] | None:
        if not examples:
            return None
        unlabelled = torch.tensor(["label" not in example.details for example in examples])
        targets = self.with_teacher_targets(
            self._distributions(examples), teacher_logits, unlabelled, bool(self.multi_label)
        )
        loss = functional.binary_cross_entropy_with_logits if self.multi_label else functional.cross_entropy
        return fit_head(features, targets, partial(loss, reduction="sum"), head.bias is not None)

    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Any]:
        """[classes] probabilities."""
        return list((rows.sigmoid() if self.multi_label else rows.softmax(-1)).numpy())

    def _chosen(self, answer: np.ndarray) -> list[str]:
        return [
            self.classes[number] for number in (np.flatnonzero(answer > 0.5) if self.multi_label else [answer.argmax()])
        ]

    def describe(self, example: Example, answer: Any) -> tuple[str, dict[str, Any]]:
        chosen, order = self._chosen(answer), np.argsort(-answer, kind="stable")
        probabilities = {self.classes[number]: float(f"{answer[number]:.4g}") for number in order}
        fields = {"label": chosen if self.multi_label else chosen[0], "confidence": round(self._confidence(answer), 4)}
        return ", ".join(chosen), fields | {"probabilities": probabilities}

    def _confidence(self, answer: np.ndarray) -> float:
        """With several classes, that of the least certain decision."""
        return float(np.maximum(answer, 1 - answer).min() if self.multi_label else answer.max())

    def reference(self, example: Example) -> str:
        return ", ".join(self.names_in(example.details.get("label")))

    def displayed(self, example: Example, answer: Any) -> str:
        return f"{', '.join(self._chosen(answer))} ({self._confidence(answer):.0%})"

    def _is_right(self, example: Example, answer: np.ndarray) -> bool:
        return {*self._chosen(answer)} == {*self.names_in(example.details["label"])}

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        if "label" not in examples[0].details:
            return {}
        truths, confidences = (
            [self.names_in(one.details["label"]) for one in examples],
            [*map(self._confidence, answers)],
        )
        if self.multi_label:
            names = [*self.classes, *sorted({name for truth in truths for name in truth} - {*self.classes})]
            wanted = np.array([[name in truth for name in names] for truth in truths])
            probabilities = np.pad(np.stack(answers), ((0, 0), (0, len(names) - len(self.classes))))
            metrics = scores.multi_label_scores(names, wanted, probabilities)
        else:
            guesses = [self._chosen(answer)[0] for answer in answers]
            metrics = scores.class_scores([truth[0] for truth in truths], guesses, confidences)
        wrong = ~np.array(list(map(self._is_right, examples, answers)))
        return metrics | {"mistakes": self.mistakes(examples, answers, (wrong * confidences).tolist())}
