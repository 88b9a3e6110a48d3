"""The recordings, images and videos that rows name or hold: where they are, and whether they changed.

`find` turns a cell into a file or bytes while a row is encoded, `reference` turns that into JSON for
`Example.details`, and `fetch` turns it back while a batch is collated.
"""

import base64
import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import ADDRESS, WrappedSource
from stillhouse.errors import InputError

Media = Path | bytes


@dataclass(frozen=True)
class MediaSource(WrappedSource):
    """A source whose fingerprint also covers the files that its rows name, and the absence of those that are missing.

    Files count by size and times, not content: reading a corpus at each start would take hours. Touching one makes
    a new index, with the same examples.
    """

    fields: Collection[str]  # those that may name files, at any depth; include the values of `data.columns`
    subfolders: Sequence[str] = ()  # as for `find`
    folder_fields: Collection[str] = ()  # those that may name a folder of frames

    def records(self) -> Iterator[Record | Problem]:
        return self.rows.records()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.rows.fingerprint().encode())
        fields = sorted({name.strip().lower() for name in self.fields})
        seen: set[Path] = set()
        for record in self.records():
            if isinstance(record, Record):
                for name in _strings([record.fields.get(field) for field in fields]):
                    digest.update(ascii(_state(_existing(name, record.file, self.subfolders))).encode())
                for name in _strings([record.fields.get(field) for field in self.folder_fields]):
                    if (folder := find_folder(name, record.file, self.subfolders)) and folder not in seen:
                        seen.add(folder)
                        files = filter(Path.is_file, sorted([*folder.glob("*"), *folder.glob("images/*")]))
                        digest.update(ascii(list(map(_state, files))).encode())
        return digest.hexdigest()


def find(cell: Any, manifest: str, subfolders: Sequence[str] = ()) -> Media:
    """What a cell stands for: a path, bytes, or both in a mapping, as `datasets` stores media.

    A relative path starts at the manifest's folder, or else at one of that folder's `subfolders`.
    """
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, bytes) and cell:
        return cell
    if not isinstance(cell, str) or not cell.strip():
        raise UnusableRow("the cell that should name a file is empty, or is not a path")
    if ADDRESS.match(cell) and not cell.lstrip().startswith("file:"):
        public = re.sub(r"(?<=//)[^/]*@|[?#].*", "", cell.strip())  # a login or a query may hold a key
        raise UnusableRow(f"{public} is an address; download it, and name the file")
    if (path := _existing(cell, manifest, subfolders)) is None:
        raise UnusableRow(f"the file is missing (paths are relative to the manifest): {cell}")
    return path


def find_folder(name: str, manifest: str, subfolders: Sequence[str] = ()) -> Path | None:
    return _existing(name, manifest, subfolders, os.path.isdir) if name.strip() else None


def reference(media: Media, manifest: str) -> dict[str, str]:
    """For `Example.details`. It changes with the content, and not when the manifest and its files move together."""
    if isinstance(media, bytes):
        return {"digest": hashlib.sha256(media).hexdigest()[:32], "bytes": base64.b64encode(media).decode()}
    try:
        with media.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError as error:
        raise UnusableRow(f"the file cannot be read ({error.strerror}): {media}") from error
    folder = Path(manifest).absolute().parent
    return {"digest": digest, "path": (media.relative_to(folder) if media.is_relative_to(folder) else media).as_posix()}


def fetch(stored: dict[str, str], manifest: str) -> Media:
    """The reverse of `reference`. `manifest` is `Example.file`."""
    if "bytes" in stored:
        return base64.b64decode(stored["bytes"])
    path = Path(manifest).absolute().parent / stored["path"]
    if not path.is_file():
        raise InputError(f"{manifest}: {path} has gone since the run began. Put it back, and run the command again.")
    return path


def _existing(
    name: str, manifest: str, subfolders: Sequence[str], exists: Callable[[Path], bool] = os.path.isfile
) -> Path | None:
    """The name as it is written, else as Windows, macOS or a stray space may have changed it."""
    plain = name.strip().removeprefix("file://").replace("\\", "/")
    plain = unquote(plain) if name.lstrip().startswith("file://") else plain
    spellings = dict.fromkeys([name, plain, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)])
    folder = Path(manifest).absolute().parent
    # Unlike pathlib's, these two functions take any string: too long, with a NUL, or with an unknown ~user.
    paths = (folder / below / os.path.expanduser(one) for below in ("", *subfolders) for one in spellings)  # noqa: PTH111
    return next(filter(exists, paths), None)


def _state(path: Path | None) -> tuple[str, int, int, int] | None:
    if path is None:
        return None
    status = path.stat()  # ctime shows a copy that kept its size and mtime, and a change of permissions
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
