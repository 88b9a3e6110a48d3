"""A modality and a divergence that the package does not know, one file each, go through its commands."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import stillhouse
from stillhouse import InputError
from stillhouse.losses.divergences import Divergence
from stillhouse.tasks import Task
from tests import tiny
from tests.reporting.pages import Page, findings, plain

ROWS = [{"source": source, "target": target} for source, target in (("un", "one"), ("quatre", "four"), ("dix", "ten"))]


def t5(seed, width):
    torch.manual_seed(seed)
    shape = {"vocab_size": 259, "d_model": width, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = T5Config(**shape, dropout_rate=0.0, decoder_start_token_id=0, pad_token_id=0, eos_token_id=2)
    return T5ForConditionalGeneration(config).eval()


@pytest.fixture
def recipe(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    return {
        "model.name": tiny.save(tmp_path / "student", t5(0, 32)),
        "teacher.name": tiny.save(tmp_path / "teacher", t5(1, 48)),
        "data": {"train": tiny.write_rows(tmp_path / "train.jsonl", [*ROWS * 2, {"source": "x"}]), "validation": rows},
        "loss": {"divergence": "hellinger", "distill": 0.5},
        "optim.lr": 1e-2,
        "engine.device": "cpu",
        "output": str(tmp_path / "run"),
    }


@pytest.fixture
def added(monkeypatch):
    """Both files are imported, for this test only."""
    monkeypatch.setattr(Task, "known", list(Task.known))
    monkeypatch.setattr(Divergence, "named", dict(Divergence.named))
    for name in ("translation.py", "hellinger.py"):
        runpy.run_path(str(Path(__file__).with_name(name)))


def own_metrics(student, teacher):
    """Cross-entropy, the distance and the gradient's norm, from the models' own forward passes in float64."""
    words, ce, distance, count = tiny.tokenizer(), 0, 0, 0
    student, teacher = student.double(), teacher.double().requires_grad_(False)
    for row in ROWS:
        source, labels = (torch.tensor([[*words(row[name])["input_ids"], 2]]) for name in ("source", "target"))
        ours, theirs = (model(input_ids=source, labels=labels) for model in (student, teacher))
        q, p = ours.logits.softmax(-1), theirs.logits.softmax(-1)
        ce, count = ce + ours.loss * labels.numel(), count + labels.numel()
        distance = distance + (p.sqrt() - q.sqrt()).square().sum() / 2
    ((ce + 0.5 * distance) / count).backward()
    norm = torch.cat([weight.grad.flatten() for weight in student.parameters()]).norm()
    return pytest.approx([ce.item() / count, distance.item() / count, norm.item()], rel=1e-4)


def test_the_package_alone_knows_neither(recipe):
    with pytest.raises(InputError, match="'hellinger' is not one of"):
        stillhouse.train(recipe)
    with pytest.raises(InputError, match="'t5' model, which is none of the kinds"):
        stillhouse.train(recipe, {"loss.divergence": "tvd"})


def test_check(added, recipe):
    found = stillhouse.check(recipe, examples=6)
    assert found["data"]["modality"] == "translation"
    assert [row["line"] for row in found["data"]["sources"]["data.train"]["skipped"]] == [7]
    spans = next(example["spans"] for example in found["examples"] if example["line"] == 1)
    assert spans == [{"text": "un<|im_end|>", "trained": False}, {"text": "one<|im_end|>", "trained": True}]
    first = found["trial"]["first_update"]
    assert [first["ce"], first["distill"], first["grad_norm"]] == own_metrics(t5(0, 32), t5(1, 48))


def test_cache_train_eval_predict_and_report(added, recipe, reports, monkeypatch, tmp_path):
    recipe |= {"train": {"max_steps": 40, "eval_every": 40, "best_by": "word_errors"}}
    assert stillhouse.cache(recipe)["fit"]
    loaded, load = [], Task.load
    monkeypatch.setattr(
        Task, "load", lambda self, source, dtype: loaded.append(source.key) or load(self, source, dtype)
    )
    result = stillhouse.train(recipe)
    first = tiny.metrics(result.output)[0]
    assert [first["ce"], first["distill"], first["grad_norm"]] == own_metrics(t5(0, 32), t5(1, 48))
    assert "teacher" not in loaded

    metrics = stillhouse.evaluate(result.model, recipe["data"]["validation"])
    assert metrics["loss"] == pytest.approx(result.after["validation"]["loss"], rel=1e-4)
    assert metrics["word_errors"] == 0 < result.before["validation"]["word_errors"]
    assert stillhouse.predict(result.model, ["quatre", "un"]) == ["four", "one"]

    found = findings(result.output)
    assert found["notes"] == [] and found["models"].keys() == {"teacher", "before", "after"}
    assert [plain(sample["input"]) for sample in found["samples"]["validation"]] == ["un", "quatre", "dix"]
    untrained = stillhouse.predict(recipe["model.name"], ["un", "quatre", "dix"], max_new_tokens=16)
    for role, outputs in {"before": [text.strip() for text in untrained], "after": ["one", "four", "ten"]}.items():
        assert list(map(plain, found["models"][role]["outputs"]["validation"])) == outputs
    page = Page(stillhouse.report(result.output, tmp_path / "again.html"))
    assert "by hellinger" in page.text and page.row("Student after")["word_errors"] == "0.000"


def test_the_loop_names_no_task_divergence_or_engine():
    source = (Path(stillhouse.__file__).parent / "training" / "loop.py").read_text(encoding="utf-8")
    names = {*(kind.name for kind in Task.known), *Divergence.named, "lora", "ddp", "fsdp", "deepspeed"}
    assert not names & set(re.findall(r"[a-z_]+", source.lower()))
