"""From a file's bytes to its text: gzip, the encoding and line ends."""

import codecs
import gzip
import hashlib
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, TextIO, cast

from stillhouse.errors import InputError, first_line

logger = logging.getLogger(__name__)

CHUNK = 1 << 20
MAX_SETTINGS_SIZE = 1_000_000
# Text packs 3 to 10 times, and one line repeated about 300 times. gzip's own bound is near 1,030.
MAX_GZIP_RATIO, GZIP_ALLOWANCE = 500, 256_000_000
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ\0": "packed with xz. Unpack it, or use gzip",
    b"{\\rtf1": "rich text (RTF). Save it as plain text",
    b"PAR1\x15": "a Parquet file. Give it the suffix .parquet",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# Western text has few accents in a row, no code that cp1252 leaves out, and no capital accent or superscript
# inside a word. Cyrillic, Greek and East Asian code pages show the first, Mac Roman and cp1250 the others.
NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x87\x88\x8a\x8e\x9f\xb3\xb9\xd5][a-z]")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is gzipped, whatever its name says."""
    try:
        with path.open("rb") as file:
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip data is damaged ({first_line(error)}). Copy the file again.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the file and its permissions.") from error


def digest(path: Path) -> str:
    """Of the unpacked content, because a gzip header holds a time."""
    content = hashlib.sha256()
    with open_bytes(path) as file:
        while chunk := _chunk(path, file):
            content.update(chunk)
    return content.hexdigest()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with every line end as `\\n`."""
    with open_bytes(path) as file:
        encoding = _encoding(path, file)
        file.seek(0)
        with io.TextIOWrapper(file, encoding) as text:
            yield text


def read_settings(path: Path) -> str:
    """The whole text of a small file, which may be a pipe. Raises OSError."""
    with path.open("rb") as file:
        content = io.BytesIO(file.read(MAX_SETTINGS_SIZE + 1))
    if len(content.getvalue()) > MAX_SETTINGS_SIZE:
        raise InputError(f"{path}: settings are limited to {MAX_SETTINGS_SIZE / 1e6:g} MB. Name data in data.train.")
    encoding = _encoding(path, content)
    content.seek(0)
    return io.TextIOWrapper(content, encoding).read()


@cache
def warn_once(message: str) -> None:
    """A file is read several times in one command."""
    logger.warning(message)


def _chunk(path: Path, file: IO[bytes]) -> bytes:
    packed = getattr(file, "fileobj", None)
    if packed and file.tell() > max(GZIP_ALLOWANCE, MAX_GZIP_RATIO * packed.tell()):
        raise InputError(
            f"{path}: it unpacks to over {MAX_GZIP_RATIO} times its size, unlike text. If it is data, unpack it."
        )
    return file.read(CHUNK)


def _encoding(path: Path, file: IO[bytes]) -> str:
    """Checks the whole file before any row is read, since the one byte that decides may be the last."""
    head = file.read(4096)
    for start, what in NOT_TEXT.items():
        if head.startswith(start):
            raise InputError(f"{path}:1: this is {what}.")
    encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), "utf-8")
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if encoding == "utf-8" and abs(even - odd) > len(head) / 8:
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    line = _first_bad_line(path, file, encoding)
    if line is None:
        return encoding
    if encoding == "utf-8" and _is_western(path, file) and _first_bad_line(path, file, "cp1252") is None:
        warn_once(f"{path}:{line} is not UTF-8, so the file is read as Windows-1252 (Western European).")
        return "cp1252"
    raise InputError(
        f"{path}:{line}: this is not valid {encoding.removesuffix('-sig').upper()}. The file is damaged, mixes "
        "encodings, or is in a code page that cannot be told from its bytes. Save it as UTF-8."
    )


def _first_bad_line(path: Path, file: IO[bytes], encoding: str) -> int | None:
    """Where decoding fails. A NUL means that the file is no text in any encoding, and is refused here."""
    file.seek(0)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    while True:
        chunk = _chunk(path, file)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            return line + len(re.findall("\r\n?|\n", before))
        if (position := text.find("\0")) >= 0:
            line += text.count("\n", 0, position)
            raise InputError(f"{path}:{line}: a NUL byte, so the file is binary or damaged. Save it as UTF-8 text.")
        if not chunk:
            return None
        line += text.count("\n")


def _is_western(path: Path, file: IO[bytes]) -> bool:
    """Whether a file that is not UTF-8 is cp1252, rather than damaged UTF-8 or another code page."""
    file.seek(0)
    stray = valid = 0
    while chunk := _chunk(path, file):
        if NOT_WESTERN.search(chunk):
            return False
        text = chunk.decode("utf-8", "ignore")
        stray += len(chunk) - len(text.encode())
        valid += len(text) - len(text.encode("ascii", "ignore"))
    # cp1252 spells a UTF-8 character only by rare accident, as in German ß before a closing quotation mark.
    return valid * 50 < stray
