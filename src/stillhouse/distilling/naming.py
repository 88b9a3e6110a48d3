"""What a head's rows must say themselves once they are split: the names of their classes, and which column is which."""

from dataclasses import replace
from typing import Any

from stillhouse.data.class_names import class_names
from stillhouse.data.columns import CLASSES, INPUTS, NUMBERS, WORDS
from stillhouse.data.media import MediaSource
from stillhouse.data.records import Record
from stillhouse.data.sources import Source
from stillhouse.distilling.job import Job
from stillhouse.models.saved_head import saved_head
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.labeller import Fields

Names = dict[str, list[str]]  # by column, the classes that its numbers count into


def stored_names(job: Job, source: Source) -> Names:
    """Those that `datasets` keeps. `head.labels` wins, and so does a teacher with as many classes under other names."""
    if job.head not in ("classify", "tag") or job.recipe.head.labels:
        return {}
    stored = class_names(source.rows if isinstance(source, MediaSource) else source)
    own = saved_head(job.teacher_task.student).labels if job.teacher_task else []
    return {column: names for column, names in stored.items() if len(names) != len(own) or {*names} == {*own}}


def with_class_names(record: Record, classes: Names) -> Record:
    def named(cell: Any, names: list[str]) -> Any:
        if isinstance(cell, list):
            return [named(item, names) for item in cell]
        if cell == -1:  # how `datasets` marks a row without a label
            return None
        return names[int(cell)] if str(cell).isdecimal() and int(cell) < len(names) else cell

    found = {column: named(record.fields[column], classes[column]) for column in classes.keys() & record.fields.keys()}
    return replace(record, fields=record.fields | found)


def under_known_names(fields: Fields, columns: Columns, task: HeadTask) -> Fields:
    """Columns of other names are told apart by which of them repeats, and a few rows cannot show that."""
    ours = {}
    if len(columns.inputs) == 1 and columns.inputs[0] not in (*INPUTS[task.medium], *WORDS):
        ours[columns.inputs[0]] = task.medium
    if len(columns.labels) == 1 and task.head != "tag" and columns.labels[0] not in (*CLASSES, *NUMBERS):
        ours[columns.labels[0]] = "label"
    return {ours.get(name, name): value for name, value in fields.items()}
