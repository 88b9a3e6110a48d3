"""Parquet and Arrow, a few rows at a time. Rows are numbered from 1, as these formats have no lines."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow, reader
from stillhouse.decoding import CHUNK
from stillhouse.errors import InputError, first_line

# Rows may hold whole images or recordings, so batches are small.
BATCH_ROWS = 128
ROW_REMEDY = "Split long documents, and keep large media in files."


@reader("columnar")
def read_parquet(path: Path) -> Iterator[Record | Problem]:
    with _open(path, "Parquet") as file:
        yield from read_batches(str(path), _groups(path, pq.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)))


def _groups(path: Path, table: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """The footer gives each row group's unpacked size, so huge rows show before they are decoded."""
    first = 1
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        if (mean := group.total_byte_size // max(1, group.num_rows)) > rows.MAX_ROW_SIZE:
            raise rows.too_large(path, first, f"It may be any of the {group.num_rows:,} from here. {ROW_REMEDY}")
        size = min(BATCH_ROWS, rows.MAX_ROW_SIZE // max(1, mean))
        yield from table.iter_batches(size, row_groups=[number], use_threads=False) if group.num_rows else ()
        first += group.num_rows


@reader("columnar")
def read_arrow(path: Path) -> Iterator[Record | Problem]:
    """Both forms: the stream that `datasets` writes, and the file that Feather and Polars write."""
    with _open(path, "Arrow") as file:
        table = _arrow_reader(file)
        is_stream = not isinstance(table, pa.ipc.RecordBatchFileReader)
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from read_batches(str(path), batches)


def schema_of(path: Path) -> pa.Schema | None:
    """None for a file of another format."""
    if path.suffix.lower() == ".parquet":
        with _open(path, "Parquet") as file:
            return pq.read_schema(file)
    if path.suffix.lower() == ".arrow":
        with _open(path, "Arrow") as file:
            return _arrow_reader(file).schema
    return None


def _arrow_reader(file: pa.NativeFile) -> Any:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def read_batches(file: str, batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Record | Problem]:
    number = 0
    for batch in batches:
        try:
            batch = batch.rename_columns(rows.field_names(batch.schema.names))
        except UnusableRow as reason:
            raise InputError(f"{file}: {reason}. Rename one of the columns.") from reason
        batch.validate(full=True)  # Damaged offsets would otherwise be followed outside the buffer.
        batch = _as_written(batch)
        step = BATCH_ROWS if batch.nbytes <= rows.MAX_ROW_SIZE else 1
        nested = {
            field.name: field.type for field in batch.schema if re.search("struct<|map<|arrow.json", str(field.type))
        }
        for start in range(0, batch.num_rows, step):
            part = batch.slice(start, step)
            if part.nbytes > rows.MAX_ROW_SIZE:
                raise rows.too_large(file, number + 1, ROW_REMEDY)
            for fields in part.to_pylist():
                number += 1
                try:
                    yield Record(file, number, fields | {name: _plain(fields[name], nested[name]) for name in nested})
                except (ValueError, RecursionError):
                    yield Problem(file, number, "a cell of Arrow's JSON type is not valid JSON")


def _as_written(batch: pa.RecordBatch | pa.Table) -> pa.RecordBatch | pa.Table:
    """Cells as a CSV export shows them. Widened as it is, a 32-bit 0.1 would be the answer 0.10000000149011612."""
    for number, field in enumerate(batch.schema):
        if pa.types.is_float32(field.type):
            batch = batch.set_column(number, field.name, batch[number].cast(pa.string()).cast(pa.float64()))
        elif pa.types.is_decimal(field.type) or pa.types.is_date(field.type):
            batch = batch.set_column(number, field.name, batch[number].cast(pa.string()))
    return batch


def _plain(value: Any, kind: pa.DataType) -> Any:
    """As it would stand in a JSON file. `datasets` keeps values of mixed types as JSON text, at any depth."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(
        kind
    ):  # each has the keys of all the others, as nulls: one tool would get another's arguments
        return {field.name: _plain(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    return [_plain(item, kind.value_type) for item in value] if isinstance(value, list) else value


@contextmanager
def _open(path: Path, form: str) -> Iterator[pa.NativeFile]:
    try:
        with pa.OSFile(str(path)) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path}: cannot be read as {form} ({first_line(error)}). Copy or export it again, without compressing it."
        ) from error
