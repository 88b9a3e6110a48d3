import errno
import json
import os
import shutil
import subprocess
from contextlib import closing

import pytest
import torch

from stillhouse import InputError
from stillhouse.caching import store as store_module
from stillhouse.caching.shards import Shards
from stillhouse.caching.store import Store
from stillhouse.cli import app
from tests import faulty, tiny
from tests.compatibility.make_fixtures import FIXTURES


def entry(value, size=25_000):
    return {"hidden": torch.full((size,), float(value)), "flag": torch.tensor([True])}


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.shard"))


def du(folder):
    return 1024 * int(subprocess.run(["du", "-sk", folder], capture_output=True, check=True).stdout.split()[0])


def test_another_run_reads_what_was_put_even_after_it_began(tmp_path):
    kept = {"half": torch.randn(3, 5).bfloat16().T, "empty": torch.zeros(0, dtype=torch.long)}
    first, second = (Store(tmp_path, 1e7, True).shelf("a") for _ in range(2))
    for number, (writer, reader) in enumerate([(first, second), (second, first)] * 3):  # into several shards
        writer.put({f"key{number}": kept, f"large{number}": entry(number)})
        torch.testing.assert_close(reader.get(f"key{number}"), kept, rtol=0, atol=0)
    before = used(tmp_path)
    first.put({"large5": entry(5)})
    assert used(tmp_path) == before
    assert Store(tmp_path, 1e7, True).shelf("b").get("key0") is None


def test_entries_of_one_micro_batch_count_only_together(tmp_path):
    entries = {"first": entry(1, 5), "second": entry(2, 5), "third": entry(3, 5)}
    shelf = Store(tmp_path, 1e6, True).shelf("a")
    shelf.put({"earlier": entry(0, 5)})
    [keys] = tmp_path.rglob("*.keys")
    start = keys.stat().st_size
    shelf.put(entries)
    whole = keys.read_bytes()
    for end in range(start, len(whole), 7):
        keys.write_bytes(whole[:end])
        shelf = Store(tmp_path, 1e6, True).shelf("a")
        assert shelf.get("earlier") and [shelf.get(key) for key in entries] == [None] * 3
        shelf.put({"third": entry(4, 5)})
        later = Store(tmp_path, 1e6, True).shelf("a")
        assert later.get("first") is None and later.get("third")["hidden"][0] == 4


def test_every_flipped_byte_is_noticed_and_the_entry_made_again(tmp_path, caplog):
    entries = {"first": entry(1, 2), "second": entry(2, 2)}
    Store(tmp_path, 1e6, True).shelf("a").put(entries)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.suffix in (".shard", ".keys")}
    for path, place in [(file, at) for file in files for at in range(0, len(files[file]), 1 if faulty.THOROUGH else 3)]:
        for file, content in files.items():
            file.write_bytes(bytes(byte ^ 4 * ((file, at) == (path, place)) for at, byte in enumerate(content)))
        caplog.clear()
        with closing(Store(tmp_path, 1e6, True)) as store:
            shelf = store.shelf("a")
            [lost] = [key for key in entries if shelf.get(key) is None]
            shelf.put({lost: entries[lost]})
            shelf = store.shelf("a")
            torch.testing.assert_close({key: shelf.get(key) for key in entries}, entries, rtol=0, atol=0)
        assert caplog.text.count("damaged") == 1


def test_a_shard_that_was_cut_short_or_deleted_is_a_miss(tmp_path):
    shelf = Store(tmp_path, 1e6, True).shelf("a")
    for lose in (lambda shard: os.truncate(shard, 50), lambda _: shutil.rmtree(tmp_path / "states")):
        shelf.put({"key": entry(1)})
        lose(max(tmp_path.rglob("*.shard")))
        assert shelf.get("key") is None
    shelf.put({"key": entry(2)})
    assert shelf.get("key")["hidden"][0] == 2


@pytest.mark.parametrize("teachers", [["a"] * 5, list("abcde")])
def test_the_least_recently_used_makes_room_but_nothing_that_a_run_holds(tmp_path, caplog, teachers):
    """Each run has other data, and the same teacher or another."""
    makers = dict(zip(("held", "read", "old", "recent", "new"), teachers, strict=True))

    def left():
        return [name for name, maker in makers.items() if Store(tmp_path, 1, True).shelf(maker).has(name)]

    stores = {name: Store(tmp_path, 450_000, True) for name in makers}
    for age, (name, store) in enumerate(stores.items()):
        if name == "new":
            with closing(Store(tmp_path, 450_000, True)) as reader:
                assert reader.shelf(makers["read"]).get("read")
        shelf = store.shelf(makers[name])
        shelf.put({name: entry(1)})
        if name not in ("held", "new"):
            store.close()
        os.utime(shelf.shards.shard_of(name), (age, age))
    assert left() == ["held", "read", "recent", "new"]
    for number in range(5):
        shelf.put({f"more{number}": entry(number)})
    assert left() == ["held", "new"] and 400_000 < used(tmp_path) <= 450_000
    assert caplog.text.count("has reached cache.max_gb") == 1


