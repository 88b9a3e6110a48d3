"""Inputs without answers, as `label` and `predict` take them: rows in any format, or the lines of a text file."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stillhouse.data.columns import renamed
from stillhouse.data.readers import reader_for, rows
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source
from stillhouse.errors import InputError


class Verbatim(str):
    """An input that is text, even where a file has that name."""


def by_line(source: Source, fields_of: Callable[[str], dict[str, Any]]) -> Iterator[Record | Problem]:
    """The source's rows, with a row for each line of a .txt file."""
    held = ""  # the unfinished line of a file that comes in pieces
    for record in source.records():
        listing = ".txt" in Path(record.file.lower()).suffixes[-2:]
        if not listing or isinstance(record, Problem) or record.fields.keys() != {"text"}:
            yield record
            continue
        lines = (held + record.fields["text"]).split("\n")
        held = lines.pop() if record.continues else ""
        if len(held) > rows.MAX_ROW_SIZE:
            raise rows.too_large(record.file, record.line, "Give each input a line of its own.")
        for number, line in enumerate(lines, record.line):
            if line.strip():
                yield Record(record.file, number, fields_of(line.strip()))


def names_rows(word: str) -> bool:
    """A missing file must not pass for a prompt, nor a sentence that ends in a file's name for a file."""
    if isinstance(word, Verbatim) or reader_for(Path(word)) is None:
        return False
    return os.path.isfile(os.path.expanduser(word)) or len(word.split()) == 1  # noqa: PTH111, PTH113


def input_rows(
    inputs: Sequence[str], open_rows: Callable[[str], Source], columns: Mapping[str, str], field: str = "text"
) -> Iterator[tuple[str, Record]]:
    """Each row with its name: `FILE:LINE` for the rows of a data file, and any other input itself."""
    for number, word in enumerate(inputs, 1):
        if not names_rows(word):
            yield word, Record("input", number, {field: word})
            continue
        for record in by_line(open_rows(word), lambda line: {field: line}):
            if isinstance(record, Problem):
                raise InputError(f"{record.file}, line {record.line}: {record.reason}. Fix the row.")
            present = {ours: theirs for ours, theirs in columns.items() if theirs.strip().lower() in record.fields}
            yield f"{word}:{record.line}", renamed(record, present)
