"""Writes that survive a kill or a power cut: aside, flushed to the disk, then renamed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from stillhouse.errors import InputError, StillhouseError, disk_remedy, lacks_memory, system_code


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except StillhouseError:
        raise
    except Exception as error:
        code = system_code(error)
        if lacks_memory(error) or not (code or isinstance(error, OSError)):
            raise
        raise StillhouseError(
            f"Cannot write {target}: {os.strerror(code) if code else error}. What was saved before is intact. "
            f"{disk_remedy(error) or 'Check the path and its disk'}, then run the same command again."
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
            if target.is_dir():  # a folder cannot be replaced in one step; `recover` fixes a kill between the two
                remove(old)
                target.rename(old)
            aside.replace(target)
            flush(target.parent)
        finally:
            with suppress(OSError):  # or it would hide the first error; `recover` does the rest
                remove(aside)
                if old.exists() and not target.exists():
                    old.rename(target)
        remove(old)


def write_text(target: Path, text: str) -> None:
    """The file appears whole or not at all."""
    with replacing(target) as aside:
        aside.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def claiming(key: str, target: Path, busy: str) -> Iterator[None]:
    """Around the making and locking of an output. `busy` says who has it, as in "another run is using"."""
    try:
        yield
    except Timeout:
        raise InputError(f"{key}: {busy} {target}. Stop it, or choose another output.") from None
    except OSError as error:
        raise InputError(f"{key}: cannot write to {target}: {error.strerror}. Choose another output.") from None


@contextmanager
def new_folder(output: str | Path) -> Iterator[Path]:
    """Holds an `--output` that is absent or empty against other processes, until it has been written by `replacing`."""
    target = Path(output).expanduser().resolve()
    with claiming("--output", target, "another process is writing"):
        check_vacant(target)
        if target == Path.cwd() or target.is_mount():
            raise InputError(f"--output: {target} cannot be replaced whole. Name a folder inside it.")
        made = [parent for parent in target.parents if not parent.exists()]
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(_hidden(target, "lock"), timeout=0)
        lock.acquire()
    try:
        yield target
    finally:
        lock.release()
        with suppress(OSError):
            _hidden(target, "lock").unlink()
            for parent in made:  # they are empty only if nothing was written
                parent.rmdir()


def check_vacant(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--output: {target} exists already. Choose a new or empty folder.")


def check_new_file(path: Path, flag: str) -> None:
    if path.exists():
        raise InputError(f"{flag}: {path} exists already. Remove it, or choose another name.")
    if not path.parent.is_dir():
        raise InputError(f"{flag}: there is no folder {path.parent}. Make it, or choose another.")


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
