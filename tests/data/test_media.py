import shutil

import pytest

from stillhouse.data.media import MediaSource, fetch, find, reference
from stillhouse.data.records import UnusableRow
from stillhouse.data.sources import open_source
from tests import tiny


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "set" / "clips" / "é.bin"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"one")
    return path


def test_a_path_is_found_from_the_manifest_however_it_is_spelt(file):
    manifest = str(file.parents[1] / "rows.csv")
    for cell in (
        "clips/é.bin",
        " .\\clips\\e\u0301.bin ",
        f"file://{file}",
        file.as_uri(),
        {"bytes": None, "path": str(file)},
    ):
        assert find(cell, manifest) == file
    assert find("é.bin", manifest, ["clips"]) == file
    with pytest.raises(UnusableRow, match="missing"):
        find("é.bin", manifest)


def test_an_address_is_named_without_its_login_and_query():
    with pytest.raises(UnusableRow, match=r"^https://example.invalid/a.wav is an address"):
        find("https://me:pw@example.invalid/a.wav?s=made-up", "rows.csv")


def test_a_reference_survives_a_move_and_changes_with_the_content(file, tmp_path):
    stored = reference(file, str(tmp_path / "set" / "rows.csv"))
    moved = str(shutil.move(tmp_path / "set", tmp_path / "moved") / "rows.csv")
    assert reference(fetch(stored, moved), moved) == stored
    fetch(stored, moved).write_bytes(b"two")
    assert reference(fetch(stored, moved), moved) != stored
    assert fetch(reference(find({"bytes": b"\0\xff", "path": "x"}, moved), moved), moved) == b"\0\xff"


def test_the_fingerprint_covers_named_files_at_any_depth(file):
    rows = tiny.write_rows(
        file.parent / "rows.jsonl", [{"frames": [{"path": "é.bin"}, "late.bin"], "note": "other.bin"}]
    )
    source = MediaSource(open_source(rows, "data.train"), ["Frames"])
    seen = [source.fingerprint()]
    for name in ("other.bin", "late.bin", "é.bin"):
        (file.parent / name).write_bytes(b"three")
        seen.append(source.fingerprint())
    assert seen[0] == seen[1]
    assert len(set(seen)) == 3
