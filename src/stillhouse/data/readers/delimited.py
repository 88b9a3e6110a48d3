"""CSV and TSV: finds the delimiter and the header, and keeps every cell as the string that it is."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.decoding import open_text, warn_once
from stillhouse.errors import InputError

DELIMITERS = ",\t;|"
SAMPLE_ROWS = 100
MAX_TITLE_ROWS = 20
DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
IDENTIFIER = re.compile(r"[^\W\d][\w.-]*")
# Up to four words that are neither a sentence nor a label such as "Source:".
NAME = re.compile(r"[^\W\d][\w./-]*( [\w./()#%-]+){0,3}(?<!\.)")
# Excel takes a text that begins with - or = for a formula, and saves one of these in its place.
SHEET_ERRORS = frozenset(("#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#ERROR!"))


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    def is_all(self, pattern: re.Pattern[str]) -> bool:
        return all(pattern.fullmatch(cell) for cell in self.filled)

    def fits(self, header: "_Row") -> bool:
        """Whether it has a cell under every name and nothing beyond the last."""
        width = len(header.cells)
        while not header.cells[width - 1].strip():
            width -= 1
        return len(self.cells) >= width and not "".join(self.cells[width:]).strip()


def read(path: Path) -> Iterator[Record | Problem]:
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_SIZE))
    with open_text(path) as file:
        if not (layout := _layout(path, file)):
            return
        delimiter, header = layout
        try:
            names = rows.field_names(header.cells)
        except UnusableRow as reason:
            raise InputError(f"{path}:{header.line}: {reason}. Rename one of the columns.") from reason
        quoted = delimiter != "\t" or _tabs_are_quoted(path, file, header)
        # Spaces after the delimiter are layout only if the header and most of the first rows have them.
        sample = [header, *_sample(path, file, delimiter, header.line + 1)]
        spaces = [any(cell.startswith(" ") for cell in row.cells[1:]) for row in sample]
        spaced = spaces[0] and sum(spaces) * 2 > len(spaces)
        told = ""
        for row in _rows(path, file, delimiter, header.line + 1, quoted=quoted, spaced=spaced):
            if row.cells == header.cells:
                yield Problem(str(path), row.line, "the row repeats the header")
            elif row.cells == ["```"]:
                yield Problem(str(path), row.line, "the row is a code fence")
            elif row.fits(header):
                if not told and (told := next(iter(SHEET_ERRORS.intersection(row.cells)), "")):
                    warn_once(f"{path}:{row.line} holds {told}, a spreadsheet's error, which is read as text.")
                yield Record(str(path), row.line, {n: cell for n, cell in zip(names, row.cells, strict=False) if n})
            else:
                cause = f"the row has {len(row.cells)} cells, which do not match the header on line {header.line}"
                yield Problem(str(path), row.line, f"{cause}; a cell with {delimiter!r} or a line end needs quotes")


def _rows(
    path: Path, file: TextIO, delimiter: str, first: int, quoted: bool = True, strict: bool = True, spaced: bool = False
) -> Iterator[_Row]:
    """The rows that are not blank, from line `first` on."""
    start, size = first, 0

    def lines() -> Iterator[str]:
        nonlocal size
        file.seek(0)
        for number, text in enumerate(iter(lambda: file.readline(rows.MAX_ROW_SIZE + 1), ""), 1):
            size += len(text)
            if size > rows.MAX_ROW_SIZE:
                raise rows.too_large(path, start, "Look for a quotation mark that is never closed.")
            if number >= first and text != "\x1a":
                yield text

    quote = '"' if quoted else None
    reader = csv.reader(lines(), delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=spaced)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(start, cells)
            start, size = first + reader.line_num, 0
    except csv.Error as error:
        raise InputError(
            f"{path}:{start}: a quoted cell is not closed where it should end ({error}). "
            'Put the whole cell in quotation marks and double each one inside it: "say ""hi""".'
        ) from error


