import json
import math

import pytest
from filelock import FileLock
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.cli import app
from stillhouse.data.readers import plain_text
from stillhouse.tasks.text.labelling import TextLabeller
from tests import tiny

TAUGHT = {"a": "one two", "b": "three", "loop": "x y x y x y x y x y", "long": "abcdefghijklmnopqrstuvwxyz"}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def said(path):
    return [(row["messages"][-2]["content"], row["messages"][-1]["content"]) for row in read(path)]


@pytest.fixture(scope="module")
def fine_tuned(student, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    rows = tiny.write_rows(folder / "rows.jsonl", [{"prompt": ask, "completion": say} for ask, say in TAUGHT.items()])
    keys = {"model.name": student, "data.train": rows, "data.validation_share": 0, "train.batch_size": 4}
    return tiny.run(keys | {"optim.lr": 1e-2, "train.max_steps": 200, "engine.device": "cpu"}, folder / "run").model


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("a\n\nb\r\nloop\nlong")
    return tmp_path / "prompts.txt"


def test_every_row_is_kept_or_listed_and_new_filters_need_no_new_answers(fine_tuned, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "PIECE_SIZE", 3)
    output = tmp_path / "out" / "labels.jsonl"
    metrics = stillhouse.label(fine_tuned, prompts, output=output, max_new_tokens=22)
    assert said(output) == [("a", "one two"), ("b", "three")]
    assert metrics["rejected"] == {"repetition": 1, "cut_off": 1}
    rejected = read(tmp_path / "out" / "labels.jsonl.rejected")
    assert [(row["line"], row["filter"]) for row in rejected] == [(4, "repetition"), (5, "cut_off")]
    assert rejected[1]["row"]["messages"][-1]["content"] == TAUGHT["long"][:22]

    notes = [row["labelled"] for row in read(output)]
    assert notes[0]["model"] == str(fine_tuned)
    scored = stillhouse.evaluate(fine_tuned, output.parent)  # the folder's other files are not taken for data
    assert (scored["examples"], scored["exact_match"]) == (2, 1)
    first = stillhouse.evaluate(fine_tuned, tiny.write_rows(tmp_path / "first.jsonl", read(output)[:1]))
    assert notes[0]["confidence"] == pytest.approx(math.exp(-first["loss"]), abs=1e-4)

    monkeypatch.setattr(TextLabeller, "answer_all", None)
    assert stillhouse.label(fine_tuned, prompts, output=output, max_new_tokens=22, max_repetition=1)["kept"] == 3
    with pytest.raises(StillhouseError, match=r"Every row was rejected \(confidence 2"):
        stillhouse.label(fine_tuned, prompts, output=output, max_new_tokens=22, min_confidence=1)


def test_layouts_references_and_other_fields(fine_tuned, tmp_path):
    turns = [("human", "a"), ("gpt", "theirs"), ("human", "b")]
    rows = [
        {"instruction": "a", "input": "", "output": "One, two!", "id": 7},
        {"question": "a", "answer": "one three"},
        {"text": "b"},
        {"prompt": [{"role": "user", "content": "b"}], "completion": None},
        {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]},
        {"prompt": " "},
        {"prompt": "b" * 100},
    ]
    data, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "labels.jsonl"
    metrics = stillhouse.label(fine_tuned, data, {"data.max_length": 90}, output=output, max_wer=0.4, max_new_tokens=30)
    kept, rejected = read(output), {row["line"]: row for row in read(tmp_path / "labels.jsonl.rejected")}
    assert said(output)[:3] == [("a", "one two"), ("b", "three"), ("b", "three")]
    assert (kept[0]["id"], kept[0]["labelled"]["reference"], kept[0]["labelled"]["wer"]) == (7, "One, two!", 0)
    assert metrics["wer"] == 1 / 4
    assert [rejected[line]["filter"] for line in (2, 6, 7)] == ["wer", "unusable", "unusable"]
    chat = rejected[5]["row"] if 5 in rejected else kept[3]
    assert [turn.get("weight") for turn in chat["messages"]] == [None, 0, None, None]
    assert len(kept) + len(rejected) == len(rows)

    (tmp_path / "rows.csv").write_text("Ask;n\nb;1\n")
    with pytest.raises(InputError, match=r"set data\.columns\.prompt"):
        stillhouse.label(fine_tuned, tmp_path / "rows.csv", output=tmp_path / "csv.jsonl")
    stillhouse.label(fine_tuned, tmp_path / "rows.csv", ["data.columns.prompt=Ask"], output=tmp_path / "csv.jsonl")
    assert said(tmp_path / "csv.jsonl") == [("b", "three")]


