import base64
import gc
import io
import itertools
import json
import signal
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

import stillhouse
from stillhouse import Interrupted
from stillhouse.config.loading import load_recipe
from stillhouse.engines import Engine
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.reporting import page, speed
from stillhouse.tasks import Task
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.training import findings as finding
from stillhouse.training import reporter
from tests import tiny, tiny_rna
from tests.ranks import ENGINES, on_two_ranks
from tests.reporting.pages import Page, findings, plain


@pytest.fixture
def brief(recipe, validation, reports, monkeypatch):
    """Pages have no curves, which take most of their time."""
    for name in ("validation_charts", "training_charts"):
        monkeypatch.setattr(page, name, lambda _: [])
    return recipe | {"data.validation": validation, "text.max_new_tokens": 6, "track.samples": 2}


def outputs(run):
    return {role: model.get("outputs") for role, model in findings(run)["models"].items()}


def test_text_samples_and_sizes_are_those_of_plain_transformers(text_run, student, teacher):
    found, words = findings(text_run), tiny.tokenizer()
    assert [sample["task"] for sample in found["samples"]["sums"]] == ["odd", "even"]
    for role, name in {"teacher": teacher, "before": student, "after": text_run / "model"}.items():
        model, facts = AutoModelForCausalLM.from_pretrained(name), found["models"][role]
        assert (facts["parameters"], facts["bytes"]) == (model.num_parameters(), 4 * model.num_parameters())
        for sample, output in zip(found["samples"]["sums"], facts["outputs"]["sums"], strict=True):
            row = tiny.sums(24)[19 + sample["line"]]
            assert row["question"] in plain(sample["input"]) and plain(sample["reference"]) == row["answer"]
            chat = [{"role": "user", "content": row["question"]}]
            prompt = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            reply = model.generate(**prompt, max_new_tokens=8, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            assert output[0][0] == words.decode(reply, skip_special_tokens=True).strip()


def test_speech_has_the_clip_and_the_teachers_own_error_rate(speech_run):
    recipe, shown = load_recipe(speech_run / "recipe.yaml"), Page(speech_run / "report.html")
    own = stillhouse.evaluate(
        recipe.teacher.name, recipe.data.validation, {"data.language": "en", "data.max_length": 16}
    )
    assert findings(speech_run)["models"]["teacher"]["scores"]["validation"]["cer"] == own["cer"]
    assert shown.row("Teacher")["Word error rate"] == f"{own['wer']:.1%}"
    clip = read_audio(base64.b64decode(shown.sources("audio")[0].partition(",")[2]), 16000)
    first = json.loads(Path(recipe.data.validation).read_text().splitlines()[0])
    original = read_audio(speech_run.parent / first["audio"], 16000)
    assert np.corrcoef(clip[: len(original)], original)[0, 1] > 0.95


def test_vision_has_each_image_and_scores_the_teachers_answers(vision_run):
    shown, found = Page(vision_run / "report.html"), findings(vision_run)
    images = [Image.open(io.BytesIO(base64.b64decode(one.partition(",")[2]))) for one in shown.sources("img")]
    assert [image.size for image in images] == [(84, 56)] * 2 and "Bus?" in shown.text
    assert found["notes"] == [] and found["models"]["after"]["adapter"]
    assert shown.row("Teacher")["Accuracy"] == f"{found['models']['teacher']['scores']['validation']['accuracy']:.1%}"


def test_masked_samples_are_the_validations_own_puzzles(reports, tmp_path):
    """With every row a sample, the marks add up to the accuracy: also of random weights, and in a teacher's ids."""
    held = tiny_rna.write_fasta(tmp_path / "held.fasta", rows := tiny_rna.sequences(6, 30, 40, seed=5))
    recipe = tiny_rna.recipe(tmp_path) | {"data.validation": held, "track.samples": 6}
    result = tiny.run(recipe, tmp_path / "run", teacher__name=tiny_rna.save_encoder(tmp_path / "foreign"))
    found = findings(result.output)
    assert [plain(sample["reference"]) for sample in found["samples"]["validation"]] == rows
    for role, metrics in {"before": result.before, "after": result.after}.items():
        spans = list(itertools.chain(*found["models"][role]["outputs"]["validation"]))
        right, wrong = (sum(len(text) for text, mark in spans if mark == kind) for kind in ("right", "wrong"))
        assert right / (right + wrong) == pytest.approx(metrics["validation"]["accuracy"])
    for sample, output in zip(
        found["samples"]["validation"], outputs(result.output)["teacher"]["validation"], strict=True
    ):
        marks = [mark for text, mark in output for _ in text]
        given = zip(plain(sample["reference"]), plain(output), marks, strict=True)
        assert all((truth == guess) == (mark != "wrong") for truth, guess, mark in given)


def test_speed_separates_the_first_token_from_the_rest(monkeypatch):
    now, head = [0.0], torch.nn.Identity()
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    model = SimpleNamespace(device=torch.device("cpu"), get_output_embeddings=lambda: head)

    def answer(prompt_seconds):
        now[0] += prompt_seconds
        while True:
            now[0] += 0.25
            head(None)

    assert speed.measure_speed(model, answer, [1, 9, 2]) == {"first_seconds": 2.25, "tokens_per_second": 4}


def test_a_stopped_run_has_a_page_and_a_card_and_resumes_to_the_same_samples(brief, tmp_path, monkeypatch):
    brief |= {"train.epochs": 2, "model.config.attention_dropout": 0.1}
    tiny.run(brief, tmp_path / "unbroken")
    update, calls = Engine.update, itertools.count(1)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Engine, "update", lambda *given: (next(calls) == 4 and signal.raise_signal(2), update(*given))[1])
        tiny.run(brief, tmp_path / "run")
    assert "at step 4 of 6" in Page(tmp_path / "run" / "report.html").text
    assert "| Steps | 3 |" in (tmp_path / "run" / "model" / "README.md").read_text()
    tiny.run(brief, tmp_path / "run")
    assert outputs(tmp_path / "run") == outputs(tmp_path / "unbroken")

    files = {path: path.read_bytes() for path in (tmp_path / "run").glob("report.*")}
    monkeypatch.setattr(Task, "load_frozen", None)  # a finished run loads nothing again
    tiny.run(brief, tmp_path / "run")
    assert {path: path.read_bytes() for path in files} == files
    tiny.run(brief, tmp_path / "bare", track__samples=0)
    assert findings(tmp_path / "bare")["notes"] == []
    tiny.assert_same_run(tmp_path / "run", tmp_path / "bare")


