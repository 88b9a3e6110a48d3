import errno
from pathlib import Path

import pytest
import torch

from stillhouse import InputError
from stillhouse.caching import store as store_module
from stillhouse.caching.store import Store


def entry(value, size=2500):
    return {"hidden": torch.full((size,), float(value)), "flag": torch.tensor([True])}


def used(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def test_another_run_reads_what_was_put(tmp_path):
    kept = {"half": torch.randn(3, 5).bfloat16().T, "empty": torch.zeros(0, dtype=torch.long)}
    Store(tmp_path, 1e6, True).shelf("a").put({"key": kept})
    torch.testing.assert_close(Store(tmp_path, 1e6, True).shelf("a").get("key"), kept, rtol=0, atol=0)
    assert Store(tmp_path, 1e6, True).shelf("b").get("key") is None


def test_entries_of_one_pass_count_only_together(tmp_path, monkeypatch):
    shelf, replace = Store(tmp_path, 1e6, True).shelf("a"), Path.replace

    def dying(path, target):
        if target.stem == "third":
            raise KeyboardInterrupt
        replace(path, target)

    entries = {"first": entry(1), "second": entry(2), "third": entry(3)}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        shelf.put(entries)
    assert shelf.has("first") and [shelf.get(key) for key in entries] == [None] * 3
    shelf.put(entries)
    assert [shelf.get(key)["hidden"][0] for key in entries] == [1, 2, 3]


@pytest.mark.parametrize("damage", [lambda data: data[:-50], lambda data: data[:-500] + bytes(500), lambda data: b""])
def test_a_damaged_entry_is_a_miss(tmp_path, damage, caplog):
    shelf = Store(tmp_path, 1e6, True).shelf("a")
    shelf.put({"key": entry(1)})
    [path] = tmp_path.rglob("*.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    assert shelf.get("key") is None
    assert "damaged" in caplog.text and not path.exists()


def test_the_longest_unused_shelf_makes_room_but_none_that_a_run_holds(tmp_path, caplog):
    stores = {name: Store(tmp_path, 35_000, True) for name in ("held", "old", "recent", "new")}
    shelves = {}
    for name, store in stores.items():
        shelves[name] = store.shelf(name)
        shelves[name].put({"key": entry(1)})
        if name in ("old", "recent"):
            store.close()
    assert [name for name, shelf in shelves.items() if shelf.get("key")] == ["held", "recent", "new"]
    for number in range(5):
        shelves["new"].put({f"more{number}": entry(number)})
    assert shelves["held"].get("key") and 30_000 < used(tmp_path) <= 35_000
    assert caplog.text.count("has reached cache.max_gb") == 1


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

    monkeypatch.setattr(store_module, "save_file", full)
    Store(tmp_path, 1e6, False).shelf("a").put({"key": entry(1)})
    assert "cannot be written" in caplog.text
    with pytest.raises(InputError, match=r"cache\.dir: cannot write"):
        Store(tmp_path, 1e6, True).shelf("a").put({"key": entry(1)})
