import json
import tracemalloc

import numpy as np
import pytest

from stillhouse.config.schema import Data, Train
from stillhouse.data import store as stores
from stillhouse.data.example import Example, group_of
from stillhouse.data.sampler import Sampler
from stillhouse.data.splits import Splits, default_share
from stillhouse.data.store import INDEX, Examples, Store
from tests.data.stores import write_store


def written(folder, tasks):
    tokens = np.arange(2, dtype=np.int32)
    rows = [Example(tokens, tokens > 0, "f", n, group_of(f"{n // 2}"), {}, 0, task) for n, task in enumerate(tasks)]
    write_store(folder, rows, {})
    return Store(folder)


@pytest.mark.parametrize("keep", [np.arange(20) % 3 > 0, np.array([19, 0, 7, 7, 12]), np.zeros(20, bool)])
def test_columns_read_in_pieces_are_those_of_the_examples(tmp_path, monkeypatch, keep):
    monkeypatch.setattr(stores, "PIECE", 4)
    parts = [written(tmp_path / str(n), tasks) for n, tasks in enumerate(["abaabbbab", "", "cbcccbccbbb"])]
    examples = Examples.of(parts).where(keep)
    rows = [examples[number] for number in range(len(examples))]
    assert examples.column("group").tolist() == [row.group for row in rows]
    masks = {task: [row.task == task for row in rows] for task in {row.task for row in rows}}
    assert {task: mask.tolist() for task, mask in examples.labelled("task").items()} == masks


def test_an_answer_is_remembered_for_the_same_examples_and_question(tmp_path):
    examples = Examples.of([written(tmp_path / "store", "abc")])
    assert examples.remember("q", lambda: 12) == 12
    assert Examples.of([Store(tmp_path / "store")]).remember("q", pytest.fail) == 12
    [note] = (tmp_path / "store").glob("*.note")
    note.write_bytes(note.read_bytes()[:2])
    assert examples.remember("q", lambda: 13) == 13
    assert examples.remember("other", lambda: 14) == 14
    assert examples.where(np.array([0, 1])).remember("q", lambda: 15) == 15


def test_the_groups_with_the_lowest_hashes_are_held_out(tmp_path):
    splits = Splits(Examples.of([written(tmp_path / "store", [""] * 2000)]), {}, {})
    splits.hold_out(0.01)
    lowest = sorted(group_of(str(number)) for number in range(1000))[:10]
    assert sorted(splits.validation["held_out"].column("group").tolist()) == sorted(lowest * 2)


def test_holding_out_and_planning_take_a_few_bytes_an_example(tmp_path):
    count, folder = 10**6, written(tmp_path / "store", [""]).folder
    index = np.fromfile(folder / "index.bin", INDEX).repeat(count)
    index["group"] = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64)
    index.tofile(folder / "index.bin")
    (folder / "store.json").write_text(json.dumps(Store(folder).facts | {"sizes": {"index.bin": index.nbytes}}))
    tracemalloc.start()
    try:
        splits = Splits(Examples.of([Store(folder)]), {}, {})
        splits.hold_out(default_share(count))
        sampler = Sampler(splits.train, Data(), Train(epochs=2))
        assert len(sampler[0]) == len(sampler[sampler.steps // 2]) == sampler.batch_size
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(splits.train) == count - 1000
    assert held < 18 * count
    assert peak < 26 * count
