"""The on-disk index of one source's examples, and views over several.

A store is a folder: `examples.bin` (tokens, target flags and details, back to back), `index.bin` (one INDEX entry
per example), `problems.jsonl`, and `store.json` with the checksums of all four. It is written aside and renamed, so it
is whole or absent. Later, `*.note` files may join them; see `Examples.remember`.

The files are read, not mapped: mapped pages would count as the run's memory, and grow with its data.
"""

import hashlib
import json
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.records import Problem

VERSION = 5
FILES = ("examples.bin", "index.bin", "problems.jsonl")
INDEX = np.dtype(
    [("offset", "<u8"), ("group", "<u8"), ("line", "<u8")]
    + [(name, "<u4") for name in ("tokens", "details", "size", "file", "task", "difficulty")]
)
LABELS = ("file", "task", "difficulty")
PIECE = 2**15  # entries of an index that are in memory at a time


def seal(content: dict[str, Any]) -> str:
    """JSON with its own checksum, under the key `checksum`."""
    return json.dumps(content | {"checksum": zlib.crc32(json.dumps(content).encode())})


def read_sealed(path: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text)
        del content["checksum"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return content if seal(content) == text else None


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def is_whole(folder: Path) -> bool:
    """Reads all of it."""
    if (header := read_sealed(folder / "store.json")) is None:
        return False
    try:
        return all(file_checksum(folder / name) == checksum for name, checksum in header["checksums"].items())
    except OSError:
        return False


def digest_if_whole(folder: Path) -> str | None:
    """For a store of version 3, which has no checksums: the digest of the examples that it holds now."""
    try:
        store, digest = Store(folder), hashlib.blake2b(digest_size=16)
        for number in range(len(store)):
            one = store[number]
            details = json.dumps(one.details).encode() if one.details else b""
            digest.update(one.tokens.tobytes() + one.supervised.tobytes() + details)
            digest.update(digested_labels(one.task, one.difficulty, one.group))
        is_complete = all((folder / name).stat().st_size == size for name, size in store.facts["sizes"].items())
    except (OSError, ValueError, LookupError):
        return None
    return digest.hexdigest() if is_complete else None


def digested_labels(task: str, difficulty: str, group: int) -> bytes:
    """A store's digest is of each example's bytes, followed by these."""
    return f"{task}\0{difficulty}\0{group}\0".encode(errors="replace")


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = json.loads((folder / "store.json").read_bytes())
        self.labels: list[str] = self.facts["labels"]
        self._lock, files = threading.Lock(), ExitStack()
        weakref.finalize(self, files.close)
        self._index = files.enter_context((folder / "index.bin").open("rb"))
        self._examples = files.enter_context((folder / "examples.bin").open("rb"))

    def __len__(self) -> int:
        return self.facts["sizes"]["index.bin"] // INDEX.itemsize

    def entries(self, start: int, count: int) -> np.ndarray:
        with self._lock:
            self._index.seek(start * INDEX.itemsize)
            return np.frombuffer(self._index.read(count * INDEX.itemsize), INDEX)

    def __getitem__(self, number: int) -> Example:
        offset, group, line, length, details, size, *named = self.entries(number, 1)[0].item()
        with self._lock:
            self._examples.seek(offset)
            content = bytearray(self._examples.read(5 * length + details))
        file, task, difficulty = (self.labels[label] for label in named)
        tokens, supervised = np.frombuffer(content, "<i4", length), np.frombuffer(content, bool, length, 4 * length)
        extra = json.loads(content[5 * length :]) if details else {}
        return Example(tokens, supervised, file, line, group, extra, size, task, difficulty)

    def problems(self) -> Iterator[Problem]:
        with (self.folder / "problems.jsonl").open(encoding="utf-8") as lines:
            for line in lines:
                yield Problem(**json.loads(line))


@dataclass
class Examples:
    """Some of the examples of several stores. Only their numbers are in memory."""

    stores: Sequence[Store]
    numbers: np.ndarray  # into the stores laid end to end

    @classmethod
    def of(cls, stores: Sequence[Store]) -> "Examples":
        return cls(stores, np.arange(sum(map(len, stores))))

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: int) -> Example:
        number = int(self.numbers[position])
        for store in self.stores:
            if number < len(store):
                return store[number]
            number -= len(store)
        raise IndexError(position)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def where(self, keep: np.ndarray) -> "Examples":
        return Examples(self.stores, self.numbers[keep])

    def checksum(self) -> int:
        """Of which of the stores' examples these are."""
        return zlib.crc32(np.ascontiguousarray(self.numbers, "<i8").data)

    def column(self, name: str) -> np.ndarray:
        """One number of INDEX for each example."""
        values = np.empty(len(self), INDEX[name])
        for _, places, entries in self._pieces():
            values[places] = entries[name]
        return values

    def labelled(self, name: str) -> dict[str, np.ndarray]:
        """For each `task` or `difficulty` that occurs, a mask of the examples that have it."""
        masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self), bool))
        for store, places, entries in self._pieces():
            for label in np.unique(entries[name]):
                masks[store.labels[label]][places] = entries[name] == label
        return dict(sorted(masks.items()))

    def remember(self, question: Any, work: Callable[[], Any]) -> Any:
        """For an answer that takes reading every example: it is kept beside them, so only the first run waits for it.

        `question` names all that the answer depends on besides these examples. Both are JSON.
        """
        if not len(self):
            return work()
        key = hashlib.blake2b(json.dumps([question, [store.folder.name for store in self.stores]]).encode())
        key.update(self.numbers.data)
        note = self.stores[0].folder / f"{key.hexdigest()[:32]}.note"
        if remembered := read_sealed(note):
            return remembered["answer"]
        answer = work()
        with suppress(OSError):  # a full or read-only cache costs the next run time, and no more
            note.write_text(seal({"answer": answer}), encoding="utf-8")
        return answer

    def _pieces(self) -> Iterator[tuple[Store, slice | np.ndarray, np.ndarray]]:
        """The examples' entries, a few at a time, with their store and their positions here."""
        numbers, first = self.numbers, 0
        order = numbers.argsort() if (numbers[1:] < numbers[:-1]).any() else None
        for store in self.stores:
            for start in range(0, len(store), PIECE):
                low, high = numbers.searchsorted([first + start, first + min(start + PIECE, len(store))], sorter=order)
                if low < high:
                    places = slice(low, high) if order is None else order[low:high]
                    yield store, places, store.entries(start, PIECE)[numbers[places] - (first + start)]
            first += len(store)