def test_a_stopped_run_goes_on_to_the_same_file(fine_tuned, prompts, tmp_path, monkeypatch):
    keys, output, asked, answer = {"train.batch_size": 1}, tmp_path / "labels.jsonl", [], TextLabeller.answer_all
    stillhouse.label(fine_tuned, prompts, keys, output=tmp_path / "whole.jsonl")

    def watched(self, model, questions, size):
        for answers in answer(self, model, questions, size):
            asked.extend(questions[number].record.line for number in answers)
            if len(asked) == 3:
                raise KeyboardInterrupt
            yield answers

    monkeypatch.setattr(TextLabeller, "answer_all", watched)
    with pytest.raises(KeyboardInterrupt):
        stillhouse.label(fine_tuned, prompts, keys, output=output)
    assert not output.exists()
    journal = tmp_path / "labels.jsonl.journal"
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill in the middle of a write leaves it
    stillhouse.label(fine_tuned, prompts.rename(tmp_path / "moved.txt"), keys, output=output)
    assert asked == [4, 5, 1, 5, 1, 3]
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


def test_nothing_is_mixed_or_overwritten(fine_tuned, student, prompts, tmp_path):
    output = tmp_path / "labels.jsonl"
    stillhouse.label(fine_tuned, prompts, output=output)
    before, other = output.read_bytes(), tiny.write_rows(tmp_path / "other.jsonl", tiny.sums(3))
    for model, data, options, message in [
        (student, prompts, {}, "begun with another model"),
        (fine_tuned, prompts, {"max_new_tokens": 9}, "--max-new-tokens: 512, now 9"),
        (fine_tuned, prompts, {"prompt": "Be brief."}, "--prompt"),
        (fine_tuned, prompts, {"overrides": ["data.max_length=50"]}, "data.max_length"),
        (fine_tuned, prompts, {"overrides": ["optim.lr=1"]}, "optim.lr does not apply"),
        (fine_tuned, other, {}, "begun with other data"),
        (fine_tuned, tmp_path / "*.jsonl", {}, "among the files of DATA"),
        (fine_tuned, prompts, {"output": other}, "exists, and has no journal"),
        (fine_tuned, prompts, {"output": tmp_path / "labels.csv"}, "with .jsonl"),
        (fine_tuned, prompts, {"max_wer": 0.1}, "no row of DATA has a reference"),
        (fine_tuned, prompts, {"max_wer": 10}, "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            stillhouse.label(model, data, **{"output": output} | options)
    assert not list(tmp_path.glob(".*"))
    with FileLock(tmp_path / ".labels.jsonl.lock"), pytest.raises(InputError, match="another process"):
        stillhouse.label(fine_tuned, prompts, output=output)
    assert output.read_bytes() == before
    output.write_bytes(before.replace(b"three", b"mended"))
    with pytest.raises(InputError, match="has been edited"):
        stillhouse.label(fine_tuned, prompts, output=output)


def test_the_command(fine_tuned, prompts, tmp_path):
    words = ["label", fine_tuned, prompts, "--output", tmp_path / "labels.jsonl", "train.batch_size=2", "--json"]
    done = CliRunner().invoke(app, [*map(str, words), "--max-new-tokens", "22"])
    assert json.loads(done.stdout)["rejected"] == {"repetition": 1, "cut_off": 1}
    shown = CliRunner().invoke(app, ["eval", str(fine_tuned), str(tmp_path / "labels.jsonl")]).stdout
    assert "samples:\n  reference: one two\n  reply: one two\n" in shown
