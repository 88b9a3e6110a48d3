"""FASTA: a `>` header, then the sequence on any number of lines. Its letters are left for the task to judge.

A record's `id` is the first word of its header, and `description` the rest. Spaces, blank lines and comments (`;` or
`#`) are left out. A record without a sequence is skipped.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from stillhouse.data.readers.rows import MAX_ROW_SIZE, too_large
from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import damage, open_text
from stillhouse.errors import InputError

SUFFIXES = (".fasta", ".fa", ".fas", ".fsa", ".fna", ".ffn", ".frn", ".faa", ".afa", ".mfa", ".dbn")
# Vienna's format has the fold under the sequence, in dots and brackets, with or without its energy.
FOLD = re.compile(r"(?P<fold>[.()\[\]{}<>|,x]+?)(?P<energy>\s+[(\[{].*)?")


@reader("fasta")
def read(path: Path) -> Iterator[Record | Problem]:
    header, start, size = None, 1, 0
    parts: list[str] = []
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_SIZE + 1), ""), 1):
            text = line.lstrip("\ufeff").strip()  # files that were joined keep their byte-order marks
            if text.startswith(">"):
                if header is not None:
                    yield _record(path, start, header, parts)
                header, start, size, parts = text[1:].strip(), number, 0, []
            elif text and not text.startswith((";", "#")):
                if header is None:
                    remedy = "Convert FASTQ to FASTA." if text[0] == "@" else "Put a line `>name` before each sequence."
                    raise InputError(f"{path}:{number}: this is not FASTA, as it starts without a header. {remedy}")
                parts.append(text)
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise too_large(path, start, "Split the sequence into several records.")
    yield Problem(str(path), 1, "the file has no sequences") if header is None else _record(path, start, header, parts)


def _record(path: Path, line: int, header: str, parts: list[str]) -> Record | Problem:
    name, description = [*header.split(maxsplit=1), "", ""][:2]
    if reason := damage(header + "".join(parts)):
        return Problem(str(path), line, reason)
    parts = _without_fold(parts)
    if not parts:
        return Problem(str(path), line, f"the record '{name}' has no sequence")
    return Record(str(path), line, {"id": name, "description": description, "sequence": "".join(parts)})


def _without_fold(lines: list[str]) -> list[str]:
    """The lines of the sequence, without spaces. Dots alone are a fold only if they are as many as its letters: an
    alignment may end in a line of gaps."""
    folds = list(takewhile(bool, map(FOLD.fullmatch, reversed(lines))))
    kept = ["".join(line.split()) for line in lines]
    if folds and (letters := kept[: -len(folds)]):
        marks = "".join(found["fold"] for found in folds if found)
        if marks.strip(".x") or len(marks) % sum(map(len, letters)) == 0 or any(one and one["energy"] for one in folds):
            return letters
    return kept
