"""What lies in the cache's folder, what it takes of the disk, and which of it running jobs use. No torch."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

DIGEST = "[0-9a-f]" * 32
# The units of eviction. Nothing else in `cache.dir` is ever counted or removed.
KINDS = {
    f"index/{DIGEST}": "index",
    f"index/{DIGEST}.partial": "unfinished index",
    f"states/v2/{DIGEST}/*.shard": "states",
    f"states/v1/{DIGEST}": "states",
    f"reports/{DIGEST}.json": "teachers' samples",
    f"digests/{DIGEST}": "digests of weights",
}
ABOUT = "about.json"


@dataclass
class Unit:
    path: Path
    kind: str
    size: int
    used_at: float
    in_use: bool

    @property
    def name(self) -> str:
        """The data or the model that it was made from."""
        file = self.path.with_name(ABOUT) if self.path.suffix == ".shard" else self.path / "store.json"
        try:
            return json.loads(file.read_bytes())["name"]
        except (OSError, ValueError, KeyError):
            return ""

    def remove(self) -> None:
        for path in _files(self.path):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if self.path.suffix == ".shard" and not any(self.path.parent.glob("*.shard")):
            shutil.rmtree(self.path.parent)


class Claims:
    """The units that one job uses, which no other evicts. The system frees the lock of a job that dies."""

    def __init__(self, home: Path) -> None:
        self.home, self.paths = home, set[Path]()
        self._lock = FileLock(home / "claims" / f"{uuid.uuid4().hex}.lock", thread_local=False)
        self._listing = Path(self._lock.lock_file).with_suffix(".txt")

    def add(self, path: Path) -> None:
        if path in self.paths:
            return
        self.paths.add(path)
        with suppress(OSError):  # a cache that we may only read is still of use
            if not self._lock.is_locked:
                self._listing.parent.mkdir(parents=True, exist_ok=True)
                self._lock.acquire()
            with self._listing.open("a", encoding="utf-8") as file:
                file.write(f"{path.relative_to(self.home)}\n")
            os.utime(path)

    def close(self) -> None:
        while self.paths:
            with suppress(OSError):
                os.utime(self.paths.pop())  # its last use
        self._lock.release()
        _forget(self._listing)


def locked(home: Path) -> FileLock:
    """Held to write entries, and to remove anything."""
    (home / "states").mkdir(parents=True, exist_ok=True)
    return FileLock(home / "states" / "lock", poll_interval=0.002)


def units(home: Path, own: Claims | None = None) -> list[Unit]:
    """The least recently used first."""
    claimed, found = {*_claimed(home), *(own.paths if own else ())}, []
    for pattern, kind in KINDS.items():
        for path in home.glob(pattern):
            with suppress(FileNotFoundError):  # another job has just renamed it
                in_use = path in claimed or path.with_suffix("") in claimed
                found.append(Unit(path, kind, sum(map(disk_use, _files(path))), path.stat().st_mtime, in_use))
    return sorted(found, key=lambda unit: (unit.used_at, unit.path))


def disk_use(path: Path) -> int:
    """In whole blocks, and with a folder's own, as `du` counts."""
    try:
        status = path.lstat()
        inner = sum(map(disk_use, path.iterdir())) if path.is_dir() and not path.is_symlink() else 0
    except FileNotFoundError:
        return 0
    return max(status.st_size, 512 * getattr(status, "st_blocks", 0)) + inner


def _files(unit: Path) -> list[Path]:
    """A shard's keys go first, so that no reader finds keys without it. An index has its writer's lock beside it."""
    return [unit.with_suffix(".keys" if unit.suffix == ".shard" else ".lock"), unit]


def _claimed(home: Path) -> Iterator[Path]:
    for listing in home.glob(f"claims/{DIGEST}.txt"):
        try:
            with FileLock(listing.with_suffix(".lock"), timeout=0):
                pass
            _forget(listing)
        except (Timeout, OSError):  # another user's lock may be closed to us
            with suppress(OSError):
                yield from (home / line for line in listing.read_text(encoding="utf-8").splitlines())


def _forget(listing: Path) -> None:
    for path in (listing, listing.with_suffix(".lock")):
        with suppress(OSError):
            path.unlink()
