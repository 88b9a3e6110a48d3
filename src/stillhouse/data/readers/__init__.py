"""Which reader opens which file. A new format is one module with a `read` function, and one line in `READERS`."""

from pathlib import Path

from stillhouse.data.readers import columnar, conll, delimited, fasta, json_rows, plain_text, stockholm, workbook
from stillhouse.data.records import Reader
from stillhouse.decoding import unpacked_suffix

READERS: dict[str, Reader] = {
    ".jsonl": json_rows.read,
    ".ndjson": json_rows.read,
    ".json": json_rows.read,
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".parquet": columnar.read_parquet,
    ".arrow": columnar.read_arrow,
    ".txt": plain_text.read,
    ".md": plain_text.read,
    **dict.fromkeys(workbook.SUFFIXES, workbook.read),
    **dict.fromkeys(conll.SUFFIXES, conll.read),
    **dict.fromkeys(fasta.SUFFIXES, fasta.read),
    **dict.fromkeys(stockholm.SUFFIXES, stockholm.read),
}


def reader_for(path: Path) -> Reader | None:
    """The reader for the file's suffix, in any case and with or without that of a compression."""
    return READERS.get(unpacked_suffix(path))