def test_the_teacher_is_tried_once_until_it_or_the_set_changes(brief, tmp_path, monkeypatch):
    loads, load = [], finding.Finder._loaded
    monkeypatch.setattr(finding.Finder, "_loaded", lambda *given: (loads.append(given[2].key), load(*given))[1])
    brief |= {"teacher.name": tiny.save(tmp_path / "teacher", tiny.causal_lm(seed=3)), "train.max_steps": 1}
    first, second = (tiny.run(brief, tmp_path / name).output for name in "ab")
    assert loads.count("teacher") == 1 and findings(first)["models"]["teacher"] == findings(second)["models"]["teacher"]
    tiny.write_rows(brief["data.validation"], tiny.sums(5, start=30))
    tiny.run(brief, tmp_path / "c")
    tiny.save(tmp_path / "teacher", tiny.causal_lm(seed=4))
    tiny.run(brief, tmp_path / "d")
    assert loads.count("teacher") == 3


def test_the_models_that_trained_are_let_go_first(brief, teacher, tmp_path, monkeypatch):
    made, alive, start = [], [], ModelWrapper.__init__

    def find(*_):
        gc.collect()
        alive.extend(model() for model in made)
        return {}

    monkeypatch.setattr(ModelWrapper, "__init__", lambda *given: (made.append(weakref.ref(given[1])), start(*given))[1])
    monkeypatch.setattr(finding.Finder, "find", find)
    tiny.run(brief, tmp_path / "run", teacher__name=teacher, cache__enabled=False)
    assert alive == [None, None]


def test_a_teacher_with_other_ids_says_the_same(brief, tmp_path):
    words, model = tiny.tokenizer(swap=("2", "+")), tiny.causal_lm()
    pair = words.convert_tokens_to_ids(["2", "+"])
    model.get_input_embeddings().weight.data[pair] = model.get_input_embeddings().weight.data[pair[::-1]]
    said = outputs(tiny.run(brief, tmp_path / "run", teacher__name=tiny.save(tmp_path / "twin", model, words)).output)
    assert said["teacher"] == said["before"]


def test_without_validation_it_shows_training_rows_and_says_so(brief, tmp_path):
    rows = tiny.write_rows(tmp_path / "plain.jsonl", [{"text": "one two three four"}])
    run = tiny.run(brief, tmp_path / "run", data__validation=None, data__train=rows).output
    [sample] = findings(run)["samples"]["training rows"]
    assert (plain(sample["input"]), plain(sample["reference"])) == ("one two t", "hree four")
    assert "has no validation set" in Page(run / "report.html").text


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [
        (Task, "load_frozen", "lacks the trained model's samples and speed: broken"),
        (page, "write_page", "The report could not be written: broken"),
        (reporter, "write_card", "The model card could not be written: broken"),
    ],
)
def test_a_failure_is_a_warning_and_the_run_is_kept(brief, tmp_path, monkeypatch, caplog, owner, name, message):
    def broken(*_):
        raise RuntimeError("broken")

    monkeypatch.setattr(owner, name, broken)
    assert (tiny.run(brief, tmp_path / "run").model / "model.safetensors").exists() and message in caplog.text


def test_a_model_too_large_for_one_process_is_not_loaded(brief, tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "psutil", SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=1000)))
    assert "GB of memory in one process" in Page(tiny.run(brief, tmp_path / "run").output / "report.html").text


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_sharded_runs_show_the_same(brief, teacher, tmp_path, engine):
    brief |= {"teacher.name": teacher, "cache.enabled": False, "lora.rank": 2}
    on_two_ranks(tiny.run, brief | ENGINES[engine], tmp_path / "two")
    assert outputs(tmp_path / "two") == outputs(tiny.run(brief, tmp_path / "one").output)
    assert len(outputs(tmp_path / "two")) == 3 and (tmp_path / "two" / "report.html").exists()


def test_a_teacher_without_a_head_has_only_its_size(brief, tmp_path):
    tiny_rna.save_mrna2vec(tmp_path / "codons.pt")
    found = findings(
        tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "run", teacher__name=str(tmp_path / "codons.pt")).output
    )
    assert found["notes"] == [] and "outputs" not in found["models"]["teacher"]
    assert Page(tmp_path / "run" / "report.html").row("Teacher")["Time per example"] == "\u2013"
