import json
import shlex
import shutil

from typer.testing import CliRunner

from stillhouse.cli import app
from stillhouse.demo import run
from stillhouse.demo.docstrings import summaries
from tests import tiny
from tests.tasks.heads import tiny_heads


def test_the_demo_is_the_command_that_it_shows(tmp_path, monkeypatch, caplog):
    sentences = {text: f"module.{topic}" for text, topic in tiny_heads.texts(150)}
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny_heads.pairs(12))
    keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert", num_hidden_layers=6), "data.train": pairs}
    teacher = str(tiny.run(keys | {"model.head": "embed", "train.max_steps": 1}, tmp_path / "teacher").model)
    monkeypatch.setattr(run, "TEACHER", teacher)
    monkeypatch.setattr(run, "summaries", lambda: sentences)
    monkeypatch.setattr(run, "QUESTIONS", ["we saw a cat"])
    caplog.set_level("INFO", "stillhouse")
    shown = CliRunner().invoke(app, ["demo", "--output", str(tmp_path / "demo")], catch_exceptions=False).output
    assert "teacher  module." in shown and "student  module." in shown and "Trivial baseline" in shown

    (command,) = [line for line in caplog.messages if line.strip().startswith("stillhouse distill")]
    model = tmp_path / "demo/search/model/model.safetensors"
    written = model.stat().st_mtime_ns
    verdict = json.loads(CliRunner().invoke(app, [*shlex.split(command)[1:], "--json"]).stdout)
    assert verdict["parameters"] <= verdict["teacher_parameters"] / 2 and model.stat().st_mtime_ns == written


def test_the_sentences_are_the_librarys_own():
    found = summaries()
    assert len(found) > 2000 and not any("\n" in sentence for sentence in found)
    assert found[shutil.rmtree.__doc__.split("\n")[0]] == "shutil.rmtree"
