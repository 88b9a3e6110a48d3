"""An index is the same however it was made: in parallel, after a kill, or again after damage."""

import errno
import json
import logging
import os
import threading
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress

import numpy as np
import pytest

from stillhouse import InputError, StillhouseError
from stillhouse.config.schema import Data
from stillhouse.data import indexing, workers, writing
from stillhouse.data.example import Example
from stillhouse.data.indexing import Indexer
from stillhouse.data.readers import plain_text
from stillhouse.data.sources import open_source
from stillhouse.data.splits import index_splits
from stillhouse.tasks.text.encoding import TextEncoder
from tests import tiny

ROWS = [*tiny.sums(30), {"question": "no answer"}, *({"text": "word " * n} for n in range(1, 30)), *tiny.sums(3)]
WORDS = tiny.tokenizer(None)


class Encoder(TextEncoder):
    """Notes each row that it encodes in a file, as workers share nothing else."""

    open = staticmethod(open_source)

    def __init__(self, folder, stop_at=None):
        super().__init__(WORDS, Data(), 64)
        self.diary, self.stop_at = folder / "encoded.txt", stop_at
        self.diary.write_text("")

    def encode(self, records, task):
        def noted():
            for record in records:
                if record.line == self.stop_at:
                    raise KeyboardInterrupt
                with self.diary.open("a") as file:
                    file.write(f"{os.getpid()} {record.line}\n")
                yield record

        return super().encode(noted(), task)

    def encoded(self, column):
        return [int(line.split()[column]) for line in self.diary.read_text().splitlines()]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (workers, indexing):
        monkeypatch.setattr(module, "CHUNK_ROWS", 5)
    monkeypatch.setattr(writing, "SAVE_EVERY", 0)
    monkeypatch.setattr(workers, "cores", lambda: 1)


@pytest.fixture
def data(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", ROWS)


def index(encoder, train, folder, **keys):
    settings = Data(train=train, **keys)
    return index_splits(settings, Indexer(encoder, np.ones(259, bool), settings.columns, folder))


def files(splits):
    return {path.name: path.read_bytes() for path in splits.train.stores[0].folder.iterdir()}


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="workers are forked on Linux only")
def test_workers_write_the_index_of_one_pass(data, tmp_path, monkeypatch):
    serial = index(encoder := Encoder(tmp_path), data, tmp_path / "serial")
    whole = [one.tokens.tolist() for one in encoder.encode(open_source(data, "").records(), "") if type(one) is Example]
    assert [serial.train[number].tokens.tolist() for number in range(len(serial.train))] == whole
    monkeypatch.setattr(workers, "cores", lambda: 2)
    parallel = index(encoder := Encoder(tmp_path), data, tmp_path / "parallel")
    assert files(parallel) == files(serial) and len(set(encoder.encoded(0))) > 1
    assert "no chat template" in " ".join(parallel.notices())


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="workers are forked on Linux only")
def test_a_worker_that_dies_while_rows_are_read_is_explained(monkeypatch):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(workers, "SERIAL_CHUNKS", 0)
    pools, start = [], workers._start
    monkeypatch.setattr(workers, "_start", lambda *given: pools.append(start(*given)) or pools[0])

    def chunks():
        yield []
        with suppress(BrokenProcessPool):
            pools[0].submit(os._exit, 1).result()
        yield []

    with pytest.raises(StillhouseError, match="has died"):
        list(workers.encoded(chunks(), iter))


def test_a_long_document_is_a_stream_between_the_chunks(tmp_path, monkeypatch):
    (tmp_path / "texts").mkdir()
    texts = ["a b\n" * 3, "c d\n" * 200, "e f\n" * 9, "g"]
    for number, text in enumerate(texts):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    whole = index(Encoder(tmp_path), str(tmp_path / "texts"), tmp_path / "whole").train.stores[0].facts
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 16)
    in_pieces = index(Encoder(tmp_path), str(tmp_path / "texts"), tmp_path / "pieces").train.stores[0].facts
    assert (in_pieces["digest"], in_pieces["rows"]) == (whole["digest"], 4)


