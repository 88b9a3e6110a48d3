"""Turns a source into a store, once: later runs and other ranks find it by its content."""

import hashlib
import json
import logging
import os
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from stillhouse.config.schema import Data
from stillhouse.data.columns import renamed
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem, Record, task_name
from stillhouse.data.sources import Source
from stillhouse.data.store import VERSION, Store, is_whole, write_store
from stillhouse.errors import InputError, disk_remedy

log = logging.getLogger(__name__)

MEDIA_FILE = re.compile(r".+\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|ts|jpe?g|png|wav|flac|mp3|m4a|ogg|opus)", re.IGNORECASE)


class Encoder(Protocol):
    """What the data needs of a modality."""

    def open(self, spec: str, key: str, split: str) -> Source: ...
    def fingerprint(self) -> Any: ...
    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]: ...
    def notices(self) -> list[str]: ...


class Labels:
    """Gives the examples of any modality their rows' task, difficulty and group. An encoder may read ahead."""

    def __init__(self, data: Data, task: str) -> None:
        self.data, self.task = data, task
        self.grouped = 0  # rows that have a field of `data.group_by`
        self._rows: OrderedDict[tuple[str, int], tuple[str, str, str]] = OrderedDict()

    def fingerprint(self) -> Any:
        return [self.task, sorted(self.data.tasks), bool(self.data.curriculum), self.data.group_by]

    def note(self, record: Record, original: Record) -> None:
        fields = original.fields | record.fields
        group = next(filter(None, (_label(fields.get(name.strip().lower())) for name in self.data.group_by)), "")
        if MEDIA_FILE.fullmatch(group):  # one file has many spellings; another field knows it by its name alone
            path = Path(record.file).parent / group.replace("\\", "/")
            group = path.stem if len(self.data.group_by) > 1 else os.path.relpath(path, Path(record.file).parent)
        self.grouped += bool(group) and not record.continues
        self._rows[record.file, record.line] = _label(fields.get("task")), _label(fields.get("difficulty")), group

    def apply(self, example: Example) -> Example:
        place = example.file, example.line
        while place in self._rows and next(iter(self._rows)) != place:
            self._rows.popitem(last=False)
        task, difficulty, group = self._rows.get(place, ("", "", ""))
        task = task_name(task, self.data.tasks)
        example.task = self.task or example.task or (task if task in self.data.tasks else "")
        example.difficulty = (difficulty or example.difficulty).strip().lower() if self.data.curriculum else ""
        example.group = group_of(group) if group else example.group
        return example


def _label(value: Any) -> str:
    """The same for 7, 7.0 and "7", as formats differ in how they keep a number."""
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


@dataclass
class Indexer:
    encoder: Encoder
    known_tokens: np.ndarray  # [ids] bool: every model of the run can read this token
    columns: dict[str, str]
    folder: Path

    def index(self, source: Source, labels: Labels) -> Store:
        settings = [self.encoder.fingerprint(), self.columns, labels.fingerprint()]
        identity = [VERSION, source.name, source.fingerprint(), *settings]
        key = hashlib.blake2b(json.dumps(identity, sort_keys=True).encode() + self.known_tokens.tobytes())
        folder = self.folder / key.hexdigest()[:32]
        try:
            if not is_whole(folder):  # one that is there needs no lock, and so no right to write
                self.folder.mkdir(parents=True, exist_ok=True)
                with FileLock(folder.with_suffix(".lock")):
                    if not is_whole(folder):
                        log.info("Indexing %s", source.name)
                        facts = {"name": source.name, "rows": 0, "unusable": 0, "cut": 0, "mapped": 0, "fields": []}
                        write_store(folder, self._items(source, labels, facts), facts)
        except OSError as error:
            raise InputError(
                f"Cannot write the index in {self.folder}: {error.strerror or error}. "
                f"{disk_remedy(error) or 'Check the path'}, or set cache.dir to another folder (TMPDIR, if that one "
                "is temporary)."
            ) from None
        return Store(folder)

    def _items(self, source: Source, labels: Labels, facts: dict[str, Any]) -> Iterator[Example | Problem]:
        unreadable: list[Problem] = []

        def records() -> Iterator[Record]:
            for record in source.records():
                if isinstance(record, Problem):
                    facts["rows"] += 1
                    unreadable.append(record)
                else:
                    facts["rows"] += not record.continues
                    labels.note(mapped := renamed(record, self.columns), record)
                    facts["mapped"] += mapped is not record
                    facts["fields"] = facts["fields"] or list(record.fields)
                    yield mapped

        def items() -> Iterator[Example | Problem]:
            for item in self.encoder.encode(records(), labels.task):
                yield from unreadable
                unreadable.clear()
                yield self._checked(labels.apply(item)) if isinstance(item, Example) else item
            yield from unreadable

        for item in items():
            if isinstance(item, Problem):
                facts["cut" if item.cut else "unusable"] += 1
            yield item
        facts["notices"], facts["grouped"] = self.encoder.notices(), labels.grouped

    def _checked(self, example: Example) -> Example | Problem:
        tokens, known = example.tokens, self.known_tokens
        unknown = tokens[(tokens < 0) | (tokens >= len(known)) | ~known[tokens.clip(0, len(known) - 1)]]
        if len(unknown):
            return Problem(example.file, example.line, f"token id {unknown[0]} is not in every model's vocabulary")
        return example
