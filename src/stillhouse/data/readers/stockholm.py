"""Stockholm, as Rfam and Pfam publish alignments: each sequence without its gaps, with its alignment's family."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import damage, open_text
from stillhouse.errors import InputError

SUFFIXES = (".sto", ".stk", ".sth", ".stockholm", ".seed")
GAPS = re.compile(r"[-._~]")


@dataclass
class _Alignment:
    notes: dict[str, str] = field(default_factory=dict)  # the first `#=GF` line of each kind
    lines: dict[str, int] = field(default_factory=dict)  # where each sequence starts
    parts: dict[str, list[str]] = field(default_factory=dict)  # a long alignment comes in blocks


@reader("stockholm")
def read(path: Path) -> Iterator[Record | Problem]:
    alignment, number = _Alignment(), 0
    with open_text(path) as file:
        for number, line in rows.lines(path, file, "Write the alignment in blocks."):
            words = line.strip("\ufeff\x1a").split()
            if words == ["//"]:
                yield from _records(path, alignment)
                alignment = _Alignment()
            elif words[:1] == ["#=GF"] and len(words) > 2:
                alignment.notes.setdefault(words[1], " ".join(words[2:]))
            elif words and not words[0].startswith("#"):
                if len(words) != 2:
                    raise InputError(
                        f"{path}:{number}: this is not Stockholm, whose lines have a name and then aligned letters. "
                        "Fix the line, or give the file the suffix of its format."
                    )
                alignment.lines.setdefault(words[0], number)
                alignment.parts.setdefault(words[0], []).append(words[1])
    if alignment.parts:
        raise InputError(f"{path}:{number}: the alignment does not end with `//`. If it is cut short, copy it again.")


def _records(path: Path, alignment: _Alignment) -> Iterator[Record | Problem]:
    aligned = {name: "".join(parts) for name, parts in alignment.parts.items()}
    widths = sorted(map(len, aligned.values()))
    family = (
        alignment.notes.get("AC") or alignment.notes.get("ID") or f"line {min(alignment.lines.values(), default=0)}"
    )
    for name, letters in aligned.items():
        line, usual = alignment.lines[name], widths[len(widths) // 2]
        if reason := damage(name + letters):
            yield Problem(str(path), line, reason)
        elif len(letters) != usual:  # a block is missing, or two sequences have one name
            yield Problem(str(path), line, f"'{name}' has {len(letters)} columns, and its alignment has {usual}")
        else:
            yield Record(str(path), line, {"id": name, "family": family, "sequence": GAPS.sub("", letters)})
