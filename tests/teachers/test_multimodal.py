"""A vision-language checkpoint teaches a text model, from its own logits on the text."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import stillhouse
from tests import tiny
from tests.families.checks import ROWS, own_kl
from tests.reporting.pages import findings
from tests.tasks.vision import tiny_vision
from tests.tasks.vision.test_families import gemma3


@pytest.mark.parametrize("family", [tiny_vision.qwen, gemma3])
def test_it_teaches_a_text_model(family, recipe, tmp_path, reports, monkeypatch):
    monkeypatch.setattr("stillhouse.training.reporter.Reporter._write_page", lambda _: None)
    config, processor = family()
    teacher = tiny_vision.save(tmp_path / "teacher", config, processor)
    words = processor.tokenizer
    words.chat_template = tiny.CHATML
    student = tiny.save(tmp_path / "student", tiny.causal_lm(vocab_size=config.text_config.vocab_size), words)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    recipe |= {"model.name": student, "teacher.name": teacher, "data.train": rows, "text.max_new_tokens": 3}
    result = tiny.run(recipe, tmp_path / "run", track__samples=1)

    models = AutoModelForCausalLM.from_pretrained(student), AutoModelForImageTextToText.from_pretrained(teacher)
    with torch.no_grad():
        expected = own_kl(*models, words)
    assert tiny.metrics(result.output)[0]["distill"] == pytest.approx(expected, rel=1e-4)
    assert findings(result.output)["notes"] == [] and "outputs" in findings(result.output)["models"]["teacher"]


@pytest.mark.parametrize("prompt", [None, "Be brief."])
def test_with_a_student_of_a_smaller_vocabulary_and_under_its_own_template(recipe, tmp_path, prompt):
    recipe["teacher.prompt"] = prompt
    teacher = tiny_vision.save(tmp_path / "teacher", *tiny_vision.qwen())
    keys = {"teacher.name": teacher, "data.train": str(tiny.CASES / "plain.jsonl"), "output": str(tmp_path / "run")}
    assert stillhouse.check(recipe | keys)["trial"]["first_update"]["distill"] > 0
