"""Turns a source into a store, once: later runs and other ranks find it by its content."""

import hashlib
import json
import logging
import os
import re
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from filelock import FileLock, Timeout

from stillhouse.config.schema import Data
from stillhouse.data.columns import missing_column, renamed
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem, Record, Tally, task_name
from stillhouse.data.screening import Screen
from stillhouse.data.sources import Source
from stillhouse.data.store import VERSION, Store, digest_if_whole, is_whole
from stillhouse.data.workers import CHUNK_PIECES, CHUNK_ROWS, CHUNK_SIZE, Chunk, chunked, encoded
from stillhouse.data.writing import Part, StoreWriter, progress_of
from stillhouse.errors import FULL, InputError, causes, disk_remedy, system_code

log = logging.getLogger(__name__)

FIRST_RELEASE = 3  # its stores' version
REPORT_EVERY = 5.0  # seconds
MEDIA_FILE = re.compile(r".+\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|ts|jpe?g|png|wav|flac|mp3|m4a|ogg|opus)", re.IGNORECASE)


class Encoder(Protocol):
    """What the data needs of a task.

    An encoder may also have `reads(column)` and `check_columns(record, key)`, to refuse a
    source by its first row. One whose `notices` follow from a `tally` that `encode` starts anew, and which keeps
    nothing else from row to row, is given the rows in chunks: in parallel, and not again after a kill.
    """

    def open(self, spec: str, key: str, split: str) -> Source: ...
    def fingerprint(self) -> Any: ...
    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]: ...
    def notices(self) -> list[str]: ...


