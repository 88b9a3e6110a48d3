"""Teachers other than one model that reads what the student reads, each against plain float64 forward passes."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import stillhouse
from stillhouse import InputError
from stillhouse.teachers.model import ModelTeacher
from tests import tiny, tiny_rna

ROWS = tiny.sums(4)


def log_probabilities(model, row, prompt="", temperature=1.0):
    """[reply tokens, vocab]"""
    words = tiny.tokenizer()
    asked = words(f"<|im_start|>user\n{prompt}{row['question']}<|im_end|>\n<|im_start|>assistant\n")["input_ids"]
    ids = torch.tensor([asked + words(row["answer"])["input_ids"]])
    logits = AutoModelForCausalLM.from_pretrained(model).double()(ids).logits[0, len(asked) - 1 :]
    return (logits.detach() / temperature).log_softmax(-1)


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def first_step(recipe, output, **keys):
    tiny.run(recipe | {"train.batch_size": 4, "train.max_steps": 1}, output, **keys)
    return tiny.metrics(output)[0]


@pytest.fixture
def other(tmp_path):
    return tiny.save(tmp_path / "other", tiny.causal_lm(seed=2, initializer_range=0.3))


def test_the_teacher_alone_reads_its_prompt(recipe, student, teacher, tmp_path):
    recipe |= {"data.train": tiny.write_rows(tmp_path / "four.jsonl", ROWS), "teacher.name": teacher}
    for number, prompt in enumerate(["Add them.", "Do not."]):  # the second must not find the first's cache
        found = first_step(recipe, tmp_path / f"run{number}", teacher__prompt=prompt)
        values = [kl(log_probabilities(teacher, row, f"{prompt}\n\n"), log_probabilities(student, row)) for row in ROWS]
        assert found["distill"] == pytest.approx(torch.cat(values).mean().item(), rel=1e-4)
    assert found["ce"] == pytest.approx(first_step(recipe, tmp_path / "plain")["ce"], rel=1e-5)
    with pytest.raises(InputError, match=r"teacher\.prompt does not apply to a masked"):
        tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "x", teacher={"name": tiny_rna.save(tmp_path), "prompt": "a"})


def test_teachers_mix_by_weight_and_task_and_each_is_cached(recipe, student, teacher, other, tmp_path, monkeypatch):
    rows = [row | {"task": task} for row, task in zip(ROWS, "abca", strict=True)]
    recipe |= {"data.train": tiny.write_rows(tmp_path / "four.jsonl", rows), "data.tasks": {name: {} for name in "abc"}}
    recipe |= {"teachers": [{"name": teacher, "weight": 3, "tasks": "a,b"}, {"name": other, "tasks": ["a"]}]}
    recipe |= {"loss.temperature": 2.0}
    values = []
    for row in rows:
        q, first, second = (log_probabilities(model, row, temperature=2) for model in (student, teacher, other))
        p = (0.75 * first.exp() + 0.25 * second.exp()).log() if row["task"] == "a" else first
        values.append(kl(p, q) * (row["task"] != "c"))
    expected = pytest.approx(torch.cat(values).mean().item(), rel=1e-4)
    assert first_step(recipe, tmp_path / "run", train__micro_batch_size=1)["distill"] == expected

    monkeypatch.setattr(ModelTeacher, "load", lambda _: pytest.fail("a teacher was loaded"))
    monkeypatch.setattr("stillhouse.losses.chunked.CPU_CHUNK", 259 * 5)
    assert first_step(recipe, tmp_path / "cached")["distill"] == expected
    tiny.save(other, tiny.causal_lm(seed=3, initializer_range=0.3))
    monkeypatch.undo()
    with pytest.raises(InputError, match=r"teachers\.1\.name has other weights"):
        first_step(recipe, tmp_path / "cached")


def test_rna_learns_from_a_token_teacher_and_a_states_teacher_at_once(tmp_path):
    tiny_rna.save_mrna2vec(states := str(tmp_path / "mrna2vec.pt"))
    tokens = tiny_rna.save_encoder(tmp_path / "bert")
    recipe = tiny_rna.recipe(tmp_path) | {"data.max_length": 64}
    both = first_step(recipe, tmp_path / "both", teachers={"0": {"name": tokens}, "1": {"name": states, "weight": 0.5}})
    assert both["distill"] == pytest.approx(first_step(recipe, tmp_path / "a", teacher__name=tokens)["distill"], 1e-5)
    assert both["hidden"] == pytest.approx(first_step(recipe, tmp_path / "b", teacher__name=states)["hidden"], 1e-5)
    assert both["loss"] == pytest.approx(both["ce"] + both["distill"] + 0.5 * both["hidden"])
    assert stillhouse.train(tmp_path / "both" / "recipe.yaml").steps == 1


@pytest.fixture
def labelled(recipe, tmp_path):
    """A teacher that ends its replies, and its answers with their five likeliest tokens."""
    model = tiny.run(recipe, tmp_path / "teacher", train__max_steps=30).model
    questions = [row["question"] for row in ROWS]
    stillhouse.label(model, questions, output=tmp_path / "rows.jsonl", logprobs=5, max_new_tokens=30)
    return str(model), str(tmp_path / "rows.jsonl")


def test_stored_logprobs_teach_as_the_teacher_does_with_top_k(recipe, labelled, tmp_path):
    recipe |= {"data.train": labelled[1], "loss.ce": 0}
    for top_k in (None, 3):
        stored = first_step(recipe, tmp_path / f"stored{top_k}", loss__top_k=top_k)
        live = first_step(recipe, tmp_path / f"live{top_k}", teacher__name=labelled[0], loss__top_k=top_k or 5)
        for name in ("distill", "grad_norm"):
            assert stored[name] == pytest.approx(live[name], rel=1e-3)
    assert stillhouse.train(tmp_path / "stored3" / "recipe.yaml").steps == 1
    assert "distill" not in first_step(recipe, tmp_path / "off", loss__ce=1, loss__distill=0)
    assert stillhouse.evaluate(*labelled, {"text.generate": False})["forward_kl"] == pytest.approx(0, abs=1e-4)


def test_logprobs_of_other_tokens_or_an_edited_reply_are_not_learnt(recipe, labelled, tmp_path, caplog):
    rows = list(map(json.loads, Path(labelled[1]).read_text().splitlines()))
    for row in rows[:2]:
        row["messages"][-1]["content"] = "corrected"
    for row in rows[2:]:
        stored = row["logprobs"]
        stored |= {"tokens": ["".join(stored["tokens"]) + "!", ""], "top": stored["top"][:1] * 2}
    recipe |= {"data.train": tiny.write_rows(tmp_path / "edited.jsonl", rows)}
    assert "distill" not in first_step(recipe, tmp_path / "run")
    assert "other tokens than the model's" in caplog.text
    for key, value in {"loss.divergence": "taid", "loss.ce": 0, "train.best_by": "forward_kl"}.items():
        with pytest.raises(InputError, match=r"teacher\.name"):
            tiny.run(recipe | {key: value, "data.validation_share": 0.3}, tmp_path / "refused")
