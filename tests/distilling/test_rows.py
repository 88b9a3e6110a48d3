"""The sets that `distill` holds out, and what their rows still say."""

import re

import pytest

import stillhouse
from stillhouse.distilling.job import Job
from stillhouse.distilling.plan import Plan
from stillhouse.distilling.rows import read_sets
from tests import tiny
from tests.tasks.heads import tiny_heads


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_heads.save_encoder(tmp_path_factory.mktemp("bert"))


def test_columns_of_any_name_last_until_the_verdict(bert, tmp_path):
    rows = [{"ticket": text, "queue": topic} for text, topic in tiny_heads.texts(30)]
    verdict = stillhouse.distill(bert, rows, {"train.max_steps": 1}, output=tmp_path / "job", student=bert)
    assert verdict["metric"] == "accuracy"
    assert {*stillhouse.predict(tmp_path / "job", rows)} <= {*tiny_heads.TOPICS}


def test_numbers_take_the_names_that_datasets_stored(bert, tmp_path):
    library, names = pytest.importorskip("datasets"), ["z", "y", "x"]
    table = library.Dataset.from_list([{"text": f"row {n}", "label": n % 3 if n else -1} for n in range(30)])
    table.cast_column("label", library.ClassLabel(names=names)).to_parquet(data := tmp_path / "rows.parquet")
    test = tiny.write_rows(tmp_path / "test.jsonl", [{"text": f"row {n}", "label": n % 3} for n in range(30, 36)])
    sets = read_sets(Job(bert, str(data), {}, test=test))
    assert [row.fields["text"] for row in sets.inputs] == ["row 0"]
    for row in sets.given + sets.validation + sets.test:
        assert row.fields["label"] == names[int(row.fields["text"].split()[1]) % 3]


def test_with_groups_a_copy_of_a_test_input_still_leaves_training(bert, tmp_path):
    rows = [{"text": f"row {n}", "label": "ab"[n % 2], "customer": f"c{n // 4}"} for n in range(120)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    inputs = tiny.write_rows(tmp_path / "inputs.jsonl", [{"text": row["text"]} for row in rows])
    sets = read_sets(Job(bert, data, {"data.group_by": ["customer"]}, inputs=inputs))
    assert sets.inputs
    for column in ("text", "customer"):
        held = {row.fields[column] for row in sets.test + sets.validation}
        assert not held & {row.fields.get(column) for row in sets.given + sets.inputs}


def test_test_rows_without_an_answer_are_counted(bert, tmp_path, caplog):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny_heads.classes(30))
    test = tiny.write_rows(tmp_path / "test.jsonl", [{"text": "one", "label": "animal"}, {"text": "two", "label": ""}])
    assert len(read_sets(Job(bert, data, {}, test=test)).test) == 1
    assert "1 of the 2 test rows have no answer" in caplog.text


@pytest.mark.parametrize("head", [True, False])
def test_no_row_that_the_teacher_is_shown_is_held_out(bert, student, tmp_path, caplog, head):
    rows = [{"text": f"row {n}", "label": "ab"[n % 2]} for n in range(40)]
    data, shown = tiny.write_rows(tmp_path / "rows.jsonl", rows), tiny.write_rows(tmp_path / "shown.jsonl", rows[:30])
    options = {"student": bert if head else student, "choices": ["a", "b"], "examples": shown}

    def sets(**more):
        return read_sets(Job("big", data, {"teacher.url": "http://localhost/v1"}, **options, **more))

    drawn = sets()
    assert all(re.search(r"row 3\d", str(row.fields)) for row in drawn.test + drawn.validation)
    assert len(sets(test=tiny.write_rows(tmp_path / "test.jsonl", rows[28:33])).test) == 3
    assert "2 test rows are among --examples" in caplog.text


def test_a_label_that_only_test_rows_have_chooses_nothing(bert, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny_heads.classes(30))
    test = tiny.write_rows(tmp_path / "test.jsonl", [{"text": "one", "label": "animal"}, {"text": "2", "label": "new"}])
    served = Job("big", data, {"teacher.url": "http://localhost/v1"}, student=bert, test=test)
    assert Plan(served, read_sets(served)).job.choices == sorted(tiny_heads.TOPICS)
    keys = {"model.name": bert, "data.train": data, "train.max_steps": 1}
    local = Job(teacher := str(tiny.run(keys, tmp_path / "run").model), data, {}, test=test)
    assert not Plan(local, read_sets(local)).must_tune
    other = Job(teacher, data, {}, test=tiny.write_rows(tmp_path / "other.jsonl", [{"text": "2", "label": "new"}]))
    with pytest.raises(stillhouse.InputError, match="labels such as 'new'"):
        Plan(other, read_sets(other))


def test_a_folders_own_test_rows_are_taken_and_replaced_ones_are_named(bert, tmp_path, caplog):
    for number in range(24):
        folder = tmp_path / "data" / ("train" if number < 21 else "test") / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"row {number}")
    sets = read_sets(Job(bert, str(tmp_path / "data"), {}))
    assert sorted(row.fields["text"] for row in sets.test) == ["row 21", "row 22", "row 23"]
    test = tiny.write_rows(tmp_path / "other.jsonl", [{"text": "other", "label": "a"}])
    read_sets(Job(bert, str(tmp_path / "data"), {}, test=test))
    assert "test is not read" in caplog.text
    rows = [{"text": f"row {n}", "label": "ab"[n % 2], "split": "train" if n > 2 else "test"} for n in range(24)]
    read_sets(Job(bert, tiny.write_rows(tmp_path / "rows.jsonl", rows), {}, test=test))
    assert "3 rows are marked as test rows" in caplog.text


def test_a_text_models_test_folder_may_name_its_files_for_the_split(student, tmp_path):
    for name, rows in {"train": tiny.sums(20), "test": [{"prompt": "held", "completion": "out"}]}.items():
        (tmp_path / name).mkdir()
        tiny.write_rows(tmp_path / name / f"{name}-0.jsonl", rows)
    assert [row.fields["prompt"] for row in read_sets(Job(student, str(tmp_path), {})).test] == ["held"]
