"""The cache's files: `states/v1/SHELF/xx/KEY.safetensors`, shared by runs and ranks, and held to a budget.

A shelf is named by the digest of what computes its entries, and an entry by the digest of its input. So nothing is
ever invalidated: what is stale is not asked for, and its shelf goes when room is needed.
"""

import hashlib
import json
import logging
import os
import shutil
import uuid
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stillhouse.errors import InputError

log = logging.getLogger(__name__)

VERSION = 1
HEADER_BYTES = 1024  # an upper bound for an entry's
KEEP_FREE = 2e9  # bytes of the disk

Entry = dict[str, Tensor]


def digest(content: Any) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


class Store:
    def __init__(self, home: Path, budget: float, required: bool) -> None:
        """`budget` is in bytes. Unless the cache is `required`, a run goes on without it when it cannot be written."""
        self.folder, self.budget, self.required = home / "states" / f"v{VERSION}", budget, required
        self.full = False
        self.spared = 0  # bytes of the disk that the run's own files will need
        self._claims: list[FileLock] = []

    def shelf(self, maker: Any) -> "Shelf":
        """The entries made by `maker`, which is JSON. No other run evicts them until `close`."""
        folder = self.folder / digest(maker)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self._lock():
                folder.mkdir(exist_ok=True)
                claim = FileLock(folder / f"{uuid.uuid4().hex}.lock", thread_local=False)
                claim.acquire()  # a new file, so the folder's time is that of its last use
            self._claims.append(claim)
        except OSError as error:
            self.unwritable(error)
        return Shelf(self, folder)

    def close(self) -> None:
        while self._claims:
            claim = self._claims.pop()
            claim.release()
            with suppress(OSError):  # a file that nobody holds claims nothing
                Path(claim.lock_file).unlink()

    def reserve(self, size: int) -> bool:
        """Books room before it is used, so a kill can only leave the count too high. Counting again fixes that."""
        ledger = self.folder / "bytes"
        with self._lock():
            try:
                used = int(ledger.read_bytes())
            except (FileNotFoundError, ValueError):
                used = sum(map(_size, self._shelves()))
            if not self._fits(used, size):
                used = self._evict(size)
            fits = self._fits(used, size)
            ledger.write_text(str(used + size * fits))
        if not fits:
            limit = f"cache.max_gb={self.budget / 1e9:g}" if used + size > self.budget else "the disk's free space"
            self._stop(f"has reached {limit}. Raise cache.max_gb, change cache.dir, or set loss.top_k to store less")
        return fits

    def unwritable(self, error: Exception) -> None:
        if self.required:
            raise InputError(f"cache.dir: cannot write to {self.folder}: {error}. Choose another folder.") from error
        self._stop(f"cannot be written ({error}). Change cache.dir")

    def _stop(self, why: str) -> None:
        if not self.full:
            log.warning("The cache in %s %s. What it lacks is computed each time.", self.folder, why)
        self.full = True

    def free(self) -> float:
        """The bytes of the disk that entries may still take."""
        return shutil.disk_usage(self.folder).free - KEEP_FREE - self.spared

    def spare(self, size: int, output: Path) -> None:
        """Leaves room for the run's own files, if they go to this disk."""
        self.spared = size if _disk(output) == _disk(self.folder) else 0

    def _fits(self, used: int, size: int, freed: int = 0) -> bool:
        return used - freed + size <= self.budget and size <= self.free() + freed

    def _evict(self, size: int) -> int:
        """Removes the shelves that have lain unused for longest, until `size` fits. Returns the bytes left."""
        sizes = {shelf: _size(shelf) for shelf in sorted(self._shelves(), key=lambda path: path.stat().st_mtime)}
        used = sum(sizes.values())
        idle = {shelf: own for shelf, own in sizes.items() if not _claimed(shelf)}
        for shelf, own in idle.items() if self._fits(used, size, sum(idle.values())) else ():
            if not self._fits(used, size):
                shutil.rmtree(shelf)
                used -= own
        return used

    def _shelves(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.is_dir()]

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock", poll_interval=0.002)


class Shelf:
    def __init__(self, store: Store, folder: Path) -> None:
        self.store, self.folder = store, folder

    def has(self, key: str) -> bool:
        """A quick guess; `get` may still find the entry unusable."""
        return self._path(key).exists()

    def get(self, key: str) -> Entry | None:
        """The entry, mapped from its file."""
        try:
            with safe_open(self._path(key), "pt") as file:
                notes, entry = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if notes.get("checksum") == _checksum(entry):
                return entry if self.has(notes["last"]) else None
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except (OSError, SafetensorError):
            pass
        log.warning("%s is damaged, and is computed again.", self._path(key))  # entries are not flushed to the disk
        with suppress(OSError):
            self._path(key).unlink()
        return None

    def put(self, entries: Mapping[str, Entry]) -> None:
        """All or none: an entry counts only once the last one that was computed with it is there.

        A pass rounds according to its shape. After a kill the same pass must run again, or resuming would not be exact.
        """
        if self.store.full or not entries:
            return
        last = list(entries)[-1]
        size = sum(HEADER_BYTES + sum(tensor.nbytes for tensor in entry.values()) for entry in entries.values())
        aside = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            if self.store.reserve(size):
                for key, entry in entries.items():
                    entry = {name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()}
                    self._path(key).parent.mkdir(parents=True, exist_ok=True)
                    save_file(entry, aside, {"last": last, "checksum": _checksum(entry)})
                    aside.replace(self._path(key))
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                aside.unlink()
            self.store.unwritable(error)

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / f"{key}.safetensors"


def _checksum(entry: Entry) -> str:
    total = 0
    for name in sorted(entry):
        total = zlib.crc32(entry[name].flatten().view(torch.uint8).numpy().data, total)
    return str(total)


def _disk(path: Path) -> int:
    """The device that a path is on, or would be."""
    return next(filter(os.path.exists, (path.absolute(), *path.absolute().parents))).stat().st_dev


def _size(shelf: Path) -> int:
    total = 0
    for folder, _, names in os.walk(shelf):
        for name in names:
            with suppress(FileNotFoundError):  # another run has just renamed it
                total += Path(folder, name).stat().st_size
    return total


def _claimed(shelf: Path) -> bool:
    """The system frees the locks of a process that dies."""
    try:
        for path in shelf.glob("*.lock"):
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    return False