def _layout(path: Path, file: TextIO) -> tuple[str, _Row] | None:
    """The delimiter and the header: the first row of names that most rows below it fit. None if there are no rows."""
    declared = DECLARED.fullmatch(file.readline(100))
    samples, found = {}, []
    for delimiter in declared[1] if declared else DELIMITERS:
        sample = samples[delimiter] = _sample(path, file, delimiter, first=2 if declared else 1)
        if header := _header(sample):
            below = [row.fits(header) for row in sample if row.line > header.line]
            found.append(((not header.is_all(NAME), header.line, below.count(False)), delimiter, header))
    found.sort()
    if len(found) > 1 and found[0][0] == found[1][0]:
        raise InputError(
            f"{path}:{found[0][2].line}: the columns may be divided by {found[0][1]!r} or by {found[1][1]!r}. "
            "Say which in a first line such as `sep=;`."
        )
    if found:
        return found[0][1:]
    delimiter = "\t" if ".tsv" in path.name.lower() and not declared else next(iter(samples))
    if not (sample := samples[delimiter]):
        return None
    # One column, whose name may have a title above it; or a header that few rows fit, which are then listed.
    for row in sample[:MAX_TITLE_ROWS]:
        if row.is_all(IDENTIFIER) and (row is sample[0] or len(row.filled) == 1):
            return delimiter, row
    if sample[0].is_all(NAME):
        return delimiter, sample[0]
    raise InputError(
        f"{path}:{sample[0].line}: found no header that fits the rows. Name the columns in the first line, "
        "such as `prompt,completion`, and divide them by commas, semicolons or tabs."
    )


def _sample(path: Path, file: TextIO, delimiter: str, first: int) -> list[_Row]:
    """The first rows, or fewer if they are long."""
    sample, size = [], 0
    for row in islice(_rows(path, file, delimiter, first, quoted=delimiter != "\t", strict=False), SAMPLE_ROWS):
        # Marks that survive around a name, after a tab or a space, are not part of it.
        sample.append(_Row(row.line, [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in row.cells]))
        if (size := size + sum(map(len, row.cells))) > rows.MAX_ROW_SIZE / 16:
            break
    return sample


def _header(sample: list[_Row]) -> _Row | None:
    """The header of a table of two or more columns."""
    for index, row in enumerate(sample[:MAX_TITLE_ROWS]):
        below = sample[index + 1 :]
        if len(row.filled) < 2 or sum(other.fits(row) for other in below) * 3 < len(below):
            continue
        # Under a lone name such as `text`, "Hello, world" is a row of one column.
        under_name = any(len(above.cells) == 1 and above.is_all(IDENTIFIER) for above in sample[:index])
        if (index and not below) or (under_name and row.cells[1].startswith(" ")):
            continue
        if row.is_all(IDENTIFIER):
            return row
        # A title can hold the delimiter too. Then it is a comment, or a gap and a plainer header follow it.
        if re.match("#.", row.filled[0]) or any(
            above.line + 1 < other.line == first.line - 1 and other.is_all(IDENTIFIER)
            for above, other, first in zip([row, *below[:3]], below, below[1:], strict=False)
        ):
            continue
        if row.is_all(NAME) or (index == 0 and any(IDENTIFIER.fullmatch(cell) for cell in row.filled)):
            return row
    return None


def _tabs_are_quoted(path: Path, file: TextIO, header: _Row) -> bool:
    """Spreadsheets quote TSV cells. Common Voice and most scripts do not, and a cell may then begin with a quotation
    mark that would swallow the rows after it. Marks are text if every line is a row and CSV's rules disagree."""
    lines = 0
    for row in _rows(path, file, "\t", header.line + 1, quoted=False):
        if not row.fits(header):
            return True
        lines += 1
    try:
        fit = [0, 0]
        for row in _rows(path, file, "\t", header.line + 1):
            fit[row.fits(header)] += 1
    except InputError:
        return False
    return fit == [0, lines] or len(header.cells) == 1
