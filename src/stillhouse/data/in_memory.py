"""Rows that a program holds, in a list, a DataFrame or a Dataset, as a file that the readers know."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stillhouse.errors import InputError, first_line


@contextmanager
def data_files(*given: Any) -> Iterator[list[Any]]:
    """A name for each: its own, or a temporary file's. None stays None."""
    with ExitStack() as stack:
        names: list[str | None] = []
        for data in given:
            if data is None or isinstance(data, str | os.PathLike):
                names.append(None if data is None else os.fspath(data))
            else:
                folder = Path(stack.enter_context(TemporaryDirectory(prefix="stillhouse-")))
                names.append(str(write_rows(data, folder / "rows")))
        yield names


def write_rows(data: Any, stem: Path) -> Path:
    """Returns the file, whose suffix depends on the data. A text is a row's `text`, and a list is its `messages`."""
    if hasattr(data, "to_parquet") and hasattr(data, "features"):  # a Dataset, whose media only it can write
        data.to_parquet(path := stem.with_suffix(".parquet"))
        return path
    if hasattr(data, "to_dicts"):  # Polars
        data = data.to_dicts()
    elif hasattr(data, "to_pylist"):  # Arrow
        data = data.to_pylist()
    elif hasattr(data, "columns") and hasattr(data, "to_dict"):  # pandas
        data = data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"The data is a {type(data).__name__}. Give a file, a list of rows, a DataFrame or a Dataset.")
    with (path := stem.with_suffix(".jsonl")).open("w", encoding="utf-8") as file:
        for number, row in enumerate(data, 1):
            fields = {"text": row} if isinstance(row, str) else {"messages": row} if isinstance(row, list) else row
            try:
                file.write(json.dumps(dict(fields), default=_as_json) + "\n")
            except (TypeError, ValueError) as error:
                raise InputError(
                    f"Row {number} of the data cannot be read: {first_line(error)}. Give texts, chats or mappings, "
                    "with images and recordings as a pathlib.Path."
                ) from None
    return path


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return str(Path(value).absolute())  # the file that names it is in another folder
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")
