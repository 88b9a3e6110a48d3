"""A head at work outside the loop: rows in batches of like size, and `predict`'s inputs with their answers."""

import json
import logging
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import Source
from stillhouse.errors import InputError
from stillhouse.tasks.heads.cells import is_empty
from stillhouse.tasks.inputs import input_rows

if TYPE_CHECKING:
    from stillhouse.tasks.heads.base import HeadTask

log = logging.getLogger(__name__)

BATCH_TOKENS, BATCH_ROWS = 2048, 64  # of a forward pass
SORTED_ROWS = 1024  # are read, and sorted by size, at a time


class Answer(str):
    """The line that `predict` prints."""

    fields: dict[str, Any]  # the answer in full, such as the label with its probabilities
    columns: dict[str, Any]  # the row's own


def in_batches(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """In their order. Sorted by size, they waste least on padding."""
    batch: list[Example] = []
    for example in examples:
        size = max(one.size for one in (*batch, example))
        if batch and (len(batch) == BATCH_ROWS or size * (len(batch) + 1) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(example)
    if batch:
        yield batch


def answer_rows(task: "HeadTask", model: Any, rows: Sequence[list[Example]]) -> list[Answer]:
    """`rows` has each row's examples."""
    examples = sorted((example for row in rows for example in row), key=lambda example: example.size)
    answers = [answer for batch in in_batches(examples) for answer in task.generate(model, batch)]
    found = dict(zip(map(id, examples), answers, strict=True))
    results = []
    for row in rows:
        text, fields = task.describe(*task.joined(row, [found[id(example)] for example in row]))
        results.append(Answer(text))
        results[-1].fields, results[-1].columns = fields, {}
    return results


def predict(task: "HeadTask", model: Any, inputs: Sequence[str]) -> Iterator[tuple[str, Answer]]:
    named, cut = _named_rows(task, inputs), list[str]()
    while chunk := list(islice(named, SORTED_ROWS)):
        rows, read = [], task.with_columns((record for _, record in chunk), labelled=False)
        for (name, _), (record, columns) in zip(chunk, read, strict=True):
            try:
                items = list(task.examples(record, columns))
            except UnusableRow as reason:
                raise InputError(f"{name[:200]}: {reason}. Fix that input.") from None
            rows.append([item for item in items if isinstance(item, Example)])
            cut += [f"{name[:60]}: {item.reason}" for item in items if isinstance(item, Problem)]
        for (name, record), answer in zip(chunk, answer_rows(task, model, rows), strict=True):
            if name not in record.fields.values():  # else the input was no row
                answer.columns = as_json(record.fields)
            yield name, answer
    if cut:
        log.warning(f"{len(cut):,} inputs were cut, such as {cut[0]}.")


def _named_rows(task: "HeadTask", inputs: Sequence[str]) -> Iterator[tuple[str, Record]]:
    def open_rows(spec: str) -> Source:
        return task.open(spec, "INPUT", "test")

    for word in inputs:
        if task.medium != "text" and Path(word).expanduser().is_dir():
            for record in open_rows(word).records():
                if isinstance(record, Problem):
                    log.warning(f"{record.file} is left out: {record.reason}.")
                else:
                    yield record.file, record
        else:
            yield from input_rows([word], open_rows, task.recipe.data.columns, task.medium)


def as_json(columns: dict[str, Any]) -> dict[str, Any]:
    """Dates become text, and embedded media their size."""

    def shown(value: Any) -> str:
        return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)

    filled = {name: None if is_empty(value) else value for name, value in columns.items()}
    return json.loads(json.dumps(filled, default=shown))
