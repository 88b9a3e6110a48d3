import gzip

import pytest

from stillhouse import InputError
from stillhouse.data.readers import fasta, reader_for
from stillhouse.data.records import Problem

PLAIN = ">one first of two\nACGU\nGG\n>two\nUUA\n"
ROWS = [
    {"id": "one", "description": "first of two", "sequence": "ACGUGG"},
    {"id": "two", "description": "", "sequence": "UUA"},
]


def read(folder, content, name="rows.fasta"):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(reader_for(path)(path))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (PLAIN, "rows.fa"),
        (PLAIN.replace("\n", "\r\n"), "ROWS.FASTA"),
        (PLAIN.replace("\n", "\r").rstrip(), "rows.fna"),
        (gzip.compress(PLAIN.encode(), mtime=0), "rows.fa.gz"),
        (PLAIN.encode("utf-16"), "rows.fa"),
        ("\ufeff; a comment\n\n> one first of two \nAC GU\n\nGG\n\ufeff>two\n\tUUA", "rows.afa"),
    ],
)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, content, name):
    assert [record.fields for record in read(tmp_path, content, name)] == ROWS


def test_a_record_has_its_headers_line_and_one_without_a_sequence_is_listed(tmp_path):
    rows = read(tmp_path, ">empty\n" + PLAIN + ">last")
    assert [(row.line, isinstance(row, Problem)) for row in rows] == [(1, True), (2, False), (5, False), (7, True)]
    assert "'empty' has no sequence" in rows[0].reason
    assert read(tmp_path, "\n")[0].reason == "the file has no sequences"


@pytest.mark.parametrize(("content", "advice"), [("\nACGU\nGG\n", r":2: .*`>name`"), ("@a\nAC\n+\nII\n", "FASTQ")])
def test_a_file_without_headers_is_refused(tmp_path, content, advice):
    with pytest.raises(InputError, match=advice):
        read(tmp_path, content)


@pytest.mark.parametrize("sequence", ["A" * 50, "AAAA\n" * 10])
def test_a_record_over_the_size_limit_is_refused(tmp_path, monkeypatch, sequence):
    monkeypatch.setattr(fasta, "MAX_ROW_SIZE", 30)
    with pytest.raises(InputError, match=r":6: this row is over the limit"):
        read(tmp_path, f"{PLAIN}>huge\n{sequence}")
