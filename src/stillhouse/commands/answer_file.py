"""`predict --output`: each input with its answer, as JSON Lines or as a table that a spreadsheet opens."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from stillhouse.config.loading import flatten
from stillhouse.errors import InputError, disk_explained
from stillhouse.run.files import replacing
from stillhouse.tasks.heads.cells import is_number
from stillhouse.tasks.heads.predicting import Answer

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def answer_row(given: str, output: str) -> dict[str, Any]:
    """A head's answer also has its row's own columns, and its fields, such as the probabilities."""
    row = {"input": given, "output": str(output)}
    if not isinstance(output, Answer):
        return row
    taken = {*row, *output.fields}
    own = {f"given_{name}" if name in taken else name: value for name, value in output.columns.items()}
    return row | own | output.fields


def write_answers(answers: Iterable[tuple[str, str]], output: str) -> int:
    """Returns their number. The file appears whole or not at all."""
    path = Path(output).expanduser()
    write = {".jsonl": _write_lines, ".csv": _write_table}.get(path.suffix.lower())
    if write is None:
        raise InputError(f"--output: end the name '{output}' with .csv or .jsonl.")
    if path.exists():
        raise InputError(f"--output: {path} exists already. Remove it, or choose another name.")
    if not path.parent.is_dir():
        raise InputError(f"--output: there is no folder {path.parent}. Make it, or choose another.")
    encoding = "utf-8-sig" if write is _write_table else "utf-8"  # Excel knows UTF-8 by that mark
    with (
        disk_explained(),
        replacing(path) as aside,
        aside.open("w", encoding=encoding, errors="replace", newline="") as file,
    ):
        return write((answer_row(*answer) for answer in answers), file)


def _write_lines(rows: Iterable[dict[str, Any]], file: IO[str]) -> int:
    return sum(bool(file.write(json.dumps(row, ensure_ascii=False) + "\n")) for row in rows)


def _write_table(rows: Iterable[dict[str, Any]], file: IO[str]) -> int:
    table = [{_cell(name): _cell(value) for name, value in flatten(row).items()} for row in rows]
    names = list(dict.fromkeys(name for row in table for name in row))
    classes = sorted(name for name in names if name.startswith("probabilities."))
    writer = csv.DictWriter(file, [name for name in names if name not in classes] + classes)
    writer.writeheader()
    writer.writerows(table)
    return len(table)


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) and not is_number(value) else value
