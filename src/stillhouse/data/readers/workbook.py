"""Excel and OpenDocument workbooks with one sheet of rows. Cells become the text that a CSV export would hold."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from stillhouse.data.readers.delimited import SAMPLE_ROWS, Row, find_header, lone_header, records
from stillhouse.data.records import Problem, Record, reader
from stillhouse.errors import InputError, first_line

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


@reader("workbook")
def read(path: Path) -> Iterator[Record | Problem]:
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    except (CalamineError, OSError) as error:
        raise InputError(f"{path}: cannot be read as a workbook ({first_line(error)}). Save it again.") from error
    if len(sheets) > 1:
        listed = ", ".join(sheet.name for sheet in sheets)
        raise InputError(f"{path}: several sheets have content ({listed}). Save each one to read as a file of its own.")
    for sheet in sheets:
        numbered = (Row(line, list(map(_text, cells))) for line, cells in enumerate(sheet.iter_rows(), 1))
        rows = (row for row in numbered if row.filled)
        if sample := list(islice(rows, SAMPLE_ROWS)):
            header = find_header(sample) or lone_header(path, sample)
            yield from records(path, header, (row for row in chain(sample, rows) if row.line > header.line))


def _text(cell: Any) -> str:
    """A sheet keeps every number as a float, and shows 15 digits of it."""
    if isinstance(cell, bool):
        return str(cell).upper()
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell).replace("\r\n", "\n")
