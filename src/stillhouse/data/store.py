"""The on-disk index of one source's examples, and views over several.

A store is a folder: `examples.bin` (tokens, target flags and details, back to back), `index.bin` (one INDEX entry
per example), `problems.jsonl` and `store.json`. It is written aside and renamed, so it is whole or absent. Later,
`*.note` files may join them; see `Examples.remember`.

The files are read, not mapped: mapped pages would count as the run's memory, and grow with its data.
"""

import hashlib
import json
import os
import shutil
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.records import Problem

VERSION = 3
INDEX = np.dtype(
    [("offset", "<u8"), ("group", "<u8"), ("line", "<u8")]
    + [(name, "<u4") for name in ("tokens", "details", "size", "file", "task", "difficulty")]
)
LABELS = ("file", "task", "difficulty")
PIECE = 2**15  # entries of an index that are in memory at a time


def write_store(folder: Path, items: Iterable[Example | Problem], facts: dict[str, Any]) -> None:
    """`facts` goes into `store.json` after the last item, so the producer of `items` may fill it as it goes."""
    aside = folder.with_suffix(".partial")
    shutil.rmtree(aside, ignore_errors=True)
    try:
        aside.mkdir(parents=True)
        _fill(aside, items, facts)
        for path in aside.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # after a power cut, a file of the right size may hold zeros
        shutil.rmtree(folder, ignore_errors=True)
        aside.rename(folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)  # it may be what filled the disk


def _fill(aside: Path, items: Iterable[Example | Problem], facts: dict[str, Any]) -> None:
    labels: dict[str, int] = {}
    digest = hashlib.blake2b(digest_size=16)
    with (
        (aside / "examples.bin").open("wb") as examples,
        (aside / "index.bin").open("wb") as index,
        (aside / "problems.jsonl").open("w", encoding="utf-8") as problems,
    ):
        for item in items:
            if isinstance(item, Problem):
                problems.write(json.dumps(asdict(item)) + "\n")
                continue
            details = json.dumps(item.details).encode() if item.details else b""
            content = item.tokens.astype("<i4").tobytes() + item.supervised.astype(bool).tobytes() + details
            named = [labels.setdefault(getattr(item, name), len(labels)) for name in LABELS]
            entry = (examples.tell(), item.group, item.line, len(item.tokens), len(details), item.size, *named)
            index.write(np.array(entry, INDEX).tobytes())
            examples.write(content)
            digest.update(content + f"{item.task}\0{item.difficulty}\0{item.group}\0".encode(errors="replace"))
    sizes = {path.name: path.stat().st_size for path in aside.iterdir()}
    header = {"version": VERSION, "digest": digest.hexdigest(), "labels": list(labels), "sizes": sizes, **facts}
    (aside / "store.json").write_text(json.dumps(header), encoding="utf-8")


def is_whole(folder: Path) -> bool:
    try:
        header = json.loads((folder / "store.json").read_bytes())
        return all((folder / name).stat().st_size == size for name, size in header["sizes"].items())
    except (OSError, ValueError, KeyError):
        return False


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

    def where(self, keep: np.ndarray) -> "Examples":
        return Examples(self.stores, self.numbers[keep])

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
        with suppress(OSError, ValueError):  # one that was cut short is no JSON, as it lacks the closing bracket
            return json.loads(note.read_bytes())[0]
        answer = work()
        with suppress(OSError):  # a full or read-only cache costs the next run time, and no more
            note.write_text(json.dumps([answer]), encoding="utf-8")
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
