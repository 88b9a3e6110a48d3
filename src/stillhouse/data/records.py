"""What a reader yields: a row as it stands in its file, or the reason why it cannot be used."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Record:
    """One row. `line` counts from 1: the line on which the row starts, or its number where a format has no lines.

    A text file is one document with the field `text`. A large one comes in pieces, all but the last with
    `continues` set.
    """

    file: str
    line: int
    fields: dict[str, Any]
    continues: bool = False

    @property
    def size(self) -> int:
        """Roughly its characters and bytes."""
        return _size(self.fields)

    def __reduce__(self) -> tuple[Any, ...]:
        """Every row is sent to a worker, and a dataclass's own pickling takes longer than parsing the row."""
        return Record, (self.file, self.line, self.fields, self.continues)


def _size(value: Any) -> int:
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value)) if value and not isinstance(value[0], int | float) else 4 * len(value)
    return 0


@dataclass(frozen=True, slots=True)
class Problem:
    """A row that was skipped or, if `cut` is set, shortened and kept. An `excluded` one asked to be skipped."""

    file: str
    line: int
    reason: str
    cut: bool = False
    excluded: bool = False


@dataclass
class Tally:
    """What an encoder has noted about a source's rows. The tallies of a source's parts add up to that of the whole."""

    notices: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.notices |= other.notices
        self.counts.update(other.counts)

    def clear(self) -> None:
        self.notices.clear()
        self.counts.clear()


class NeedsMainProcess(Exception):
    """From an encoder in a worker: the chunk needs a model, so the process that started the workers must encode it."""


class UnusableRow(Exception):
    """Raised while one row is converted, with the reason. The row is listed and the others go on."""


@dataclass(frozen=True)
class Reader:
    """A function from a file to its rows. `name` is hashed into stored fingerprints, so it must never change."""

    name: str
    read: Callable[[Path], Iterator[Record | Problem]]

    def __call__(self, path: Path) -> Iterator[Record | Problem]:
        return self.read(path)


def reader(name: str) -> Callable[[Callable[[Path], Iterator[Record | Problem]]], Reader]:
    return partial(Reader, name)


def task_name(value: Any, tasks: Collection[str]) -> str:
    """A row's `task` as the recipe spells it, whatever its case; or as it is, if the recipe has no such task."""
    name = "" if value is None else str(value).strip()
    return name if name in tasks else next((task for task in tasks if task.lower() == name.lower()), name)
