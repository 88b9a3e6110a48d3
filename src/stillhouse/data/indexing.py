"""Turns a source into a store, once: later runs and other ranks find it by its content."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock

from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source
from stillhouse.data.store import VERSION, Store, is_whole, write_store
from stillhouse.errors import InputError

log = logging.getLogger(__name__)


class Encoder(Protocol):
    """What the data needs of a modality."""

    def open(self, spec: str, key: str, split: str) -> Source: ...
    def fingerprint(self) -> Any: ...
    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]: ...
    def notices(self) -> list[str]: ...


@dataclass
class Indexer:
    encoder: Encoder
    known_tokens: np.ndarray  # [ids] bool: every model of the run can read this token
    columns: dict[str, str]
    folder: Path

    def index(self, source: Source, task: str) -> Store:
        identity = [VERSION, source.name, source.fingerprint(), self.encoder.fingerprint(), self.columns, task]
        key = hashlib.blake2b(json.dumps(identity, sort_keys=True).encode() + self.known_tokens.tobytes())
        folder = self.folder / key.hexdigest()[:32]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not is_whole(folder):
                    log.info("Indexing %s", source.name)
                    facts = {"name": source.name, "rows": 0, "unusable": 0, "cut": 0}
                    write_store(folder, self._items(source, task, facts), facts)
        except OSError as error:
            raise InputError(f"Cannot write the index in {self.folder}: {error}. Free it, or set cache.dir.") from None
        return Store(folder)

    def _items(self, source: Source, task: str, facts: dict[str, Any]) -> Iterator[Example | Problem]:
        unreadable: list[Problem] = []

        def records() -> Iterator[Record]:
            for record in source.records():
                if isinstance(record, Problem):
                    facts["rows"] += 1
                    unreadable.append(record)
                else:
                    facts["rows"] += not record.continues
                    yield self._renamed(record)

        def items() -> Iterator[Example | Problem]:
            for item in self.encoder.encode(records(), task):
                yield from unreadable
                unreadable.clear()
                yield self._checked(item, task) if isinstance(item, Example) else item
            yield from unreadable

        for item in items():
            if isinstance(item, Problem):
                facts["cut" if item.cut else "unusable"] += 1
            yield item
        facts["notices"] = self.encoder.notices()

    def _renamed(self, record: Record) -> Record:
        """With a column mapping, only the mapped columns count: the others may have names that we would misread."""
        theirs = {ours: name.strip().lower() for ours, name in self.columns.items()}
        if not theirs or not all(name in record.fields for name in theirs.values()):
            return record
        rivals = {"messages", "conversations", "prompt", "question", "instruction", "text", "input_ids"}
        rest = {name: value for name, value in record.fields.items() if name not in theirs.values()}
        if len(theirs) > 1 or theirs.keys() & {"messages", "text"}:
            rest = {name: value for name, value in rest.items() if name not in rivals}
        return replace(record, fields=rest | {ours: record.fields[name] for ours, name in theirs.items()})

    def _checked(self, example: Example, task: str) -> Example | Problem:
        tokens, known = example.tokens, self.known_tokens
        unknown = tokens[(tokens < 0) | (tokens >= len(known)) | ~known[tokens.clip(0, len(known) - 1)]]
        if len(unknown):
            return Problem(example.file, example.line, f"token id {unknown[0]} is not in every model's vocabulary")
        example.task = task or example.task
        return example
