"""The cache's entries, in `states/v2/SHELF/`: shared by runs and ranks, and held to a budget with the data's indexes.

A shelf is named by the digest of what computes its entries, and an entry by the digest of its input. So nothing is
ever invalidated: what is stale is not asked for, and goes when room is needed. Version 1, a safetensors file for each
entry, is still read.
"""

import hashlib
import json
import logging
import math
import os
import shutil
import threading
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from stillhouse.caching.inventory import ABOUT, Claims, locked, units
from stillhouse.caching.shards import RECORD_BYTES, Shards
from stillhouse.errors import InputError

log = logging.getLogger(__name__)

VERSION = 2
HEADER_BYTES = 256  # about what an entry takes besides its tensors
KEEP_FREE = 2e9  # bytes of the disk
SHARDS, SMALLEST_SHARD = 64, 2**16  # in a full cache; bytes
BLOCK = 4096
QUEUED_WRITES = 16  # micro-batches, whose entries hold the device's memory meanwhile

Entry = dict[str, Tensor]


def digest(content: Any) -> str:
    return hashlib.blake2b(json.dumps(content, sort_keys=True, default=str).encode(), digest_size=16).hexdigest()


class Store:
    def __init__(self, home: Path, budget: float, required: bool) -> None:
        """`budget` is in bytes. Unless the cache is `required`, a run goes on without it when it cannot be written."""
        self.home, self.folder, self.budget, self.required = home, home / "states" / f"v{VERSION}", budget, required
        self.claims = Claims(home)
        self.full = False
        self.spared = 0  # bytes of the disk that the run's own files will need
        self._counted = False
        self.lock = threading.RLock()  # around the shelves' records and the claims
        self._writer = ThreadPoolExecutor(1, "stillhouse-cache")
        self._writes: deque[Future[None]] = deque()

    def write_later(self, write: Callable[[], None]) -> Future[None]:
        """In another thread, which then waits for the device in the loop's place. A later call raises its error."""
        while self._writes and (self._writes[0].done() or len(self._writes) >= QUEUED_WRITES):
            self._writes.popleft().result()
        self._writes.append(self._writer.submit(write))
        return self._writes[-1]

    def shelf(self, maker: Any, name: str = "") -> "Shelf":
        """The entries made by `maker`, which is JSON. `name` is for `cache --list`."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self.unwritable(error)
        return Shelf(self, digest(maker), name)

    def close(self) -> None:
        try:
            while self._writes:
                self._writes.popleft().result()
        finally:
            self._writer.shutdown()
            self.claims.close()

    def reserve(self, size: int) -> bool:
        """Books room before it is used, so a kill can only leave the count too high. Hold the lock."""
        ledger, used = self.folder / "bytes", None
        if self._counted:
            with suppress(FileNotFoundError, ValueError):
                used = int(ledger.read_bytes())
        if used is None or not self._fits(used, size):
            used, self._counted = self._evict(size), True
        fits = self._fits(used, size)
        ledger.write_text(str(used + size * fits))
        if not fits:
            limit = f"cache.max_gb={self.budget / 1e9:g}" if used + size > self.budget else "the disk's free space"
            self._stop(f"has reached {limit}. Raise cache.max_gb, change cache.dir, or set loss.top_k to store less")
        return fits

    def trim(self) -> None:
        """After a new index was written, which a run cannot do without."""
        with suppress(OSError), locked(self.home):
            found = units(self.home, self.claims)
            used = sum(unit.size for unit in found)
            for unit in found:
                if used > self.budget and not unit.in_use:
                    unit.remove()
                    used -= unit.size
            (self.folder / "bytes").unlink(missing_ok=True)  # so that other runs count again

    def room(self) -> float:
        """The bytes of the budget that the indexes in use leave."""
        found = units(self.home, self.claims)
        return max(0, self.budget - sum(unit.size for unit in found if unit.in_use and "index" in unit.kind))

    def unwritable(self, error: Exception) -> None:
        if self.required:
            raise InputError(f"cache.dir: cannot write to {self.folder}: {error}. Choose another folder.") from error
        self._stop(f"cannot be written ({error}). Change cache.dir")

    def _stop(self, why: str) -> None:
        if not self.full:
            log.warning("The cache in %s %s. What it lacks is computed each time.", self.home, why)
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
        """Removes what has lain unused for longest, if `size` then fits. Returns the bytes left."""
        found = units(self.home, self.claims)
        used, idle = sum(unit.size for unit in found), [unit for unit in found if not unit.in_use]
        if self._fits(used, size, freed=sum(unit.size for unit in idle)):
            for unit in idle:
                if self._fits(used, size):
                    break
                unit.remove()
                used -= unit.size
        return used


class Shelf:
    def __init__(self, store: Store, identity: str, name: str) -> None:
        self.identity, self.name = identity, name
        self._queued: dict[str, Future[None]] = {}
        self.open_in(store)

    def open_in(self, store: Store) -> None:
        self.store, self.shards = store, Shards(store.folder / self.identity)
        self.first_version = store.folder.with_name("v1") / self.identity

    def has(self, key: str) -> bool:
        """A quick guess; `get` may still find the entry unusable."""
        self._wait_for(key)
        return self.shards.shard_of(key) is not None or self._own_file(key).exists()

    def get(self, key: str) -> Entry | None:
        self._wait_for(key)
        with self.store.lock:
            if not self.shards.shard_of(key):
                self.shards.refresh()
            if (shard := self.shards.shard_of(key)) is None:
                return self._from_own_file(key)
            self.store.claims.add(shard)
            content = self.shards.read(key)
        return None if content is None else load(content)

    def put(self, entries: Mapping[str, Entry]) -> None:
        """All or none. A micro-batch rounds by its shape: after a kill, the same one must run again to be exact."""
        if self.store.full or not entries:
            return
        if all(tensor.is_cpu for entry in entries.values() for tensor in entry.values()):
            self._write(entries)
            return
        waiting = {key: write for key, write in self._queued.items() if not write.done()}
        self._queued = waiting | dict.fromkeys(entries, self.store.write_later(lambda: self._write(entries)))

    def _wait_for(self, key: str) -> None:
        if write := self._queued.get(key):
            write.result()

    def _write(self, entries: Mapping[str, Entry]) -> None:
        contents = {key: _serialized(entry) for key, entry in entries.items()}
        try:
            with self.store.lock, locked(self.store.home):
                self.shards.refresh()
                if new := {key: content for key, content in contents.items() if not self.shards.shard_of(key)}:
                    self._append(new)
        except OSError as error:
            self.store.unwritable(error)

    def _append(self, contents: dict[str, bytes]) -> None:
        store = self.store
        shard = self.shards.target(full_at=max(SMALLEST_SHARD, store.budget / SHARDS))
        store.claims.add(shard)
        store.folder.mkdir(parents=True, exist_ok=True)
        size = _growth(shard, sum(map(len, contents.values())))
        if store.reserve(size + _growth(shard.with_suffix(".keys"), RECORD_BYTES * len(contents))):
            if not shard.with_name(ABOUT).exists():
                shard.parent.mkdir(exist_ok=True)
                shard.with_name(ABOUT).write_text(json.dumps({"name": self.name}), encoding="utf-8")
            self.shards.append(shard, contents)

    def _own_file(self, key: str) -> Path:
        return self.first_version / key[:2] / f"{key}.safetensors"

    def _from_own_file(self, key: str) -> Entry | None:
        """An entry counts only if the last one that was computed with it is there."""
        try:
            with safe_open(self._own_file(key), "pt") as file:
                metadata, entry = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            checksum = 0
            for name in sorted(entry):
                checksum = zlib.crc32(entry[name].flatten().view(torch.uint8).numpy().data, checksum)
            if metadata.get("checksum") == str(checksum):
                self.store.claims.add(self.first_version)
                return entry if self.has(metadata["last"]) else None
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except (OSError, SafetensorError):
            pass
        log.warning("%s is damaged, and is computed again.", self._own_file(key))
        with suppress(OSError):
            self._own_file(key).unlink()
        return None


def _serialized(entry: Entry) -> bytes:
    return save({name: tensor.detach().cpu().contiguous() for name, tensor in entry.items()})


def _growth(path: Path, added: int) -> int:
    """What a file takes of the disk, in whole blocks, when so many bytes are appended."""
    size = path.stat().st_size if path.exists() else 0
    return BLOCK * (math.ceil((size + added) / BLOCK) - math.ceil(size / BLOCK))


def _disk(path: Path) -> int:
    """The device that a path is on, or would be."""
    return next(filter(os.path.exists, (path.absolute(), *path.absolute().parents))).stat().st_dev
