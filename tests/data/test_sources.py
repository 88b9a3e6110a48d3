"""What a recipe names resolves to the right files, and never to a mixture of splits or, by mistake, to the hub."""

import gzip
import hashlib
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest

from stillhouse.data.sources import is_local, open_source
from stillhouse.errors import InputError


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    """Each test runs in an empty folder, with a stand-in for the package that reaches the hub."""
    monkeypatch.chdir(tmp_path)
    module = mock.Mock(__spec__=ModuleSpec("datasets", None))
    monkeypatch.setitem(sys.modules, "datasets", module)
    return module


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": path.name}))


def save_to_disk(folder, shards):
    Path(folder).mkdir(parents=True)
    for name in [*shards, "cache-1.arrow"]:
        table = pa.table({"text": [f"{folder}/{name}"]})
        with pa.ipc.new_stream(f"{folder}/{name}", table.schema) as writer:
            writer.write_table(table)
    Path(folder, "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    Path(folder, "dataset_info.json").write_text("{}")


def texts(spec, split="train"):
    return [record.fields["text"] for record in open_source(spec, "data.train", split).records()]


def test_a_record_names_its_file_absolutely():
    write("d/a.jsonl")
    source = open_source("d/a.jsonl", "data.train")
    assert source.name == "d/a.jsonl" and is_local("d/a.jsonl")
    assert [record.file for record in source.records()] == [str(Path.cwd() / "d/a.jsonl")]


def test_a_folder_is_read_in_order_without_what_is_not_data():
    write("d/p10.jsonl", "d/p2.jsonl", "d/z/é 1.json", "d/README.md", "d/LICENSE.txt", "d/.a.jsonl", "d/.b/c.jsonl")
    write("d/license_plates.jsonl")
    Path("d/z/loop").symlink_to("..")
    assert texts("d") == ["license_plates.jsonl", "p2.jsonl", "p10.jsonl", "é 1.json"]


def test_literal_brackets_win_over_a_glob():
    write("a[1].jsonl", "a1.jsonl", "set [v2]/b.jsonl")
    assert texts("a[1].jsonl") == ["a[1].jsonl"]
    assert texts("a[0-9].jsonl") == ["a1.jsonl"]
    assert texts("set [v2]/*") == texts("**/b.jsonl") == ["b.jsonl"]


@pytest.mark.parametrize("spec", ["d", "d/**/*.jsonl"])
@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("qaTrain.jsonl", "qa_dev.jsonl", "testset.jsonl"),
        ("train/a.jsonl", "val/b.jsonl", "test/train-times.jsonl"),
    ],
)
def test_splits_are_picked(spec, names):
    write(*(f"d/{name}" for name in names))
    assert texts(spec) == [Path(names[0]).name]
    assert texts(spec, "validation") == [Path(names[1]).name]


@pytest.mark.parametrize(
    ("names", "spec", "split", "message"),
    [
        (["d/data.jsonl", "d/test.jsonl"], "d", "train", "data.jsonl, test.jsonl"),
        (["d/train.jsonl", "d/test.jsonl"], "d", "validation", "no validation split"),
        (["d/train.jsonl"], "d", "validation", "no validation split"),
        (["d/a.jsonl", "d/a.csv"], "d", "train", "mixes formats"),
        (["d/README.md"], "d", "train", "no data file"),
        (["d/a.jsonl"], "d/*.csv", "train", "no data file matches"),
        (["a.docx"], "a.docx", "train", "no known format"),
        ([], "", "train", "empty"),
        ([], "https://example.invalid/a.jsonl", "train", "is an address"),
    ],
)
def test_what_cannot_be_resolved_fails_on_opening(names, spec, split, message):
    write(*names)
    with pytest.raises(InputError, match=f"^data.key.*{message}"):
        open_source(spec, "data.key", split)


@pytest.mark.parametrize("spec", ["data/trian.jsonl", "data/train", "dta/train.jsonl", "dta/train", "Data/Train.jsonl"])
def test_a_mistyped_path_gets_the_nearest_name_and_stays_off_the_hub(spec):
    write("data/train.jsonl")
    assert is_local(spec)
    with pytest.raises(InputError, match=r"no such file.*Did you mean .*/data/train.jsonl\?"):
        open_source(spec, "data.train")


def test_saved_data_sets():
    save_to_disk("d/train", ["b.arrow", "a.arrow"])
    save_to_disk("d/validation", ["a.arrow"])
    Path("d/dataset_dict.json").write_text('{"splits": ["train", "validation"]}')
    assert texts("d") == texts("d/train") == ["d/train/b.arrow", "d/train/a.arrow"]
    assert texts("d", "validation") == ["d/validation/a.arrow"]


@pytest.mark.parametrize(
    ("name", "stored"),
    {
        "a.jsonl": "json_rows",
        "a.csv": "delimited",
        "a.arrow": "columnar",
        "a.md": "plain_text",
        "a.fa": "fasta",
    }.items(),
)
def test_a_fingerprint_is_that_of_the_first_release(name, stored):
    Path(name).write_bytes(b"x")
    expected = hashlib.sha256(f"{stored}:{hashlib.sha256(b'x').hexdigest()}".encode()).hexdigest()
    assert open_source(name, "data.train").fingerprint() == expected


def test_the_fingerprint_follows_the_content_alone():
    content = b'{"text": "a"}'
    same = {"a.jsonl": content, "b.json": content, "c.jsonl.gz": gzip.compress(content)}
    other = {"d.jsonl": b'{"text": "b"}', "e.txt": content}
    prints = {}
    for name, data in (same | other).items():
        Path(name).write_bytes(data)
        prints[name] = open_source(name, "data.train").fingerprint()
    assert len({prints[name] for name in same}) == 1
    assert len(set(prints.values())) == 3


@pytest.mark.parametrize(
    ("spec", "config", "split"), [("owner/name", None, "validation"), ("owner/name:main@test[:5]", "main", "test[:5]")]
)
def test_a_hub_data_set_is_loaded_late_and_once(datasets, spec, config, split):
    dataset = datasets.load_dataset.return_value
    dataset.with_format("arrow").iter.return_value = [pa.table({"Text": ["a", "b"]})]
    dataset.cache_files = [{"filename": "cache.arrow"}]
    source = open_source(spec, "data.validation", "validation")
    assert not is_local(spec) and not datasets.load_dataset.called
    assert [record.fields for record in source.records()] == [{"text": "a"}, {"text": "b"}]
    Path("cache.arrow").write_text("old")
    before = source.fingerprint()
    Path("cache.arrow").write_text("new")
    assert source.fingerprint() != before
    datasets.load_dataset.assert_called_once_with("owner/name", config, split=split)


def test_hub_failures_give_the_remedy(datasets, monkeypatch):
    datasets.load_dataset.side_effect = ConnectionError("offline")
    with pytest.raises(InputError, match=r"(?s)data.train: owner/name.*offline.*hf auth login"):
        texts("owner/name")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"stillhouse\[datasets\]"):
        open_source("owner/name", "data.train")
