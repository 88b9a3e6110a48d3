"""`label` with a classifier, a regressor or a tagger: classes with their probabilities, numbers, or tags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.data import media
from stillhouse.data.columns import WORDS
from stillhouse.data.example import Example
from stillhouse.data.records import Record, UnusableRow
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.columns import Columns, Table
from stillhouse.tasks.heads.predicting import answer_rows
from stillhouse.tasks.heads.sources import SUFFIXES
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import Fields, Label, Labeller, Question

WRITTEN = ("label", "probabilities", "tokens", "tags", "structure")


class ClassLabeller(Labeller):
    name = "classify"
    batch_size = 64
    task: HeadTask

    def __init__(self, task: HeadTask, options: LabelOptions) -> None:
        super().__init__(task, options)
        self.suffixes = () if task.medium == "text" else SUFFIXES[task.medium]  # type: ignore[misc]

    def fields_of(self, line: str) -> Fields:
        return {self.task.medium: line}

    def questions(self, record: Record) -> list[Question]:
        """A label that the row had stays in it, as `given_label`."""
        task, fields = self.task, self.task.as_in_training(record).fields
        columns = Table([fields], record.file, task.medium).columns(task.head, labelled=False).inputs
        if task.medium != "text":
            asked: Fields = {task.medium: media.find(fields[columns[0]], record.file)}
        elif columns[0] in WORDS:
            asked = {"tokens": fields[columns[0]]}
        else:
            asked = {ours: fields[name] for ours, name in zip(("text", "text_pair"), columns, strict=False)}
        rest = {f"given_{name}" if name in WRITTEN else name: fields[name] for name in fields if name not in columns}
        return [Question(record, asked, rest, size=len(str(asked)))]

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        labels: list[Label] = []
        rows = []
        for question in questions:
            fields = {name: str(one) if isinstance(one, Path) else one for name, one in question.asked.items()}
            try:
                items = list(self.task.examples(replace(question.record, fields=fields), Columns(tuple(fields))))
            except UnusableRow as reason:
                labels.append(Label(problem=str(reason)))
                continue
            rows.append([item for item in items if isinstance(item, Example)])
            if len(rows[-1]) < len(items):
                self.notices.add("Some inputs are over the model's limit, and are labelled by their beginning.")
            labels.append(Label(self.task.name, ended=True))
        for label, answer in zip(
            (one for one in labels if one.ended), answer_rows(self.task, model, rows), strict=True
        ):
            label.confidence = answer.fields.get("confidence")
            label.fields = {name: answer.fields[name] for name in WRITTEN if name in answer.fields}
        return [[label] for label in labels]

    def row(self, question: Question, label: Label) -> Fields:
        return question.asked | label.fields


Labeller.known |= dict.fromkeys(("regress", "tag", "pairs"), ClassLabeller)