def test_many_small_entries_take_few_files_and_keep_to_the_budget_on_disk(tmp_path):
    """Twice as many are offered as fit, by ten runs. With STILLHOUSE_THOROUGH=1, over 100,000 stay."""
    count = 220_000 if faulty.THOROUGH else 8_000
    budget, small = 250 * count, {"hidden": torch.ones(3, 32)}
    for run in range(10):
        with closing(Store(tmp_path, budget, True)) as store:
            shelf = store.shelf("a")
            for start in range(run * count // 10, (run + 1) * count // 10, 8):
                shelf.put({str(number): small for number in range(start, start + 8)})
    kept = [number for number in range(count) if shelf.has(str(number))]
    files = sum(1 for _ in tmp_path.rglob("*"))
    print(f"{len(kept)} entries in {files} files and folders take {du(tmp_path) / budget:.3f} of the budget")
    assert kept == list(range(kept[0], count)) and len(kept) > count / 2.2
    assert files < 200 and 0.9 * budget < du(tmp_path) < 1.05 * budget


def test_old_indexes_make_room_for_a_new_one(recipe, tmp_path):
    recipe |= {"cache": {"dir": str(tmp_path / "cache"), "max_gb": 3e-4}, "train.max_steps": 1}
    files = [tiny.write_rows(tmp_path / f"{n}.jsonl", tiny.sums(400, start=n)) for n in range(3)]
    for run, number in enumerate((0, 1, 0, 2)):
        tiny.run(recipe, tmp_path / f"run{run}", data__train=files[number])
    left = [json.loads(path.read_bytes())["name"] for path in (tmp_path / "cache").rglob("store.json")]
    assert sorted(left) == [files[0], files[2]] and du(tmp_path / "cache") < 3.3e5


def test_list_and_clear_know_both_versions_and_leave_other_files_and_running_jobs_alone(
    recipe, teacher, tmp_path, capsys
):
    def cache(*words):
        app(["cache", *words, f"cache.dir={folder}"], standalone_mode=False)
        return capsys.readouterr().out

    folder = shutil.copytree(FIXTURES / "0.1.0" / "cache", tmp_path / "cache")
    (mine := folder / "index" / "thesis.txt").write_text("mine")
    tiny.run(recipe, tmp_path / "run", teacher__name=teacher, cache__dir=str(folder))
    found = json.loads(cache("--list", "--json"))
    assert sorted(item["kind"] for item in found["items"]) == ["index"] * 3 + ["states"] * 2
    assert found["bytes"] == pytest.approx(du(folder), abs=12 * 4096)  # the folders above them
    assert f"index: {recipe['data.train']}" in cache("--list") and f"states: the teacher {teacher}" in cache("--list")

    with closing(Store(folder, 1e9, True)) as running:
        (shelf := running.shelf("a", "busy")).put({"key": entry(1)})
        assert [item["name"] for item in json.loads(cache("--clear", "--json"))["items"]] == ["busy"]
        assert shelf.get("key")
    assert "Freed 0.1 MB" in cache("--clear")
    assert mine.exists() and not used(folder) and not list(folder.rglob("*.safetensors"))


def test_room_is_left_on_the_disk(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store_module, "KEEP_FREE", 1e18)
    Store(tmp_path, 1e6, True).shelf("a").put({"key": entry(1)})
    assert not used(tmp_path) and "free space" in caplog.text


def test_room_is_left_for_checkpoints_only_on_their_own_disk(tmp_path, monkeypatch):
    store = Store(tmp_path / "cache", 1e6, True)
    shelf = store.shelf("a")
    store.spare(10**18, tmp_path / "runs" / "new")
    assert store.free() < 0
    monkeypatch.setattr(store_module, "_disk", str)
    store.spare(10**18, tmp_path / "runs" / "new")
    shelf.put({"key": entry(1)})
    assert shelf.has("key")


def test_a_failed_write_stops_the_run_only_if_the_cache_was_asked_for(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Shards, "append", full)
    Store(tmp_path, 1e6, False).shelf("a").put({"key": entry(1)})
    assert "cannot be written" in caplog.text
    with pytest.raises(InputError, match=r"cache\.dir: cannot write"):
        Store(tmp_path, 1e6, True).shelf("a").put({"key": entry(1)})
