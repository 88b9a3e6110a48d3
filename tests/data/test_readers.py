"""Files as people save them give the rows of a clean file, or a message with the place and the cause."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import textwrap
import tracemalloc
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stillhouse import decoding
from stillhouse.data.readers import fasta, json_rows, plain_text, reader_for, rows
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.errors import InputError

ROWS = [
    {"question": 'Café, "noir"; or tea?', "answer": "007"},
    {"question": "two\nlines", "answer": "null"},
    {"question": " padded ", "answer": "NA"},
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def as_csv(table, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(table[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(table)
    return text.getvalue()


def as_jsonl(table):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readers")

    def write_and_read(name, content):
        path = folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(reader_for(path)(path))

    return write_and_read


def fields(found):
    return [row.fields for row in found]


FORMS = {
    "lines.jsonl": as_jsonl(ROWS),
    "lines.json": as_jsonl(ROWS),
    "array.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1, ensure_ascii=False) for row in ROWS),
    "comma.CSV": as_csv(ROWS),
    "semicolon.csv": as_csv(ROWS, ";"),
    "tab.csv": as_csv(ROWS, "\t"),
    "quoted.tsv": as_csv(ROWS, "\t", quoting=csv.QUOTE_ALL),
    "declared.csv": "sep=:\n" + as_csv(ROWS, ":"),
    "title.csv": "Questions for March\n" + as_csv(ROWS),
    "padded_title.csv": "Questions;\n;\n" + as_csv(ROWS, ";"),
    "comma_title.csv": "Questions, March 2026\n\n" + as_csv(ROWS),
    "names.csv": as_csv(ROWS).replace("question,answer", " Question ,ANSWER"),
    "names.jsonl": as_jsonl(ROWS).replace('"answer"', '" Answer"'),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank-rows": lambda text: text + "\n \n\n",
    "no-last-line-end": str.rstrip,
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name, saving):
    assert fields(read(name + ".gz" * (saving == "gzip"), SAVINGS[saving](FORMS[name]))) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "text\nOne line\nAnother; with more\n", [{"text": "One line"}, {"text": "Another; with more"}]),
        ("a.csv", "text\nRed; green\nBlue; black\n", [{"text": "Red; green"}, {"text": "Blue; black"}]),
        ("a.tsv", "text\nHello, world\nGood, night\n", [{"text": "Hello, world"}, {"text": "Good, night"}]),
        ("a.csv", 'My corpus\n\ntext\n"a, b"\n', [{"text": "a, b"}]),
        ("a.csv", "My corpus\n\ntext\nOne\nTwo; three\n", [{"text": "One"}, {"text": "Two; three"}]),
        ("a.csv", ",text\n0,a\n1,b\n", [{"text": "a"}, {"text": "b"}]),
        ("a.csv", "a,b,,\n1,2,,\n,,,\n3,\n", [{"a": "1", "b": "2"}, {"a": "3", "b": ""}]),
        ("a.csv", "a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a.csv", 'a, b\n1, "x,y"\n2, z\n', [{"a": "1", "b": "x,y"}, {"a": "2", "b": "z"}]),
        ("a.csv", '"a", "b"\n"1", "x, y"\n', [{"a": "1", "b": "x, y"}]),
        ("a.csv", "a,b\n1, yes\n", [{"a": "1", "b": " yes"}]),
        ("a.csv", "Sheet1\na,final answer\n1,2\n", [{"a": "1", "final answer": "2"}]),
        ("a.csv", "a,b\n1," + "x" * 200_000, [{"a": "1", "b": "x" * 200_000}]),
        ("a.tsv", 'a\tb\n1\t"Go\n2\tnow"\n', [{"a": "1", "b": '"Go'}, {"a": "2", "b": 'now"'}]),
        ("a.tsv", 'a\tb\n1\t"Go," I said\n', [{"a": "1", "b": '"Go," I said'}]),
        ("a.jsonl", '{"a": 1}{"a": "1"}\n\ufeff{"a": true},\n', [{"a": 1}, {"a": "1"}, {"a": True}]),
        ("a.jsonl", '{"A": {"B": "x\u2028y"}}', [{"a": {"B": "x\u2028y"}}]),
        ("a.json", "[]", []),
        ("a.json", '[{"a": NaN, "b": "\\": NaN,"}]', [{"a": None, "b": '": NaN,'}]),
        ("a.csv", "#id,a\nq1,coal\nq2,snow\n", [{"#id": "q1", "a": "coal"}, {"#id": "q2", "a": "snow"}]),
        ("a.csv", "# id;a\n1;x\n2;y\n", [{"# id": "1", "a": "x"}, {"# id": "2", "a": "y"}]),
        ("a.csv", "# Made by hand, in May\na,b\n1,2\n3,4\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ("a.csv", "Who asked?,1. Reply:\nAnn,Bob\n", [{"who asked?": "Ann", "1. reply:": "Bob"}]),
        ("a.csv", "", []),
        ("a.md", b"\xef\xbb\xbf# T\r\n\r\nx ", [{"text": "# T\n\nx "}]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_values_are_kept(read, name, content, expected):
    assert fields(read(name, content)) == expected


def test_rows_know_the_line_on_which_they_start(read):
    assert [row.line for row in read("a.csv", "Title\n\n" + as_csv(ROWS))] == [4, 5, 7]
    assert [row.line for row in read("a.json", FORMS["array.json"])] == [2, 6, 10]
    assert [row.line for row in read("a.jsonl", "\n" + as_jsonl(ROWS))] == [2, 3, 4]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"a": 1', "invalid JSON"),
        ('"a"', "not a JSON object"),
        ('{"a": {"b": 1, "b": 2}}', "appears twice"),
        ('{"a": 1, "A ": 2}', "appears twice"),
        ('{"a": "\\ud83d"}', "surrogate"),
        ('{"a": ' + "9" * 5000 + "}", "digits"),
        ('{"a": ' + "[" * 100 + "]" * 100 + "}", "nested"),
        ('{"a": ' + "[" * 100_000, "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_first_json_row_is_listed_and_the_rest_are_read(read, row, reason):
    bad, *good = read("a.jsonl", row + "\n" + as_jsonl(ROWS))
    assert bad.line == 1 and reason in bad.reason
    assert fields(good) == ROWS


@pytest.mark.parametrize("bad", [b"\xe2", b"\xff\xfe", b"\0"])
@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", '{"a": "é"}\n{"a": "x?"}\n{"a": "€"}', 2),
        ("a.csv", "a,\né,\nx?,\n€,", 3),
        ("a.fa", ">é\nAC\n>x?\nAC\n>€\nAC", 3),
    ],
)
def test_a_bad_byte_costs_only_its_row(read, name, content, line, bad):
    first, listed, last = read(name, content.encode().replace(b"?", bad))
    assert listed.line == line and "not UTF-8" in listed.reason
    assert "é" in first.fields.values() and "€" in last.fields.values()


def test_a_bad_byte_in_a_json_array_costs_only_its_row(read):
    first, listed = read("a.json", '[{"a": "é"},\n{"a": "?"}]'.encode().replace(b"?", b"\xe2"))
    assert first.fields == {"a": "é"} and listed.line == 2


@pytest.mark.parametrize("odd", ["short", "1\t2\t3"])
def test_a_tsv_row_that_does_not_fit_changes_no_other(read, odd):
    good = 'x\t"One for the pot\ny\tDry.\nz\tAbout 2"\n'
    listed, *others = read("a.tsv", f"a\tb\n{odd}\n{good}")
    assert listed.line == 2 and [row.fields["b"] for row in others] == ['"One for the pot', "Dry.", 'About 2"']
    assert read("a.tsv", f'a\tb\n{odd}\nx\t"two\nlines"\n')[1].fields == {"a": "x", "b": "two\nlines"}


@pytest.mark.parametrize("row", ["1,2,3", "1", "a,b", "```"])
def test_a_csv_row_that_does_not_fit_is_listed(read, row):
    assert [type(found) for found in read("a.csv", f"a,b\nx,y\n{row}\nx,y\n")] == [Record, Problem, Record]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"a": 1},\n{"a":\n oops}]', "a.json:3: invalid JSON"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "a.json:2: .*cut short"),
        ("a.json", '[{"a": 1}\n{"a": 2}]', "a.json:2: invalid JSON"),
        ("a.jsonl", '[{"a": 1}]\n[{"a": 2}]', "a.jsonl:2: .*Additional data"),
        ("a.json", '// notes\n[\n{"a": 1}\n]', "a.json:1: a comment"),
        ("a.json", "[" * 100_000, "a.json:1: .*nested"),
        ("a.csv", 'a,b\n1,2\n3,"open\n5,6\n', "a.csv:3: a quoted cell"),
        ("a.csv", "a,A\n1,2\n", "a.csv:1: .*twice"),
        ("a.csv", "1,2\n3,4\n", "a.csv:1: found no header"),
        ("a.csv", b"PK\x03\x04\x00", "Excel"),
        ("a.txt", "{\\rtf1\\ansi Hello}", "a.txt:1: .*rich text"),
        ("a.jsonl.gz", b"\x28\xb5\x2f\xfd\x04", "damaged"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", "é\nok\n".encode() + b"caf\xe9\n", "a.txt:3: .*UTF-8"),
        ("a.txt", b"ok\n" + "Привет".encode("cp1251"), "a.txt:2: .*code page"),
        ("a.txt", "日本語のテキスト".encode("shift_jis"), "code page"),
        ("a.txt", "这是中文文本".encode("gbk"), "code page"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "a.txt:1: .*UTF-8"),
        ("a.txt", b"one\ntwo\0\0", "a.txt:2: .*NUL"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "it is damaged"),
        ("a.parquet", b"PAR1", "a.parquet: cannot be read as Parquet"),
        ("a.arrow", b"not arrow at all", "a.arrow: cannot be read as Arrow"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_broken_file_is_refused_with_its_place_and_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.jsonl", '{"a": "'),
        ("a.jsonl.gz", '{"a": "'),
        ("a.json", '[{"a": "'),
        ("a.csv", 'a,b\n1,"'),
        ("a.fa", ">a\n"),
    ],
)
def test_an_endless_row_is_refused_in_bounded_memory(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(rows, "MAX_ROW_SIZE", 100_000)
    monkeypatch.setattr(fasta, "MAX_ROW_SIZE", 100_000)
    path, content = tmp_path / name, start.encode() + b"x" * 20_000_000
    path.write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        list(reader_for(path)(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_gzip_that_unpacks_without_end_is_refused_before_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PACKING_ALLOWANCE", 2_000_000)
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(b"x" * 4_000_000) * 50 + b"were this reached, the gzip data would be damaged")
    with pytest.raises(InputError, match=r"a.txt.gz: it unpacks to over 500 times"):
        decoding.digest(path)
    path.write_bytes(gzip.compress(text := as_jsonl(ROWS).encode() * 30_000))
    assert sum(len(piece.fields["text"].encode()) for piece in plain_text.read(path)) == len(text)


def test_a_huge_parquet_row_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_SIZE", 1000)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    pq.write_table(pa.table({"text": ["x" * 100_000]}), path := tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(InputError, match=r"a.parquet:1: this row is over the limit"):
        list(reader_for(path)(path))


def test_typed_columns_are_read_as_they_were_written(tmp_path):
    table = {"a": pa.array([0.1, None], pa.float32()), "b": [decimal.Decimal("2.50"), None]}
    pq.write_table(pa.table(table | {"c": [datetime.date(2026, 1, 2), None]}), path := tmp_path / "a.parquet", 1)
    assert fields(reader_for(path)(path)) == [{"a": 0.1, "b": "2.50", "c": "2026-01-02"}, dict.fromkeys("abc")]


def test_what_may_be_misread_is_kept_and_warned_of_once(read, caplog):
    for _ in range(2):
        assert fields(read("sheet.csv", "a,b\né,#NAME?\n2,#N/A\n".encode("cp1252")))[0] == {"a": "é", "b": "#NAME?"}
    assert caplog.text.count("sheet.csv is not UTF-8") == caplog.text.count("a spreadsheet's error") == 1


@pytest.mark.parametrize(
    "cell", ["['a' 'b']", "[{1, 2}]", "[print()]", "[" * 200 + "]" * 200, '[{"a": 1, "a": 2}]', "['"]
)
def test_a_cell_that_spells_no_plain_list_is_a_reason(cell):
    with pytest.raises(UnusableRow):
        json_rows.parse_cell(cell, "messages")


@pytest.mark.parametrize("form", ["parquet", "stream", "file"])
def test_columnar_files(read, monkeypatch, form):
    expected = [{"text": "x" * number, "turns": [{"Role": "user"}]} for number in range(300)]
    table, sink = pa.Table.from_pylist(expected).rename_columns([" Text", "TURNS"]), io.BytesIO()
    new_writer = {"parquet": pq.ParquetWriter, "stream": pa.ipc.new_stream, "file": pa.ipc.new_file}[form]
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    name = "a.parquet" if form == "parquet" else "a.arrow"
    assert [(row.line, row.fields) for row in read(name, sink.getvalue())] == list(enumerate(expected, 1))
    monkeypatch.setattr(rows, "MAX_ROW_SIZE", 200)
    with pytest.raises(InputError, match=r":1\d\d: this row is over the limit"):
        read(name, sink.getvalue())


texts = st.text(st.sampled_from(',;|\t\n "\\{}[]aé') | st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.lists(st.fixed_dictionaries({"a": values}), max_size=5), st.sampled_from([None, 1]), st.integers(1, 40))
def test_json_round_trip_wherever_the_window_ends(read, table, indent, window):
    assert fields(read("a.jsonl", as_jsonl(table))) == table
    with mock.patch.object(json_rows, "CHUNK", window):
        assert fields(read("a.json", json.dumps(table, indent=indent))) == table


@seeded
@given(
    st.lists(st.fixed_dictionaries({"prompt": texts.filter(str.strip), "reply": texts}), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_round_trip(read, table, delimiter, quoting):
    assert fields(read("a.csv", as_csv(table, delimiter, quoting=quoting))) == table


@seeded
@given(texts.filter(str.strip), st.integers(2, 20))
def test_text_pieces_join_to_the_file(read, text, size):
    with mock.patch.object(plain_text, "PIECE_SIZE", size):
        pieces = read("a.txt", text)
    assert [piece.continues for piece in pieces] == [True] * (len(pieces) - 1) + [False]
    joined = ""
    for piece in pieces:
        part = piece.fields["text"]
        assert part and piece.line == joined.count("\n") + 1
        assert not piece.continues or part.endswith("\n") or "\n" not in part
        joined += part
    assert joined == text


@seeded
@given(texts.filter(str.strip), st.integers(2, 20))
def test_a_text_in_a_row_is_cut_as_its_file_is(read, text, size):
    with mock.patch.object(plain_text, "PIECE_SIZE", size):
        assert list(plain_text.pieces(text)) == [piece.fields["text"] for piece in read("a.txt", text)]


@seeded
@given(st.lists(values, max_size=3), st.sampled_from([json.dumps, repr]))
def test_a_cell_spells_a_list_in_json_or_python(value, spelt):
    assert json_rows.parse_cell(spelt(value), "cell") == value


@seeded
@given(st.lists(st.text("ACGU", min_size=1), min_size=1, max_size=4), st.integers(1, 9), st.sampled_from(list(SAVINGS)))
def test_fasta_round_trip(read, sequences, width, saving):
    text = "".join(f">r{n} é\n{textwrap.fill(sequence, width)}\n" for n, sequence in enumerate(sequences))
    expected = [{"id": f"r{n}", "description": "é", "sequence": sequence} for n, sequence in enumerate(sequences)]
    assert fields(read("a.fa", SAVINGS[saving](text))) == expected


@settings(seeded, max_examples=300)
@given(st.sampled_from([*FORMS, "a.fa", "a.txt"]), st.sampled_from(list(SAVINGS)), st.data())
def test_a_damaged_file_gives_rows_or_a_message_with_its_name(read, name, saving, data):
    content = SAVINGS[saving](FORMS.get(name, ">a\nACGU\n>b é\nGG\n"))
    content = content.encode() if isinstance(content, str) else content
    start = data.draw(st.integers(0, len(content)))
    put = data.draw(st.binary(max_size=3) | texts.map(str.encode))
    try:
        found = read(name, content[:start] + put + content[data.draw(st.integers(start, len(content))) :])
    except InputError as error:
        assert name in str(error)
    else:
        assert [row.line for row in found] == sorted(row.line for row in found)
