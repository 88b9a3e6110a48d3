"""CSV and TSV: finds the header under any title, and keeps every cell as the string that it is.

The delimiter is a comma, tab, semicolon or `|`, whichever fits the first 100 rows; a first line such as `sep=;` sets
it. Blank rows, title rows and columns without a name are left out. Spaces after the delimiter are dropped only if the
header and most of the first rows have them. A spreadsheet's error, such as `#NAME?`, is read as text, with a warning.

A row is skipped if it repeats the header or has another number of cells. The file is refused if it has no header, two
columns of one name, or a quotation mark that is never closed.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow, reader
from stillhouse.decoding import damage, open_text, unpacked_suffix, warn_once
from stillhouse.errors import InputError

DELIMITERS = ",\t;|"
SAMPLE_ROWS = 100
MAX_TITLE_ROWS = 20
MAX_HEADER_SIZE = 20_000  # the Sniffer's time grows with the square of a line's length
DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
IDENTIFIER = re.compile(r"[^\W\d][\w.-]*")
# Excel takes a text that begins with - or = for a formula, and saves one of these in its place.
SHEET_ERRORS = frozenset(("#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#ERROR!"))


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_identifiers(self) -> bool:
        return all(map(IDENTIFIER.fullmatch, self.filled))

    def fits(self, header: "Row") -> bool:
        """Whether it has a cell under every name and nothing beyond the last."""
        width = len(header.cells)
        while not header.cells[width - 1].strip():
            width -= 1
        return len(self.cells) >= width and not "".join(self.cells[width:]).strip()


@reader("delimited")
def read(path: Path) -> Iterator[Record | Problem]:
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_SIZE))
    with open_text(path) as file:
        if not (layout := _layout(path, file)):
            return
        delimiter, header = layout
        quote = '"' if delimiter != "\t" or _tabs_are_quoted(path, file, header) else None
        # Spaces after the delimiter are layout only if the header and most of the first rows have them.
        sample = _sample(path, file, header.line, delimiter)
        spaces = [any(cell.startswith(" ") for cell in row.cells[1:]) for row in sample]
        is_spaced = spaces[0] and sum(spaces) * 2 > len(spaces)
        dialect = {"delimiter": delimiter, "quotechar": quote, "skipinitialspace": is_spaced, "strict": True}
        yield from records(path, header, _rows(path, file, header.line + 1, **dialect))


def records(path: Path, header: Row, body: Iterable[Row]) -> Iterator[Record | Problem]:
    try:
        names = rows.field_names(header.cells)
    except UnusableRow as reason:
        raise InputError(f"{path}:{header.line}: {reason}. Rename one of the columns.") from reason
    told = ""
    for row in body:
        if row.cells == header.cells:
            yield Problem(str(path), row.line, "the row repeats the header")
        elif row.cells == ["```"]:
            yield Problem(str(path), row.line, "the row is a code fence")
        elif cause := damage("".join(row.cells)):
            yield Problem(str(path), row.line, cause)
        elif row.fits(header):
            if not told and (told := next(iter(SHEET_ERRORS.intersection(row.cells)), "")):
                warn_once(f"{path}:{row.line} holds {told}, a spreadsheet's error, which is read as text.")
            yield Record(str(path), row.line, {n: cell for n, cell in zip(names, row.cells, strict=False) if n})
        else:
            cause = f"the row has {len(row.cells)} cells, which do not match the header on line {header.line}"
            yield Problem(str(path), row.line, f"{cause}; a cell with the delimiter or a line end needs quotes")


def find_header(sample: list[Row]) -> Row | None:
    """The first row of two or more names that the rows below it fit, and that is no title."""
    for index, row in enumerate(sample[:MAX_TITLE_ROWS]):
        above, below = sample[:index], sample[index + 1 :]
        width = len(row.filled) + (row.cells[0] == "")  # pandas gives its index no name
        if width < 2 or sum(other.fits(row) for other in below) * 3 < len(below) or (above and not below):
            continue
        if below and below[0].is_identifiers and len(below[0].filled) >= 2 * width:
            continue  # each of its cells names a group of columns
        is_prose = row.cells[1].startswith(" ")
        if is_prose and any(len(other.cells) == 1 and other.is_identifiers for other in above):
            continue  # under a lone name such as `text`, "Hello, world" is a row of one column
        if len(below) > 1 and not row.is_identifiers and below[0].is_identifiers:
            has_gap = row.line + 1 < below[0].line == below[1].line - 1
            if has_gap or (is_prose and not below[0].cells[-1].startswith(" ")):
                continue
        named = [bool(IDENTIFIER.search(cell)) for cell in row.filled]
        return row if all(named) or (any(named) and not above) else None
    return None


def _layout(path: Path, file: TextIO) -> tuple[str, Row] | None:
    """The delimiter and the header. None if there are no rows."""
    declared = DECLARED.fullmatch(file.readline(100))
    first_line, delimiters = (2, declared[1]) if declared else (1, DELIMITERS)
    is_tsv = unpacked_suffix(path) == ".tsv" and not declared
    file.seek(0)
    opening = [file.readline(MAX_HEADER_SIZE) for _ in range(2 * MAX_TITLE_ROWS)]
    for line, text in enumerate(opening, 1):
        with suppress(csv.Error):  # a line without a delimiter
            delimiter = csv.Sniffer().sniff(text, "\t" if is_tsv and "\t" in text else delimiters).delimiter
            header = find_header(_sample(path, file, first_line, delimiter))
            if header and header.line == line:
                return delimiter, header
    delimiter = "\t" if is_tsv else delimiters[0]
    sample = _sample(path, file, first_line, delimiter)
    return (delimiter, lone_header(path, sample)) if sample else None


def lone_header(path: Path, sample: list[Row]) -> Row:
    """That of one column, which may have a title above it; or one that few rows fit, which are then listed."""
    names = [row for row in sample[:MAX_TITLE_ROWS] if row.is_identifiers and len(row.filled) == 1]
    header = names[0] if names and not sample[0].is_identifiers else sample[0]
    if not any(map(IDENTIFIER.search, header.filled)):
        raise InputError(
            f"{path}:{header.line}: found no header that fits the rows. Name the columns in the first line, "
            "such as `prompt,completion`, and divide them by commas, semicolons or tabs."
        )
    return header


def _sample(path: Path, file: TextIO, first_line: int, delimiter: str) -> list[Row]:
    """The first rows, or fewer if they are long."""
    sample, size = [], 0
    quote = None if delimiter == "\t" else '"'
    for row in islice(_rows(path, file, first_line, delimiter=delimiter, quotechar=quote), SAMPLE_ROWS):
        # Marks that survive around a name, after a tab or a space, are not part of it.
        sample.append(Row(row.line, [re.sub(r'^( *)"(.*)"$', r"\1\2", cell) for cell in row.cells]))
        if (size := size + sum(map(len, row.cells))) > rows.MAX_ROW_SIZE / 16:
            break
    return sample


def _rows(path: Path, file: TextIO, first_line: int, **dialect: Any) -> Iterator[Row]:
    """The rows that are not blank."""
    start, size = first_line, 0
    remedy = "Look for a quotation mark that is never closed."

    def lines() -> Iterator[str]:
        nonlocal size
        file.seek(0)
        for _, text in islice(rows.lines(path, file, remedy), first_line - 1, None):
            if (size := size + len(text)) > rows.MAX_ROW_SIZE:
                raise rows.too_large(path, start, remedy)
            yield "" if text == "\x1a" else text

    table = csv.reader(lines(), **dialect)
    try:
        for cells in table:
            if any(cell.strip() for cell in cells):
                yield Row(start, cells)
            start, size = first_line + table.line_num, 0
    except csv.Error as error:
        raise InputError(
            f"{path}:{start}: a quoted cell is not closed where it should end ({error}). "
            'Put the whole cell in quotation marks and double each one inside it: "say ""hi""".'
        ) from error


def _tabs_are_quoted(path: Path, file: TextIO, header: Row) -> bool:
    """Spreadsheets quote TSV cells. Common Voice and most scripts do not, and a cell may then begin with a quotation
    mark that would swallow the rows after it. Marks may join lines only if that mends more rows than it swallows."""

    def fits(**dialect: Any) -> Counter[str]:
        body = _rows(path, file, header.line + 1, delimiter="\t", **dialect)
        # A line of code that is indented by a tab may fit too.
        return Counter("misfit" if not row.fits(header) else "whole" if row.cells[0] else "indented" for row in body)

    plain = fits(quotechar=None)
    try:
        quoted = fits(strict=True)
    except InputError:
        return False
    mended, swallowed = (plain[kind] - quoted[kind] for kind in ("misfit", "whole"))
    return quoted == plain or mended > max(0, swallowed) or len(header.cells) == 1
