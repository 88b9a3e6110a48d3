"""What `predict` and `eval` print and write for a head."""

import csv
import json

import pytest
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from tests import tiny
from tests.tasks.heads.tiny_heads import classes


def call(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_predict_writes_a_files_rows_with_their_answers(run, tmp_path):
    model = run(classes(9), train__max_steps=1).output
    (rows := tmp_path / "new.csv").write_text("id,Utterance,label\n007,=cat(),old\n-8,we saw Rome,\n")
    printed = [json.loads(line) for line in call("predict", model, rows, "--json").splitlines()]
    assert [printed[0][name] for name in ("input", "id", "utterance")] == [f"{rows}:2", "007", "=cat()"]
    assert [row["given_label"] for row in printed] == ["old", None]
    assert all(row["label"] == max(row["probabilities"], key=row["probabilities"].get) for row in printed)

    call("predict", model, rows, "--output", tmp_path / "answers.jsonl")
    assert list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines())) == printed
    call("predict", model, rows, "--output", tmp_path / "answers.csv")
    table = list(csv.DictReader((tmp_path / "answers.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["id"], row["utterance"]) for row in table] == [("007", "'=cat()"), ("-8", "we saw Rome")]
    assert float(table[1]["probabilities.place"]) == printed[1]["probabilities"]["place"]

    for name, message in {"new.csv": "exists already", "answers.txt": "csv or .jsonl"}.items():
        with pytest.raises(InputError, match=message):
            call("predict", model, rows, "--output", tmp_path / name)


def test_eval_gives_a_score_with_its_interval_and_baseline_on_one_line(run, tmp_path):
    lines = call("eval", run(classes(9), train__max_steps=1).output, tmp_path / "run.jsonl").splitlines()
    assert next(line for line in lines if line.startswith("accuracy:")).endswith("; baseline 0.3333)")
    assert next(line for line in lines if line.startswith("per_class.place:")).endswith("support 3")


def test_the_columns_that_were_named_in_training_need_not_be_named_again(run, tmp_path):
    rows = [{"title": "of", "note": row["text"], "kind": row["label"], "label": "x"} for row in classes(9)]
    model = run(rows, train__max_steps=1, data__columns={"text": "note", "label": "kind"}).output
    plain = tiny.write_rows(tmp_path / "plain.jsonl", classes(9))
    assert stillhouse.evaluate(model, tmp_path / "run.jsonl")["loss"] == stillhouse.evaluate(model, plain)["loss"]
    assert stillhouse.predict(model, str(tmp_path / "run.jsonl")) == stillhouse.predict(model, plain)
