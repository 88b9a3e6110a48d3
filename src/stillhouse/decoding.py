"""From a file's bytes to its text: compression, the encoding and line ends."""

import hashlib
import io
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, TextIO

from charset_normalizer import from_bytes
from fsspec.compression import compr

from stillhouse.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

logger = logging.getLogger(__name__)

CHUNK = 1 << 20
MAX_SETTINGS_SIZE = 1_000_000
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
# Text packs 3 to 10 times, and one line repeated about 300 times.
MAX_PACKING_RATIO, PACKING_ALLOWANCE = 500, 256_000_000
# What is not text is decoded as lone surrogates, so that a reader can list the row and go on.
DAMAGED = re.compile("[\0\ud800-\udfff]")
NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip archive or an Excel workbook. Unpack it, or give it its own suffix",
    (b"{\\rtf1",): "rich text (RTF). Save it as plain text",
    (b"PAR1\x15",): "a Parquet file. Give it the suffix .parquet",
    (b"version https://git-lfs",): "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def unpacked_suffix(path: Path) -> str:
    """`.jsonl` for `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in PACKED_SUFFIXES else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is compressed, whatever its name says."""
    try:
        with path.open("rb") as file:
            codec = next((name for start, name in COMPRESSIONS.items() if file.peek().startswith(start)), None)
            yield compr[codec](file, mode="rb")
    except (OSError, EOFError, UnicodeDecodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"{path}: cannot be read ({cause}). Check the file and its permissions.") from error
        raise InputError(f"{path}: it is damaged ({first_line(error)}). Copy it again.") from error


def digest(path: Path) -> str:
    """Of the unpacked content, because a gzip header holds a time."""
    content = hashlib.sha256()
    with open_bytes(path) as file:
        limit = max(PACKING_ALLOWANCE, MAX_PACKING_RATIO * path.stat().st_size)
        while chunk := file.read(CHUNK):
            if file.tell() > limit:
                raise InputError(f"{path}: it unpacks to over {MAX_PACKING_RATIO} times its size. Unpack it first.")
            content.update(chunk)
    return content.hexdigest()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with every line end as `\\n`. See `damage` for bad bytes."""
    with open_bytes(path) as file, _decoded(path, file) as text:
        yield text


def read_settings(path: Path) -> str:
    """The whole text of a small file, which may be a pipe. Raises OSError."""
    with path.open("rb") as file:
        content = file.read(MAX_SETTINGS_SIZE + 1)
    if len(content) > MAX_SETTINGS_SIZE:
        raise InputError(f"{path}: settings are limited to {MAX_SETTINGS_SIZE / 1e6:g} MB. Name data in data.train.")
    return refuse_damage(_decoded(path, io.BytesIO(content)).read(), path, 1)


def damage(text: str) -> str | None:
    """Why this part of a file is not text, if it is not."""
    if not (found := DAMAGED.search(text)):
        return None
    what = "a NUL byte" if found[0] == "\0" else "a byte of another code page, or half of a character (a surrogate)"
    return f"it holds {what}, so it is not UTF-8 text"


def refuse_damage(text: str, path: Path, line: int) -> str:
    """For a text that has no rows to skip. It starts on `line`."""
    if found := DAMAGED.search(text):
        line += text.count("\n", 0, found.start())
        raise InputError(f"{path}:{line}: {damage(found[0])}. Correct the line, or save the file as UTF-8.")
    return text


@cache
def warn_once(message: str) -> None:
    """A file is read several times in one command."""
    logger.warning(message)


def _decoded(path: Path, file: IO[bytes]) -> TextIO:
    head = file.read(CHUNK)
    file.seek(0)
    for starts, what in NOT_TEXT.items():
        if head.startswith(starts):
            raise InputError(f"{path}:1: this is {what}.")
    # Any bytes can be read as UTF-16 or cp1252, so these are not offered for what may be damaged UTF-8.
    candidates = ["utf_8", "utf_16", "utf_32"]
    if head.count(0) * 8 > len(head):
        candidates += ["utf_16_le", "utf_16_be"]
    elif not head.isascii() and head.decode(errors="ignore").isascii():
        candidates += ["cp1252"]
    match = from_bytes(head, cp_isolation=candidates, preemptive_behaviour=False).best()
    encoding = match.encoding if match and match.encoding != "utf_8" else "utf-8-sig"
    if encoding == "cp1252":
        warn_once(f"{path} is not UTF-8, so it is read as Windows-1252 (Western European).")
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")
