import logging

import pytest

from stillhouse import InputError
from stillhouse.config.loading import load_recipe
from stillhouse.training.build import indexed, resolve_run
from tests import tiny

DRIVES = [row | {"drive": n % 8} for n, row in enumerate(tiny.sums(40))]


def held_out_drives(recipe, rows):
    with indexed(resolve_run(load_recipe(recipe))) as splits:
        splits.hold_out(0.25)
        return [
            [rows[one[n].line - 1]["drive"] for n in range(len(one))]
            for one in (splits.train, *splits.validation.values())
        ]


def test_no_group_is_on_both_sides(recipe, tmp_path):
    recipe["data.train"] = tiny.write_rows(tmp_path / "drives.jsonl", DRIVES)
    train, held = held_out_drives(recipe, DRIVES)
    assert set(train) & set(held)
    train, held = held_out_drives(recipe | {"data.group_by": "Drive"}, DRIVES)
    assert (len(train), len(held), set(train) & set(held)) == (30, 10, set())


def test_a_group_may_be_spelt_as_a_number_or_text_and_in_one_of_several_fields(recipe, tmp_path):
    spellings = [("drive", int), ("drive", float), ("clip", str)]
    rows = [tiny.sums(1, n)[0] | {spellings[n % 3][0]: spellings[n % 3][1](n % 8)} for n in range(40)]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "drives.jsonl", rows), "data.group_by": "drive,clip"}
    train, held = held_out_drives(recipe, DRIVES)
    assert (len(held), set(train) & set(held)) == (10, set())


def test_a_field_that_no_row_has_is_refused(recipe, tmp_path):
    with pytest.raises(InputError, match="no training row has the field video"):
        tiny.run(recipe, tmp_path / "run", data__group_by="video")


def test_named_validation_that_shares_a_group_and_rows_without_one_are_pointed_out(recipe, tmp_path, caplog):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "a.jsonl", DRIVES[:4] + tiny.sums(2)), "data.group_by": "drive"}
    recipe |= {"data.validation": tiny.write_rows(tmp_path / "b.jsonl", DRIVES[4:9])}
    with caplog.at_level(logging.WARNING), indexed(resolve_run(load_recipe(recipe))):
        assert "data.train: 2 rows have no drive" in caplog.text
        assert "1 examples of 'validation' share their drive" in caplog.text
        assert "b.jsonl, line 5" in caplog.text


def test_a_few_stray_rows_are_not_the_whole_held_out_set(recipe, tmp_path):
    rows = [row | {"drive": n // 20} for n, row in enumerate(tiny.sums(61))]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "drives.jsonl", rows), "data.group_by": "drive"}
    assert [len(side) for side in held_out_drives(recipe, rows)] == [40, 21]


@pytest.mark.parametrize(("fields", "groups"), [("video", 2), ("clip,video", 1)])
def test_a_file_is_one_group_however_it_is_spelt(recipe, tmp_path, fields, groups):
    names = [{"video": name} for name in ("v.mp4", "./v.mp4", str(tmp_path / "v.mp4"))] + [{"clip": "v"}]
    rows = [row | name for row, name in zip(tiny.sums(4), names, strict=True)]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "clips.jsonl", rows), "data.group_by": fields}
    with indexed(resolve_run(load_recipe(recipe))) as splits:
        assert len(set(splits.train.column("group"))) == groups
