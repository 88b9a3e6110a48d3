import json
import subprocess
import sys

import pytest

import stillhouse
from stillhouse.cli import main
from tests import tiny


def command(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["stillhouse", *map(str, words)])
    with pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code, *capsys.readouterr()


@pytest.mark.parametrize(("words", "code"), [("--help", 0), ("train --help", 0), ("train model.nam=x", 2)])
def test_help_and_recipe_errors_need_no_torch(words, code):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "stillhouse", *words.split()], capture_output=True, text=True
    )
    assert done.returncode == code
    assert "typer" in done.stderr
    assert not [line for line in done.stderr.splitlines() if line.endswith(" torch") or "Traceback" in line]


def test_train_eval_and_predict(monkeypatch, capsys, recipe, tmp_path, teacher):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(f"model:\n  name: {recipe['model.name']}\noutput: run\n")
    assert command(monkeypatch, capsys, "train", "recipe.yaml", "data.train=train.jsonl", "engine.device=cpu")[0] == 0
    assert {"loss", "grad_norm", "lr", "tokens", "ce", "peak_memory_gb"} <= tiny.metrics("run")[0].keys()
    assert f"train: {tmp_path / 'train.jsonl'}" in (tmp_path / "run" / "recipe.yaml").read_text()

    code, out, _ = command(monkeypatch, capsys, "eval", "run/model", "train.jsonl", "--json", f"teacher.name={teacher}")
    metrics = json.loads(out)
    assert (code, metrics["examples"]) == (0, 11)
    assert metrics["tokens"] == sum(len(row["answer"]) + 1 for row in tiny.sums(11))
    assert metrics["forward_kl"] > 0

    code, out, _ = command(monkeypatch, capsys, "predict", "run", "x=1?", "b", "--json", "--max-new-tokens", "3")
    outputs = stillhouse.predict("run", ["x=1?", "b"], max_new_tokens=3)
    assert [json.loads(line)["output"] for line in out.splitlines()] == outputs


def test_bad_input_exits_2_with_a_message(monkeypatch, capsys, student, tmp_path):
    code, out, error = command(monkeypatch, capsys, "eval", student, tmp_path / "absent.jsonl")
    assert (code, out) == (2, "")
    assert "absent.jsonl" in error


@pytest.mark.parametrize(
    "key",
    ["optim.lr=1", "lora.rank=2", "output=run", "model.name=other", "data.validation=x", "data.validation_share=0.2"],
)
def test_eval_and_predict_refuse_a_key_that_would_do_nothing_or_replace_an_argument(student, validation, key):
    for name, function in {"eval": stillhouse.evaluate, "predict": stillhouse.predict}.items():
        with pytest.raises(stillhouse.InputError, match=f"{key.partition('=')[0]} does not apply to {name}"):
            function(student, validation, [key])


def test_a_prediction_does_not_depend_on_the_others_in_its_batch(teacher):
    prompts = ["a", "a much longer prompt", "12+3?"]
    alone = stillhouse.predict(teacher, prompts, {"train.batch_size": 1}, max_new_tokens=8)
    assert stillhouse.predict(teacher, prompts, max_new_tokens=8) == alone
    assert len(set(alone)) > 1
