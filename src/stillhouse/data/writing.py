"""Writes a store part by part, aside, so that a killed run goes on from its last part. See store.py for the format."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Tally
from stillhouse.data.store import (
    FILES,
    INDEX,
    LABELS,
    PIECE,
    VERSION,
    digested_labels,
    file_checksum,
    read_sealed,
    seal,
)

SAVE_EVERY = 1.0  # seconds between notes of the progress


@dataclass
class Part:
    """Some items as the store's bytes. Offsets and label numbers count from the part's own start."""

    examples: bytes
    entries: np.ndarray
    problems: bytes
    labels: list[str]
    digested: bytes
    counts: Counter[str] = field(default_factory=Counter)  # of rows, tokens and so on; they become the store's facts
    tally: Tally = field(default_factory=Tally)
    ends_chunk: bool = True  # indexing can go on from here

    @classmethod
    def of(cls, items: Iterable[Example | Problem]) -> "Part":
        labels: dict[str, int] = {}
        contents, entries, problems, digested = [], [], [], []
        offset, counts = 0, Counter[str]()
        for item in items:
            if isinstance(item, Problem):
                problems.append(json.dumps(asdict(item)) + "\n")
                counts["cut" if item.cut else "unusable"] += 1
                counts["excluded"] += item.excluded
                continue
            details = json.dumps(item.details).encode() if item.details else b""
            content = item.tokens.astype("<i4").tobytes() + item.supervised.astype(bool).tobytes() + details
            named = [labels.setdefault(label, len(labels)) for label in (item.file, item.task, item.difficulty)]
            entries.append((offset, item.group, item.line, len(item.tokens), len(details), item.size, *named))
            contents.append(content)
            digested += [content, digested_labels(item.task, item.difficulty, item.group)]
            offset += len(content)
        index = np.array(entries, INDEX)
        counts["tokens"] = int(index["tokens"].sum())
        return cls(b"".join(contents), index, "".join(problems).encode(), list(labels), b"".join(digested), counts)


def progress_of(folder: Path) -> dict[str, Any] | None:
    """What the writer of this store has last noted."""
    return read_sealed(folder.with_suffix(".partial") / "progress.json")


class StoreWriter:
    """`chunks` says how many of the source's chunks an earlier writer has left. Hold the store's lock around it."""

    def __init__(self, folder: Path, resume: bool = False) -> None:
        self.folder, self.aside = folder, folder.with_suffix(".partial")
        self.chunks, self.counts, self.tally = 0, Counter[str](), Tally()
        self._labels: dict[str, int] = {}
        self._sizes, self._checksums = dict.fromkeys(FILES, 0), dict.fromkeys(FILES, 0)
        self._digest, self._saved = hashlib.blake2b(digest_size=16), 0.0
        if resume and (progress := progress_of(folder)) and self._is_intact(progress):
            self._resume(progress)
        else:
            self.discard()
            self.aside.mkdir(parents=True)
            for name in FILES:
                (self.aside / name).touch()

    def add(self, part: Part) -> None:
        entries = part.entries.copy()
        entries["offset"] += self._sizes["examples.bin"]
        numbers = np.array([self._labels.setdefault(label, len(self._labels)) for label in part.labels], np.uint32)
        for name in LABELS:
            entries[name] = numbers[entries[name]]
        for name, content in zip(FILES, (part.examples, entries.tobytes(), part.problems), strict=True):
            with (self.aside / name).open("ab") as file:
                file.write(content)
            self._sizes[name] += len(content)
            self._checksums[name] = zlib.crc32(content, self._checksums[name])
        self._digest.update(part.digested)
        self.counts.update(part.counts)
        self.tally.add(part.tally)
        self.chunks += part.ends_chunk
        if part.ends_chunk and time.monotonic() - self._saved >= SAVE_EVERY:
            self._save_progress()

    def finish(self, facts: dict[str, Any]) -> None:
        header = {"version": VERSION, "digest": self._digest.hexdigest(), **self._contents(), **facts}
        (self.aside / "store.json").write_text(seal(header), encoding="utf-8")
        (self.aside / "progress.json").unlink(missing_ok=True)
        for path in self.aside.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        shutil.rmtree(self.folder, ignore_errors=True)
        self.aside.rename(self.folder)

    def discard(self) -> None:
        shutil.rmtree(self.aside, ignore_errors=True)

    def _contents(self) -> dict[str, Any]:
        return {"labels": list(self._labels), "sizes": self._sizes, "checksums": self._checksums}

    def _save_progress(self) -> None:
        tally = {"notices": sorted(self.tally.notices), "counts": self.tally.counts}
        progress = {"chunks": self.chunks, "counts": self.counts, "tally": tally, **self._contents()}
        (written := self.aside / "progress.new").write_text(seal(progress), encoding="utf-8")
        written.replace(self.aside / "progress.json")
        self._saved = time.monotonic()

    def _is_intact(self, progress: dict[str, Any]) -> bool:
        """Cuts off what was written after the note. After a power cut, what came before may be lost too."""
        try:
            for name, size in progress["sizes"].items():
                os.truncate(self.aside / name, size)
            return all(file_checksum(self.aside / name) == value for name, value in progress["checksums"].items())
        except FileNotFoundError:
            return False

    def _resume(self, progress: dict[str, Any]) -> None:
        self.chunks, self.counts = progress["chunks"], Counter(progress["counts"])
        self.tally = Tally(set(progress["tally"]["notices"]), Counter(progress["tally"]["counts"]))
        self._sizes, self._checksums, labels = progress["sizes"], progress["checksums"], progress["labels"]
        self._labels = {label: number for number, label in enumerate(labels)}
        # A hash's state cannot be saved, so what was written is digested again.
        with (self.aside / "index.bin").open("rb") as index, (self.aside / "examples.bin").open("rb") as examples:
            while entries := np.frombuffer(index.read(PIECE * INDEX.itemsize), INDEX).tolist():
                for _, group, _, length, details, _, _, task, difficulty in entries:
                    self._digest.update(examples.read(5 * length + details))
                    self._digest.update(digested_labels(labels[task], labels[difficulty], group))
