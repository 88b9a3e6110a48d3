"""What a run does with its rows: listing, stopping, mapping, holding out and indexing."""

import json
import logging

import pytest
from pyarrow import Table, parquet

import stillhouse
from stillhouse import InputError
from stillhouse.config.loading import load_recipe
from stillhouse.data.example import group_of
from stillhouse.training.build import indexed, resolve_run
from tests import tiny

LONG = {"question": "x" * 80, "answer": "y"}


def listed(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_unusable_and_cut_rows_are_listed(recipe, tmp_path, caplog):
    path = tiny.write_rows(recipe["data.train"], [*tiny.sums(9), LONG, {"question": "a", "answer": "y" * 80}])
    with open(path, "a") as file:  # noqa: PTH123
        file.write("{broken\n")
    tiny.run(recipe, tmp_path / "run", data__max_length=48)
    assert [(row["file"], row["line"]) for row in listed(tmp_path / "run" / "skipped.jsonl")] == [
        (path, 10),
        (path, 12),
    ]
    assert [row["line"] for row in listed(tmp_path / "run" / "cut.jsonl")] == [11]
    assert "2 of 12 rows are unusable" in caplog.text
    assert "1 of 12 rows were cut" in caplog.text


@pytest.mark.parametrize(("good", "message"), [(0, "No row is left"), (3, "Raise data.max_length")])
def test_too_many_unusable_rows_stop_the_run_which_can_then_be_mended(recipe, tmp_path, good, message):
    tiny.write_rows(recipe["data.train"], [LONG, *tiny.sums(good)])
    with pytest.raises(InputError, match=f"(?s)line 1: its prompt leaves no room.*{message}"):
        tiny.run(recipe, tmp_path / "run", data__max_length=48)
    assert len(listed(tmp_path / "run" / "skipped.jsonl")) == 1
    assert tiny.run(recipe, tmp_path / "run").steps == 1


def test_a_column_mapping(student, tmp_path):
    plain = stillhouse.evaluate(student, tiny.write_rows(tmp_path / "a.jsonl", [{"question": "null", "answer": "007"}]))
    (tmp_path / "b.csv").write_text("Query,Reply,instruction,output\nnull,007,not,this\n")
    mapping = {"data.columns": {"prompt": "Query", "completion": "reply"}}
    assert stillhouse.evaluate(student, tmp_path / "b.csv", mapping) == plain


@pytest.mark.parametrize(("mapping", "message"), [({"prompt": "qeury"}, "qeury"), ({"promt": "query"}, "promt")])
def test_a_wrong_column_mapping_is_refused(student, tmp_path, mapping, message):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"query": "a", "text": "b"}])
    with pytest.raises(InputError, match=message):
        stillhouse.evaluate(student, rows, {"data.columns": mapping})


def test_a_token_that_a_model_lacks_is_listed(student, tmp_path):
    rows = tiny.write_rows(tmp_path / "ids.jsonl", [{"input_ids": [5, 6, 7]}] * 5 + [{"input_ids": [5, 259]}])
    metrics = stillhouse.evaluate(student, rows)
    assert (metrics["examples"], metrics["tokens"], metrics["skipped"]) == (5, 10, 1)


def test_rows_are_held_out_by_content(recipe, tmp_path):
    """Every question occurs three times: all three go to one side, whatever the order of the file."""
    rows, scores = tiny.sums(20) * 3, []
    for name, order in {"forward": rows, "backward": rows[::-1]}.items():
        path = tiny.write_rows(tmp_path / f"{name}.jsonl", order)
        result = tiny.run(recipe, tmp_path / name, data__train=path, data__validation_share=0.22)
        scores.append(result.before["held_out"])
        total = sum(len(row["answer"]) + 1 for row in rows)
        assert sum(row["tokens"] for row in tiny.metrics(result.output)) + scores[-1]["tokens"] == total
    assert scores[0] == pytest.approx(scores[1])
    assert scores[0]["examples"] == 15


def test_the_index_is_reused_only_while_it_is_right(tmp_path, caplog):
    model, rows = tiny.save(tmp_path / "model"), tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(3))

    def indexes(**changes):
        caplog.clear()
        with caplog.at_level(logging.INFO, "stillhouse"):
            stillhouse.evaluate(model, rows, {"cache.dir": str(tmp_path / "cache")} | changes)
        return "Indexing" in caplog.text

    assert [indexes(), indexes(), indexes(**{"cache.enabled": False})] == [True, False, True]
    for file in (tmp_path / "cache").rglob("examples.bin"):
        file.write_bytes(b"cut")
    assert indexes()
    assert indexes(**{"data.max_length": 100})
    tiny.write_rows(rows, tiny.sums(3, start=1))
    assert indexes()
    tiny.save(model, words=tiny.tokenizer("!" + tiny.CHATML))
    assert [indexes(), indexes()] == [True, False]


@pytest.mark.parametrize(
    ("row", "mapping", "meant"),
    [
        ({"instruction": "a", "output": "old", "new": "b"}, {"response": "new"}, {"question": "a", "answer": "b"}),
        ({"prompt": "a", "messages": [], "new": "b"}, {"completion": "new"}, {"question": "a", "answer": "b"}),
        ({"input": "x", "output": "y", "body": "abc"}, {"text": "body"}, {"text": "abc"}),
        ({"q": "a", "input": "x", "r": "b"}, {"prompt": "q", "completion": "r"}, {"question": "a", "answer": "b"}),
    ],
)
def test_a_mapped_column_wins_over_its_rivals(student, tmp_path, row, mapping, meant):
    mapped = stillhouse.evaluate(student, tiny.write_rows(tmp_path / "a.jsonl", [row]), {"data.columns": mapping})
    assert mapped == stillhouse.evaluate(student, tiny.write_rows(tmp_path / "b.jsonl", [meant]))


def test_tool_calls_in_parquet_keep_their_own_arguments(student, tmp_path):
    calls = [{"tool_calls": [{"name": "f", "arguments": arguments}]} for arguments in ({"city": "Oslo"}, {"a": 1})]
    rows = [{"messages": [{"role": "user", "content": "?"}, {"role": "assistant"} | call]} for call in calls]
    parquet.write_table(Table.from_pylist(rows), tmp_path / "a.parquet")
    plain = stillhouse.evaluate(student, tiny.write_rows(tmp_path / "a.jsonl", rows))
    assert stillhouse.evaluate(student, tmp_path / "a.parquet") == plain


def test_tool_arguments_keep_their_types_when_these_differ_by_row(recipe, tmp_path):
    calls = [{"name": "f", "arguments": {"x": value}} for value in (1, "007", 1.5, True, None, [1])]
    asked = {"role": "user", "content": "?"}
    rows = [{"messages": [asked, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    tiny.write_rows(recipe["data.train"], rows)
    with indexed(resolve_run(load_recipe(recipe | {"output": tmp_path / "run"}))) as splits:
        texts = [tiny.tokenizer().decode(splits.train[number].tokens) for number in range(len(rows))]
    for call, text in zip(calls, texts, strict=True):
        assert json.dumps(call) in text


def test_one_common_opening_is_not_held_out(recipe, tmp_path):
    """Its hash is the lowest of all, so it would go first."""
    opening = min((f"Hello {n}" for n in range(5000)), key=group_of)
    tiny.write_rows(recipe["data.train"], tiny.sums(8) + [{"question": opening, "answer": "a"}] * 12)
    assert tiny.run(recipe, tmp_path / "run", data__validation_share=0.1).before["held_out"]["examples"] == 2
