"""Many entries in a few files. `TIME.shard` holds their bytes end to end, and `TIME.keys` a record of each.

Both only grow, and only the newest pair does. Writers hold the store's lock, and readers need none.
"""

import hashlib
import logging
import struct
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

# The key's hash, the entry's offset, length and checksum, and whether it ends its group. A checksum of these follows.
FIELDS = struct.Struct("<16sQQI?")
RECORD_BYTES = FIELDS.size + 4


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records: dict[bytes, tuple[Path, bytes]] = {}
        self._newest: Path | None = None
        self._read_to = 0  # in the newest shard's keys: the end of the last whole group
        self._damaged: list[tuple[Path, int]] = []  # records, by their file and offset
        self.refresh()

    def shard_of(self, key: str) -> Path | None:
        shard, _ = self._records.get(_hashed(key), (None, None))
        return shard if shard and shard.exists() else None

    def read(self, key: str) -> bytes | None:
        """None if it is damaged, or has just been evicted."""
        shard, record = self._records[_hashed(key)]
        _, offset, length, checksum, _ = FIELDS.unpack_from(record)
        with suppress(OSError), shard.open("rb") as file:
            file.seek(offset)
            if zlib.crc32(content := file.read(length)) == checksum:
                return content
            log.warning("An entry of %s is damaged, and is computed again.", shard)  # none is flushed to the disk
        del self._records[_hashed(key)]
        return None

    def refresh(self) -> None:
        """Takes note of what other ranks and runs have added."""
        with suppress(OSError):
            for shard in sorted(keys.with_suffix(".shard") for keys in self.folder.glob("*.keys")):
                if self._newest is None or shard.name > self._newest.name:
                    self._newest, self._read_to = shard, 0
                if shard == self._newest:
                    self._read_records(shard)

    def target(self, full_at: float) -> Path:
        """The shard to append to."""
        newest = self._newest
        if newest and newest.exists() and newest.stat().st_size < full_at:
            return newest
        return self.folder / f"{max(time.time_ns(), int(newest.stem) + 1 if newest else 0):020}.shard"

    def append(self, shard: Path, contents: Mapping[str, bytes]) -> None:
        """As one group: a reader sees all of them or none. Refresh first, within the same hold of the lock."""
        records = []
        with shard.open("ab") as file:
            for number, (key, content) in enumerate(contents.items(), 1):
                is_last = number == len(contents)
                records.append(_record(_hashed(key), file.tell(), len(content), zlib.crc32(content), is_last))
                file.write(content)
        with shard.with_suffix(".keys").open("ab") as file:
            file.truncate(min(file.tell(), self._read_to if shard == self._newest else 0))  # what a kill left
            file.write(b"".join(records))
        self.refresh()
        self._blank_damaged()

    def _read_records(self, shard: Path) -> None:
        keys, start = shard.with_suffix(".keys"), self._read_to
        with keys.open("rb") as file:
            file.seek(start)
            content = file.read()
        group = {}
        for end in range(RECORD_BYTES, len(content) + 1, RECORD_BYTES):
            record = content[end - RECORD_BYTES : end]
            key, *_, ends_group = fields = FIELDS.unpack_from(record)
            if is_damaged := record != _record(*fields):
                log.warning("A record of %s is damaged, so its entry is computed again.", keys)
                self._damaged.append((keys, start + end - RECORD_BYTES))
            else:
                group[key] = shard, record
            if ends_group or is_damaged:
                self._records |= group
                self._read_to, group = start + end, {}

    def _blank_damaged(self) -> None:
        """So that later runs do not report them again."""
        while self._damaged:
            keys, offset = self._damaged.pop()
            with suppress(FileNotFoundError), keys.open("r+b") as file:
                file.seek(offset)
                file.write(_record(b"", 0, 0, 0, True))


def _hashed(key: str) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=16).digest()


def _record(*fields: bytes | int) -> bytes:
    packed = FIELDS.pack(*fields)
    return packed + zlib.crc32(packed).to_bytes(4, "little")
