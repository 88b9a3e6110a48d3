"""What classifiers and taggers share: which classes there are, in what order, and how a teacher's match them."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.data.class_names import class_names
from stillhouse.data.example import Example
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.models.saved_head import saved_head
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.heads import cells
from stillhouse.tasks.heads.columns import CLASSES, TAGS
from stillhouse.tasks.heads.linear import LinearHeadTask

log = logging.getLogger(__name__)


class ClassTask(LinearHeadTask):
    """An example's label is a class's name, or a list of them."""

    classes: list[str]  # in the order of the model's outputs; empty until the training rows are read

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        given, own = self.recipe.head.labels, self.saved.labels if self.saved.head == self.head else []
        if self.training:
            teacher_labels = saved_head(self.teacher).labels if self.teacher else []
            self.classes = given or (own if {*own} == {*teacher_labels} else teacher_labels)
        elif given and (not own or own == [*map(str, range(len(given)))]):  # the model has no names for its outputs
            self.classes = given
        else:
            self.classes = own
        if not (self.classes or self.training):
            raise InputError(f"MODEL: {self.student.adapter} does not name its classes. List them in head.labels.")
        self._numbered = given or self.classes

    def name_of(self, label: str) -> str:
        """A number counts into the classes, unless they are numbers themselves."""
        names = self._numbered
        counts = label.isdecimal() and int(label) < len(names) and not any(map(cells.is_number, names))
        return names[int(label)] if counts else label

    def names_in(self, label: Any) -> list[str]:
        return [] if label is None else list(map(self.name_of, [label] if isinstance(label, str) else label))

    def count_classes(self, examples: Examples) -> Counter[str]:
        return Counter(name for label in self.labels_of(examples) for name in self.names_in(label))

    def learn_labels(self, splits: Splits) -> None:
        if self.training:
            self._choose_classes(splits.train)
        for name, examples in splits.validation.items():
            counts = self.count_classes(examples)
            if unknown := sorted(counts.keys() - {*self.classes}):
                found = f"'{name}' has the label {listed(unknown)}, which the model lacks"
                if len(unknown) == len(counts):
                    raise InputError(f"{found}. Its classes are {listed(self.classes)}. Check the label column.")
                log.warning(f"{found}, so {sum(counts[one] for one in unknown):,} of its labels count as mistakes.")

    def _choose_classes(self, train: Examples) -> None:
        own = self.saved.labels if self.saved.head == self.head and not self.student.random else []
        if stored := self._stored_names():
            self._numbered = stored
            self.classes = self.classes or (own if {*own} == {*stored} else stored)
        counts = self.count_classes(train)
        if not self.classes:
            covered = counts.keys() <= {*own} or counts.keys() == {*map(str, range(len(own)))}
            self.classes = self._numbered = own if covered else in_order(counts)
            counts = self.count_classes(train)
        if unknown := sorted(counts.keys() - {*self.classes}):
            whose = "head.labels" if self.recipe.head.labels else "The teacher"
            raise InputError(
                f"{whose} lacks the label {listed(unknown)} of the training data, and has {listed(self.classes)}. "
                "Fix the rows, or list all the classes in head.labels."
            )
        if len(self.classes) < 2:
            raise InputError(f"All training rows have the label {listed(self.classes)}. Add rows of another class.")
        self.keeps_head = self.classes == own
        if own and not self.keeps_head:
            if self.student.adapter:
                raise InputError(f"{self.student.adapter} has other classes. Merge it with `export`, and train that.")
            log.info(f"{self.student.base} has other classes than the rows, so its head is replaced.")
        self.derive({"head.labels": self.classes})
        for key, weights in self._weight_keys().items():
            if unknown := sorted(weights.keys() - {*self.classes}):
                raise InputError(f"{key}: there is no class {listed(unknown)}. The classes are {listed(self.classes)}.")
        if single := [name for name in self.classes if counts[name] == 1]:
            log.warning(f"Only one training row has the label {listed(single)}. Check its spelling, or add rows.")
        if counts and not self.teacher and (absent := [name for name in self.classes if not counts[name]]):
            log.warning(f"No training row has the label {listed(absent)}, so the model will unlearn it.")
        spellings = Counter(name.casefold() for name in self.classes)
        if alike := [name for name in self.classes if spellings[name.casefold()] > 1]:
            log.warning(f"The labels {listed(alike)} differ only in case, and are different classes.")

    def _stored_names(self) -> list[str]:
        """Those that the training data keeps for the numbers in its label column."""
        if self._label_columns:
            return []
        stored = {column: names for source in self.training_sources for column, names in class_names(source).items()}
        usual = TAGS if self.head == "tag" else CLASSES
        named = self.recipe.data.columns.get(usual[0])
        wanted = [named.strip().lower()] if named else [*usual, *(stored if len(stored) == 1 else ())]
        return next((list(map(cells.class_name, stored[column])) for column in wanted if column in stored), [])

    def _weight_keys(self) -> dict[str, dict[str, float]]:
        of_tasks = {
            f"data.tasks.{name}.class_weights": one.class_weights for name, one in self.recipe.data.tasks.items()
        }
        return {"loss.class_weights": self.recipe.loss.class_weights} | of_tasks

    def weights_of(self, example: Example) -> Tensor:
        """[classes] what multiplies the cross-entropy of each."""
        task = self.recipe.data.tasks.get(example.task)
        weights = (task and task.class_weights) or self.recipe.loss.class_weights
        return (
            torch.tensor([weights.get(name, 1.0) for name in self.classes])
            if weights
            else torch.ones(len(self.classes))
        )

    def numbers_of(self, labels: Sequence[str | None]) -> tuple[Tensor, Tensor]:
        """Each label's output, and 0 where there is no label or the model lacks it."""
        known = {name: number for number, name in enumerate(self.classes)}
        numbers = torch.tensor([-1 if label is None else known.get(self.name_of(label), -1) for label in labels])
        return numbers.clamp(min=0), (numbers >= 0).float()

    def head_config(self, source: ModelSource) -> tuple[list[str], str | None]:
        return saved_head(source).labels if source is self.teacher else self.classes, None

    def match(self, teacher: ModelSource) -> Match:
        theirs = {name: number for number, name in enumerate(saved_head(teacher).labels)}
        shared = [(number, theirs[name]) for number, name in enumerate(self.classes) if name in theirs]
        if len(shared) < 2:
            raise InputError(
                f"teacher.name: classes are matched by name, and the teacher has {listed(theirs)}, where the student "
                f"has {listed(self.classes)}. Name them alike, in id2label of the teacher's config.json."
            )
        columns = torch.tensor(shared).T.contiguous()
        return Match(columns[0], columns[1], torch.tensor([theirs.get(name, -1) for name in self.classes]))

    def with_teacher_targets(
        self, targets: Tensor, teacher_logits: Tensor | None, unlabelled: Tensor, apart: bool = False
    ) -> Tensor:
        """[rows, classes] with the teacher's probabilities in the rows that have no label."""
        if teacher_logits is None or self.teacher is None:
            return targets
        match, probabilities = self.match(self.teacher), torch.zeros_like(targets)
        shared = teacher_logits[:, match.teacher].float()
        probabilities[:, match.student] = shared.sigmoid() if apart else shared.softmax(-1)
        return torch.where(unlabelled[:, None], probabilities, targets)


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value. The tag O comes first, as is usual."""
    return sorted(names, key=lambda name: (name != "O", float(name) if cells.is_number(name) else 0.0, name))


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:6]) + f" and {len(names) - 6:,} more" * (len(names) > 6)
