"""What a trained model is like to use: `load`, `predict`, its card, and `report --json`."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from stillhouse.commands.use import recipe_for
from stillhouse.exporting.gguf import Gguf
from stillhouse.exporting.modelfile import go_template
from stillhouse.tasks.text import predicting
from stillhouse.training.build import resolve_run
from tests import tiny, tiny_rna
from tests.tasks.heads import tiny_heads

ROWS = [{"ask": "one", "say": "uno"}, {"ask": "two", "say": "dos"}]


@pytest.fixture(scope="module")
def prompted(student, tmp_path_factory):
    """It was trained on one task with a prompt, and on columns with names of their own."""
    folder = tmp_path_factory.mktemp("prompted")
    task = {"train": tiny.write_rows(folder / "rows.jsonl", ROWS), "prompt": "In ```Spanish:"}
    keys = {"model.name": student, "data.tasks.spanish": task, "data.validation_share": 0, "optim.lr": 1e-2}
    keys |= {"data.columns": {"prompt": "ask", "completion": "say"}, "train.max_steps": 60, "train.batch_size": 2}
    return tiny.run(keys, folder / "run").model


@pytest.fixture
def seen(monkeypatch):
    """The prompts that are generated from, as text."""
    prompts, generate = [], predicting.generate

    def noting(model, batch, *rest, **options):
        prompts.extend(tiny.tokenizer().decode(ids) for ids in batch)
        return generate(model, batch, *rest, **options)

    monkeypatch.setattr(predicting, "generate", noting)
    return prompts


def test_the_prompt_and_the_columns_travel_with_the_model(prompted, tmp_path, seen):
    (file := tmp_path / "test.csv").write_text("id,ask\n7,two\n8,one\n")
    shown = CliRunner().invoke(app, ["predict", str(prompted), str(file), "--json"], catch_exceptions=False).stdout
    assert [(row["id"], row["output"]) for row in map(json.loads, shown.splitlines())] == [("7", "dos"), ("8", "uno")]
    assert seen[0] == "<|im_start|>user\nIn ```Spanish:\n\ntwo<|im_end|>\n<|im_start|>assistant\n"
    stillhouse.predict(prompted, "two", {"data.task": None}, max_new_tokens=1)
    assert "Spanish" not in seen[-1]

    model = stillhouse.load(prompted)
    assert model("one") == model([{"role": "user", "content": "one"}]) == model({"ask": "one"}) == "uno"
    assert model(["two", "one"]) == model(pd.DataFrame({"ask": ["two", "one"]})) == model(file) == ["dos", "uno"]
    model(str(file), max_new_tokens=1)  # a program's text is never taken for a file's name
    assert "test.csv" in seen[-1]
    with pytest.raises(InputError, match="no such file"):
        stillhouse.predict(prompted, "missing.csv")


def test_the_modelfile_has_the_tasks_prompt(prompted):
    writer = Gguf.__new__(Gguf)  # without llama.cpp
    writer.task = resolve_run(recipe_for("export", prompted, {}, ())).task
    writer.tokenizer = writer.task.tokenizer
    assert json.dumps("<|im_start|>user\nIn ```Spanish:\n\n") in go_template(writer._prompted)


def test_system_sampling_and_a_conversation(student, seen):
    def sampled(**options):
        return stillhouse.predict(student, ["a", "a"], max_new_tokens=8, **options)

    first = sampled(temperature=1.0)
    assert first == sampled(temperature=1.0) != sampled(temperature=1.0, seed=1) and first[0] != first[1]
    assert sampled(temperature=1.0, top_p=1e-6) == sampled()

    words = ["predict", student, "-i", "--system", "Be brief.", "--max-new-tokens", "2"]
    CliRunner().invoke(app, words, input="hello\nmore\n\nanew\n", catch_exceptions=False)
    assert [text.count("<|im_start|>user") for text in seen[-3:]] == [1, 2, 1]
    assert all(text.startswith("<|im_start|>system\nBe brief.") for text in seen[-3:])


@pytest.mark.parametrize("kind", ["text", "classes", "pairs", "rna"])
def test_the_cards_example_runs(kind, student, tmp_path, reports, monkeypatch, capsys):
    if kind == "text":
        task = {"train": tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(2)), "prompt": 'Say "```":'}
        keys = {"model.name": student, "data.tasks.add": task}
    elif kind == "rna":
        keys = tiny_rna.recipe(tmp_path)
    else:
        keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert")} | (
            {"model.head": "embed"} if kind == "pairs" else {}
        )
        keys["data.train"] = tiny.write_rows(tmp_path / "rows.jsonl", getattr(tiny_heads, kind)(6))
    keys |= {"data.validation_share": 0, "train.max_steps": 1, "track.samples": 0}
    monkeypatch.setattr("stillhouse.training.reporter.Reporter._write_page", lambda _: None)
    monkeypatch.chdir(tiny.run(keys, tmp_path / "run").model)
    capsys.readouterr()
    exec(re.search(r"(?ms)^```python\n(.*?)^```$", Path("README.md").read_text())[1], names := {})
    assert capsys.readouterr().out
    assert kind != "text" or names["text"] == 'Say "```":\n\nYour input'


def test_report_names_the_best_run(recipe, validation, tmp_path, monkeypatch):
    monkeypatch.setattr("stillhouse.commands.report.write_page", lambda *_: None)
    recipe |= {"data.validation": validation, "data.validation_share": None}
    runs = [tiny.run(recipe, tmp_path / name, optim__lr=lr) for name, lr in {"a": 1e-5, "b": 1e-2, "c": 0}.items()]
    other = tiny.run(recipe, tmp_path / "d", data__validation=recipe["data.train"])

    def ranked(*results):
        words = ["report", *(str(one.output) for one in results), "--output", str(tmp_path / "all.html"), "--json"]
        return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)

    assert min(runs, key=lambda one: one.after["validation"]["loss"]) is runs[1]
    assert ranked(*runs)["best"] == str(runs[1].output)
    assert ranked(runs[0], other)["best"] is None


def test_a_text_models_answer_file_keeps_the_rows_columns(student, tmp_path):
    rows, output = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "one", "id": 7}]), tmp_path / "answers.csv"
    words = ["predict", student, rows, "--output", str(output), "--max-new-tokens", "1"]
    CliRunner().invoke(app, words, catch_exceptions=False)
    assert pd.read_csv(output)[["prompt", "id"]].to_dict("records") == [{"prompt": "one", "id": 7}]
