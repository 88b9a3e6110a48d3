"""What holds for a row in every format: its limits, and how its fields are named."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError

# A million tokens are about 4 million characters. Parsing a row takes several times its size in memory.
MAX_ROW_SIZE = 64_000_000
# A chat with tool schemas nests about 10 deep; Python's own recursion ends near 1,000.
MAX_NESTING = 100


def field_names(names: Iterable[str]) -> list[str]:
    """Stripped and lower-cased. Two that become the same are refused, since one would hide the other."""
    cleaned = [name.strip().lower() for name in names]
    seen = set()
    for name in cleaned:
        if name and name in seen:
            raise UnusableRow(f"the field {name!r} appears twice (case and outer spaces are ignored)")
        seen.add(name)
    return cleaned


def lines(path: Path, file: TextIO, remedy: str) -> Iterator[tuple[int, str]]:
    """Numbered from 1. No more than the limit of a line is ever held."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(path, number, remedy)
        yield number, line


def too_large(file: Path | str, line: int, remedy: str) -> InputError:
    return InputError(f"{file}:{line}: this row is over the limit of {MAX_ROW_SIZE / 1e6:g} MB. {remedy}")
