"""The on-disk index of one source's examples, and views over several.

A store is a folder: `examples.bin` (tokens, target flags and details, back to back), `index.bin` (one INDEX entry
per example), `problems.jsonl` and `store.json`. It is written aside and renamed, so it is whole or absent.
"""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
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


def write_store(folder: Path, items: Iterable[Example | Problem], facts: dict[str, Any]) -> None:
    """`facts` goes into `store.json` after the last item, so the producer of `items` may fill it as it goes."""
    aside = folder.with_suffix(".partial")
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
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
    shutil.rmtree(folder, ignore_errors=True)
    aside.rename(folder)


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
        self.index = self._map("index.bin", INDEX)
        self._bytes = self._map("examples.bin", np.dtype("u1"))

    def _map(self, name: str, dtype: np.dtype) -> np.ndarray:
        return np.memmap(self.folder / name, dtype, "r") if self.facts["sizes"][name] else np.empty(0, dtype)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example:
        offset, group, line, length, details, size, *named = self.index[number].item()
        content = bytearray(self._bytes[offset : offset + 5 * length + details])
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
        return np.concatenate([store.index[name] for store in self.stores])[self.numbers]

    def labelled(self, name: str) -> dict[str, np.ndarray]:
        """For each `task` or `difficulty` that occurs, a mask of the examples that have it."""
        labels = {store.labels[number] for store in self.stores for number in np.unique(store.index[name])}
        masks = {}
        for label in sorted(labels):
            parts = [s.index[name] == (s.labels.index(label) if label in s.labels else -1) for s in self.stores]
            masks[label] = np.concatenate(parts)[self.numbers]
        return {label: mask for label, mask in masks.items() if mask.any()}
