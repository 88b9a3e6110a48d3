"""`predict --output`: each input with its answer, as JSON Lines or as a table for a spreadsheet; or subtitles."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from stillhouse.config.loading import flatten
from stillhouse.errors import InputError
from stillhouse.run.files import check_new_file, replacing, write_text, writing
from stillhouse.tasks.heads.cells import is_number
from stillhouse.tasks.heads.predicting import Answer

SUBTITLES = (".srt", ".vtt")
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
    check_new_file(path, "--output")
    encoding = "utf-8-sig" if write is _write_table else "utf-8"  # Excel knows UTF-8 by that mark
    with replacing(path) as aside, aside.open("w", encoding=encoding, errors="replace", newline="") as file:
        return write((answer_row(*answer) for answer in answers), file)


def subtitles_for(output: str | None, asked: str | None) -> str | None:
    """Their format, by `--subtitles` or by the name of the output."""
    suffix = Path(output or "").suffix.lower()
    if suffix in SUBTITLES and asked not in (None, suffix[1:]):
        raise InputError(f"--subtitles is {asked}, and --output ends with {suffix}. Remove --subtitles.")
    return suffix[1:] if suffix in SUBTITLES else asked


def subtitle_files(inputs: Sequence[str], output: str, kind: str) -> list[Path]:
    """The file for each input: `output` itself, or one in that folder. None if all go into a table."""
    path = Path(output).expanduser()
    if output.endswith("/"):
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        files = [path / f"{Path(name).stem}.{kind}" for name in inputs]
    elif path.suffix.lower() in SUBTITLES:
        files = [path] * len(inputs)
    elif path.suffix:
        return []
    else:
        raise InputError(f"--output: there is no folder {path}. Make it, or end the name with .{kind}.")
    if shared := [file for file, count in Counter(files).items() if count > 1]:
        remedy = "Rename one." if path.is_dir() else f"Name a folder, with --subtitles {kind}."
        raise InputError(f"--output: the subtitles of several recordings would go to {shared[0]}. {remedy}")
    for file in files:
        check_new_file(file, "--output")
    return files


def write_subtitles(answers: Iterable[tuple[str, str]], files: Sequence[Path]) -> Iterator[Path]:
    """Yields each file once it is written."""
    for (_, content), path in zip(answers, files, strict=True):
        write_text(path, content)
        yield path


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
