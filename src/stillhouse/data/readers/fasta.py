"""FASTA: a `>` header, then the sequence on any number of lines. Its letters are left for the modality to judge."""

from collections.abc import Iterator
from pathlib import Path

from stillhouse.data.readers.rows import MAX_ROW_SIZE, too_large
from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import damage, open_text
from stillhouse.errors import InputError

SUFFIXES = (".fasta", ".fa", ".fas", ".fsa", ".fna", ".ffn", ".frn", ".faa", ".afa", ".mfa")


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
                parts.append("".join(text.split()))
            if (size := size + len(line)) > MAX_ROW_SIZE:
                raise too_large(path, start, "Split the sequence into several records.")
    yield Problem(str(path), 1, "the file has no sequences") if header is None else _record(path, start, header, parts)


def _record(path: Path, line: int, header: str, parts: list[str]) -> Record | Problem:
    name, description = [*header.split(maxsplit=1), "", ""][:2]
    if reason := damage(header + "".join(parts)):
        return Problem(str(path), line, reason)
    if not parts:
        return Problem(str(path), line, f"the record '{name}' has no sequence")
    return Record(str(path), line, {"id": name, "description": description, "sequence": "".join(parts)})
