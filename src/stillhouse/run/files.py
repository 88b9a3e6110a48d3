"""Writes that survive a kill or a power cut: aside, flushed to the disk, then renamed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from stillhouse.errors import StillhouseError


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StillhouseError(
            f"Cannot write {target}: {error}. What was saved before is intact. Free some space or mend the folder's "
            "rights, then run the same command again."
        ) from error


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. When the block ends well, that replaces `target`."""
    aside, old = _hidden(target, "partial"), _hidden(target, "old")
    with writing(target):
        remove(aside)
        try:
            yield aside
            for path in [*aside.rglob("*"), aside]:
                flush(path)
            if target.is_dir():  # a folder cannot be replaced in one step; `recover` mends a kill between the two
                remove(old)
                target.rename(old)
            aside.replace(target)
            flush(target.parent)
        finally:
            remove(aside)
        remove(old)


def recover(folder: Path) -> None:
    """Undoes the replacements that a kill left half done."""
    for old in list(folder.glob(".*.old")):
        target = folder / old.name[1:].removesuffix(".old")
        remove(old) if target.exists() else old.rename(target)
    for aside in list(folder.glob(".*.partial")):
        remove(aside)


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _hidden(target: Path, suffix: str) -> Path:
    return target.with_name(f".{target.name}.{suffix}")