@pytest.mark.parametrize(("damaged", "first_line"), [(False, 41), (True, 1)])
def test_indexing_goes_on_from_where_it_was_stopped(data, tmp_path, damaged, first_line):
    with pytest.raises(KeyboardInterrupt):
        index(Encoder(tmp_path, stop_at=43), data, tmp_path / "index")
    (examples,) = (tmp_path / "index").glob("*.partial/examples.bin")
    examples.write_bytes(b"x" * damaged + examples.read_bytes() + b"half of the next part")
    resumed = index(encoder := Encoder(tmp_path), data, tmp_path / "index")
    assert encoder.encoded(1) == list(range(first_line, len(ROWS) + 1))
    assert files(resumed) == files(index(Encoder(tmp_path), data, tmp_path / "unbroken"))


def test_an_index_that_was_begun_in_other_chunks_is_not_continued(data, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        index(Encoder(tmp_path, stop_at=43), data, tmp_path / "index")
    for module in (workers, indexing):
        monkeypatch.setattr(module, "CHUNK_ROWS", 3)
    examples = index(Encoder(tmp_path), data, tmp_path / "index").train
    unbroken = index(Encoder(tmp_path), data, tmp_path / "unbroken").train
    assert [one.line for one in examples] == [one.line for one in unbroken]


@pytest.mark.parametrize("name", ["examples.bin", "index.bin", "problems.jsonl", "store.json"])
def test_a_flipped_bit_is_noticed_and_the_index_made_again(data, tmp_path, caplog, name):
    splits = index(Encoder(tmp_path), data, tmp_path / "index")
    before = files(splits)
    content = bytearray(before[name])
    content[len(content) // 3] ^= 1
    (splits.train.stores[0].folder / name).write_bytes(content)
    assert files(index(Encoder(tmp_path), data, tmp_path / "index")) == before
    assert "is damaged, so it is made again" in caplog.text


def test_runs_that_start_together_encode_each_row_once_and_show_progress(data, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(indexing, "REPORT_EVERY", 0.0001)
    encoders = [Encoder(tmp_path) for _ in range(3)]
    ranks = [threading.Thread(target=index, args=(encoder, data, tmp_path / "index")) for encoder in encoders]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert encoders[0].encoded(1) == list(range(1, len(ROWS) + 1))
    assert f"{len(ROWS)} rows and" in caplog.text


@pytest.mark.parametrize(("columns", "most_encoded"), [({}, 5), ({"text": "bdy"}, 0)])
def test_a_wrong_column_is_named_before_the_rest_is_encoded(tmp_path, columns, most_encoded):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"body": "a"}] * 100)
    with pytest.raises(InputError, match=r"(?s)data.columns.*body|body.*data.columns"):
        index(encoder := Encoder(tmp_path), data, tmp_path / "index", columns=columns)
    assert len(encoder.encoded(1)) == most_encoded


def test_a_list_of_training_files_is_their_rows_in_order(recipe, tmp_path):
    parts = [tiny.write_rows(tmp_path / f"{start}.jsonl", tiny.sums(count, start)) for start, count in [(0, 4), (4, 7)]]
    tiny.run(recipe, tmp_path / "one")
    tiny.run(recipe, tmp_path / "list", data__train=parts, train__max_steps=3)
    assert tiny.curve(tmp_path / "list") == tiny.curve(tmp_path / "one")
    assert len(json.loads((tmp_path / "list/run.json").read_text())["data"]) == 2
    parts[0] = tiny.write_rows(tmp_path / "moved.jsonl", tiny.sums(4))
    assert tiny.run(recipe, tmp_path / "list", data__train=parts, train__max_steps=4).steps == 4
    with pytest.raises(InputError, match="other examples"):
        tiny.run(recipe, tmp_path / "list", data__train=parts[::-1], train__max_steps=5)


@pytest.mark.parametrize(("code", "first_line"), [(errno.EIO, 41), (errno.ENOSPC, 1)])
def test_only_a_full_disk_costs_the_unfinished_index(data, tmp_path, monkeypatch, code, first_line):
    add = writing.StoreWriter.add

    def failing(writer, part):
        if writer.chunks == 8:
            raise OSError(code, os.strerror(code))
        add(writer, part)

    with monkeypatch.context() as patch, pytest.raises(InputError):
        patch.setattr(writing.StoreWriter, "add", failing)
        index(Encoder(tmp_path), data, tmp_path / "index")
    index(encoder := Encoder(tmp_path), data, tmp_path / "index")
    assert encoder.encoded(1)[0] == first_line
