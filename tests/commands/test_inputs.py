"""Every command that reads files: a spreadsheet's export is the clean file, and a broken file exits 2 with its line."""

import gzip
import json
import logging
import sys

import pytest
import torch
from safetensors.torch import load_file

import stillhouse
from stillhouse import terminal
from stillhouse.cli import main
from tests import tiny

ROWS = [{"question": f"Café; {n}?\nSay", "answer": n * n} for n in range(4)]


@pytest.fixture
def files(tmp_path):
    """A clean file, and the same rows with most of what can happen to them."""
    lines = ["sep=;", "Quiz for March;", ";", " Question ;ANSWER", *('"{question}";{answer}'.format(**r) for r in ROWS)]
    saved = tmp_path / "mes données [v2]" / "Quiz (1).CSV.gz"
    saved.parent.mkdir()
    saved.write_bytes(gzip.compress("\n".join([*lines, ";", ""]).replace("\n", "\r\n").encode("utf-16")))
    return tiny.write_rows(tmp_path / "clean.jsonl", ROWS), str(saved)


def test_train_eval_and_report(recipe, student, files, tmp_path):
    runs = [tmp_path / "clean", tmp_path / "é [saved]"]
    for file, run in zip(files, runs, strict=True):
        tiny.run(recipe, run, data__train=file)
    tiny.assert_same_run(*runs)
    clean, saved = (stillhouse.evaluate(student, file, ["text.generate=false"]) for file in files)
    assert (saved["loss"], saved["skipped"]) == (clean["loss"], 0)

    before = stillhouse.report(runs[1]).read_bytes()
    for name in ("recipe.yaml", "metrics.jsonl", "run.json"):  # as Notepad saves them
        (runs[1] / name).write_text((runs[1] / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert stillhouse.report(runs[1]).read_bytes() == before


def test_label_and_shrink(student, files, tmp_path):
    answers, weights = [], []
    for number, file in enumerate(files):
        with pytest.raises(stillhouse.StillhouseError, match="cut_off 4"):  # a random model does not end
            stillhouse.label(student, file, output=tmp_path / f"{number}.jsonl", max_new_tokens=2)
        rejected = (tmp_path / f"{number}.jsonl.rejected").read_text("utf-8").splitlines()
        answers.append([json.loads(line)["row"] for line in rejected])
        stillhouse.shrink(student, output=tmp_path / f"small{number}", ffn_width=16, data=file)
        weights.append(load_file(tmp_path / f"small{number}" / "model.safetensors"))
    assert answers[0] == answers[1]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "line",
    [
        "train model.name=MODEL data.train=a.json output=run",
        "check model.name=MODEL data.train=a.json output=run",
        "eval MODEL a.json",
        "label MODEL a.json --output b.jsonl",
        "shrink MODEL --layers 1 --data a.json --output small",
    ],
)
def test_a_broken_file_exits_2(student, tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.json").write_text('[{"question": "a", "answer": "b"},\n{"question": oops}]')
    monkeypatch.setattr(sys, "argv", ["stillhouse", *(word.replace("MODEL", student) for word in line.split())])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "a.json:2: invalid JSON" in capsys.readouterr().err


def test_notices_hide_credentials(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up-and-long")
    with terminal.console.capture() as shown:
        terminal._Handler().emit(logging.makeLogRecord({"msg": "made-up-and-long s3://me:pw@b", "levelno": 20}))
    assert shown.get() == "[hidden] s3://[hidden]@b\n"