class Labels:
    """Gives examples their rows' task, difficulty and group. An encoder may read ahead."""

    def __init__(self, data: Data, task: str, split: str = "validation") -> None:
        """`split` is what the source is for."""
        self.data, self.task, self.split = data, task, split
        self._rows: OrderedDict[tuple[str, int], tuple[str, str, str]] = OrderedDict()

    def fingerprint(self) -> Any:
        return [self.task, sorted(self.data.tasks), bool(self.data.curriculum), self.data.group_by]

    def note(self, record: Record, original: Record) -> bool:
        """Whether the row has a field of `data.group_by`."""
        fields = original.fields | record.fields
        group = next(filter(None, (_label(fields.get(name.strip().lower())) for name in self.data.group_by)), "")
        if MEDIA_FILE.fullmatch(group):  # one file has many spellings; another field knows it by its name alone
            path = Path(record.file).parent / group.replace("\\", "/")
            group = path.stem if len(self.data.group_by) > 1 else os.path.relpath(path, Path(record.file).parent)
        self._rows[record.file, record.line] = _label(fields.get("task")), _label(fields.get("difficulty")), group
        return bool(group)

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
    resumed: Collection[str] = ()  # the digests of the data on which this run has already trained
    claim: Callable[[Path], None] = lambda _: None  # keeps a store's folder from being evicted

    def index(self, source: Source, labels: Labels) -> Store:
        identity = [source.name, source.fingerprint(), self.encoder.fingerprint(), self.columns, labels.fingerprint()]
        chunks = [CHUNK_ROWS, CHUNK_SIZE, CHUNK_PIECES]  # a killed run's progress is counted in them
        folder = self._place([VERSION, chunks, *identity, labels.split, labels.data.ignore])
        found = Store(folder) if is_whole(folder) else None
        # The first release misread some rows, so its stores serve only the runs that began on them.
        if self.resumed and (found is None or found.facts["digest"] not in self.resumed):
            older = self._place([FIRST_RELEASE, *identity])
            if digest_if_whole(older) in self.resumed:
                return Store(older)
        if found is not None:  # one that is there needs no lock, and so no right to write
            return found
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder, source.name):
                if not is_whole(folder):
                    if (folder / "store.json").exists():
                        log.warning("The index of %s in %s is damaged, so it is made again.", source.name, folder)
                    self._write(folder, source, labels)
        except OSError as error:
            raise InputError(
                f"Cannot write the index in {self.folder}: {error.strerror or error}. "
                f"{disk_remedy(error) or 'Check the path'}, or set cache.dir to another folder (TMPDIR, if that one "
                "is temporary)."
            ) from None
        return Store(folder)

    def _place(self, identity: list[Any]) -> Path:
        key = hashlib.blake2b(json.dumps(identity, sort_keys=True).encode() + self.known_tokens.tobytes())
        self.claim(folder := self.folder / key.hexdigest()[:32])
        return folder

    def _write(self, folder: Path, source: Source, labels: Labels) -> None:
        tally: Tally | None = getattr(self.encoder, "tally", None)
        screen = Screen(source, labels.data, labels.split, self.encoder)
        writer = StoreWriter(folder, resume=tally is not None)
        done = writer.counts["rows"]
        log.info(f"Indexing {source.name}" + (f", from row {done + 1:,} on" if done else ""))
        chunks = [source.records()] if tally is None else islice(chunked(source.records()), writer.chunks, None)
        reported = time.monotonic()
        try:
            with closing(encoded(chunks, partial(self._parts, labels=labels, screen=screen))) as parts:
                for part in parts:
                    if not writer.counts["rows"]:
                        _refuse_wrong_columns(part, source, labels.data)
                    writer.add(part)
                    if time.monotonic() - reported >= REPORT_EVERY:
                        _report(source.name, writer.counts)
                        reported = time.monotonic()
        except (InputError, OSError) as error:
            can_resume = tally is not None and writer.chunks > 0
            if not can_resume or any(system_code(cause) in FULL for cause in causes(error)):
                writer.discard()  # it may be what filled the disk
            raise
        if tally is not None:
            tally.clear()
            tally.add(writer.tally)
        counts = {name: writer.counts[name] for name in ("rows", "unusable", "cut", "excluded", "mapped", "grouped")}
        facts = {"name": source.name, **counts, "fields": screen.first_fields, "unread": screen.unread}
        try:
            writer.finish(facts | {"notices": sorted({*self.encoder.notices(), *writer.tally.notices})})
        finally:
            writer.discard()

    def _parts(self, chunk: Chunk, labels: Labels, screen: Screen) -> Iterator[Part]:
        counts, notices = Counter[str](), set[str]()
        items = self._items(chunk, labels, screen, counts, notices)
        is_last = False
        while not is_last:
            batch = list(items if isinstance(chunk, list) else islice(items, CHUNK_ROWS))
            is_last = isinstance(chunk, list) or len(batch) < CHUNK_ROWS
            part = replace(Part.of(batch), ends_chunk=is_last)
            part.counts.update(counts)
            counts.clear()
            if is_last:
                part.tally = deepcopy(getattr(self.encoder, "tally", None) or Tally())
                part.tally.notices |= notices
            yield part

    def _items(
        self, chunk: Chunk, labels: Labels, screen: Screen, counts: Counter[str], notices: set[str]
    ) -> Iterator[Example | Problem]:
        ahead: deque[Problem | tuple[str, int]] = deque()  # the rows left out, among those that the encoder has taken
        unmapped: dict[tuple[str, int], str] = {}

        def records() -> Iterator[Record]:
            for row in chunk:
                counts["rows"] += isinstance(row, Problem) or not row.continues
                if isinstance(row, Problem):
                    ahead.append(row)
                    continue
                mapped = renamed(row, self.columns)
                counts["mapped"] += mapped is not row
                if isinstance(kept := screen.apply(mapped, notices), Problem):
                    ahead.append(kept)
                    continue
                if mapped is row and (ours := missing_column(row.fields, self.columns)):
                    unmapped[row.file, row.line] = ours
                counts["grouped"] += labels.note(kept, row) and not row.continues
                ahead.append((row.file, row.line))
                yield kept

        for item in self.encoder.encode(records(), labels.task):
            place = item.file, item.line
            for _ in range(ahead.index(place) if place in ahead else 0):
                if isinstance(skipped := ahead.popleft(), Problem):
                    yield skipped
            ours = unmapped.pop(place, None)
            if isinstance(item, Example):
                yield self._checked(labels.apply(item))
            elif ours and not item.cut:
                lack = f"it has no column '{self.columns[ours]}' for data.columns.{ours}"
                yield replace(item, reason=f"{lack}, and {item.reason}")
            else:
                yield item
        yield from (row for row in ahead if isinstance(row, Problem))

    def _checked(self, example: Example) -> Example | Problem:
        tokens, known = example.tokens, self.known_tokens
        with suppress(IndexError):  # a negative id becomes one that is too large
            if np.count_nonzero(known.take(tokens.astype(np.uint32))) == len(tokens):
                return example
        unknown = tokens[(tokens < 0) | (tokens >= len(known)) | ~known[tokens.clip(0, len(known) - 1)]]
        return Problem(example.file, example.line, f"token id {unknown[0]} is not in every model's vocabulary")


@contextmanager
def _locked(folder: Path, name: str) -> Iterator[None]:
    """One rank or run writes a store, on all its machine's cores. The others wait, and show its progress."""
    lock = FileLock(folder.with_suffix(".lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=REPORT_EVERY)
        except Timeout:
            if progress := progress_of(folder):
                _report(name, Counter(progress["counts"]))
    try:
        yield
    finally:
        lock.release()


def _report(name: str, counts: Counter[str]) -> None:
    log.info(f"Indexing {name}: {counts['rows']:,} rows and {counts['tokens']:,} tokens so far")


def _refuse_wrong_columns(first: Part, source: Source, data: Data) -> None:
    """A large source whose first rows all need `data.columns` is not read to its end."""
    if not first.entries.size and first.counts["unusable"] >= CHUNK_ROWS and data.max_unusable < 1:
        problems = [Problem(**json.loads(line)) for line in first.problems.splitlines()]
        if all("data.columns" in problem.reason for problem in problems):
            raise InputError(
                f"None of the first {len(problems):,} rows of {source.name} is usable. "
                f"{problems[0].file}, line {problems[0].line}: {problems[0].reason}."
            )
