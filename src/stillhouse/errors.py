"""The errors that users are meant to read. Anything else that escapes is a bug and keeps its traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from stillhouse.credentials import scrubber

FULL, FORBIDDEN = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG), (errno.EACCES, errno.EPERM, errno.EROFS)
# torch's allocators, cuBLAS, cuDNN and mmap all raise RuntimeError.
NO_MEMORY = re.compile(
    r"out of memory|can't allocate|not enough memory|cannot allocate memory|bad_alloc|_ALLOC(ATION)?_FAILED", re.I
)


class StillhouseError(Exception):
    """The run cannot go on. The message names the cause and the remedy; the command exits 1."""

    def __str__(self) -> str:
        return scrubber()(super().__str__())  # messages quote the user's words and the libraries' addresses


class InputError(StillhouseError):
    """A recipe, file, model or folder is unusable. The message names the place; the command exits 2."""


class Interrupted(StillhouseError):
    """A signal stopped the run after it saved a checkpoint. The command exits 128 plus the signal's number."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def causes(error: BaseException) -> list[BaseException]:
    """The error and those that led to it. Libraries often hide the one that matters inside one of their own."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def system_code(error: BaseException) -> int | None:
    """Its `errno`. safetensors and tokenizers raise no OSError, and give the number only in their text."""
    found = re.search(r"\(os error (\d+)\)", str(error))
    return int(found[1]) if found else getattr(error, "errno", None)


def lacks_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and bool(NO_MEMORY.search(str(error)))
    return said or isinstance(error, MemoryError) or system_code(error) == errno.ENOMEM


def disk_remedy(error: BaseException) -> str | None:
    """None unless a disk is full, or a folder is closed to us."""
    if system_code(error) in FULL or "No usable temporary directory" in str(error):
        return "Free some space"
    return "Fix the permissions" if system_code(error) in FORBIDDEN else None


@contextmanager
def disk_explained() -> Iterator[None]:
    """For the files that libraries write of their own accord, some of them while they are imported."""
    try:
        yield
    except StillhouseError:
        raise
    except Exception as error:
        for cause in causes(error):
            if remedy := disk_remedy(cause):
                raise StillhouseError(
                    f"{first_line(cause)}\n{remedy}, then run the same command again. To use another place, set TMPDIR "
                    "for temporary files, HF_HOME for downloads, or cache.dir."
                ) from error
        raise
