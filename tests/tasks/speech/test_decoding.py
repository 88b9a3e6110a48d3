import json
import shutil

import jiwer
import numpy as np
import pytest
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

import stillhouse
from stillhouse import InputError
from stillhouse.data.example import Example
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.speech.scoring import Scorer, multilingual
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.speech.whisper import WORDS, tone, write


@pytest.fixture(scope="module")
def learnt(small, tmp_path_factory):
    """A run that learns four tones by heart, in French, from random weights."""
    folder = tmp_path_factory.mktemp("learnt")
    rows = whisper.manifest(folder, 4)
    recipe = {"model.name": small, "model.init": "random", "model.config": {"d_model": 32, "init_std": 0.05}}
    recipe |= {"data.train": rows, "data.validation": rows, "data.language": "fr", "engine.device": "cpu"}
    recipe |= {"train.max_steps": 150, "train.eval_every": 30, "train.best_by": "wer", "optim.lr": 1e-2}
    return tiny.run(recipe | {"speech.normalizer": "english"}, folder / "run")


def scored(normalizer, *pairs, language="en"):
    details = [{"text": text, "language": language, "goal": "transcribe", "audio": {}} for text, _ in pairs]
    examples = [Example(np.zeros(1), np.zeros(1), "rows", n, 0, one) for n, one in enumerate(details, 1)]
    return Scorer(normalizer, {"colour": "color"})(examples, [hypothesis for _, hypothesis in pairs])


@pytest.mark.parametrize("normalizer", ["multilingual", "english", "none"])
def test_vowel_signs_count(normalizer):
    metrics = scored(normalizer, ("काम", "कीम"), language="hi")
    assert (metrics["wer"], metrics["cer"], metrics["normalizer"]) == (1, 1 / 3, normalizer)


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("'Don\u2019t,' said Mr. O'Neil -- TWICE!", "don't said mr o'neil twice"),
        ("Cafe\u0301 «\u0130stanbul»", "café istanbul"),
        ("น้ำ। 你好。\u200f", "น้ํา 你好"),
    ],
)
def test_the_multilingual_normalizer(text, normal):
    assert multilingual(text) == normal


def test_the_english_normalizer_forgives_numbers_and_spelling():
    pair = ("Mr. Hill's colour is 21.", "mister hill's color is twenty one")
    assert [scored(name, pair)["wer"] for name in ("english", "multilingual", "none")] == [0, 4 / 5, 5 / 5]


def test_rates_are_over_the_whole_set_and_the_worst_come_first():
    pairs = [("one", "won"), ("a b c d e f", "a b c d e f"), ("x y", ""), ("", "so it is")]
    metrics, (references, hypotheses) = scored("none", *pairs), map(list, zip(*pairs, strict=True))
    assert metrics["wer"] == jiwer.wer(references, hypotheses) == 6 / 9
    assert metrics["cer"] == jiwer.cer(references, hypotheses)
    assert [(row["line"], row["errors"]) for row in metrics["worst"]] == [(4, 3), (3, 2), (1, 1)]


@pytest.mark.parametrize("multilingual", [True, False])
def test_decoding_equals_the_librarys_with_each_rows_own_prompt(tmp_path, multilingual):
    name = whisper.save(tmp_path / "model", multilingual=multilingual, init_std=1.0)  # so that the prompt matters
    prompts = [{"language": "fr", "task": "transcribe"}, {"language": "de", "task": "transcribe"}]
    prompts = [*prompts, {"language": "de", "task": "translate"}] if multilingual else [{}]
    speech = whisper.make_task(name)
    examples = whisper.encode(speech, tmp_path, *({"text": "a"} | prompt for prompt in prompts))
    model, features = WhisperForConditionalGeneration.from_pretrained(name), speech.collate(examples[:1], None)
    theirs = [model.generate(features.inputs["input_features"], **prompt)[0].tolist() for prompt in prompts]
    speech.processors.text = lambda tokens: tokens
    with torch.no_grad():
        ours = speech.generate(model, examples)
    assert ours == [row[: len(own)] for row, own in zip(theirs, ours, strict=True)]
    assert min(map(len, ours)) >= 12
    assert len(set(map(tuple, ours))) == len(prompts)


def test_the_best_model_is_chosen_by_wer_and_keeps_its_settings(learnt):
    rates = {row["step"]: row["wer"] for row in tiny.metrics(learnt.output, "validation")}
    assert rates[0] >= 1
    assert learnt.best_step == min(step for step, rate in rates.items() if rate == 0) < 150
    metrics = stillhouse.evaluate(learnt.model, learnt.output.parent / "train.jsonl")
    assert (metrics["wer"], metrics["cer"], metrics["worst"], metrics["normalizer"]) == (0, 0, [], "english")
    assert metrics["loss"] == pytest.approx(learnt.after["validation"]["loss"], rel=1e-4)


def test_plain_transformers_transcribes_with_the_saved_model(learnt):
    processor = AutoProcessor.from_pretrained(learnt.model)
    model = WhisperForConditionalGeneration.from_pretrained(learnt.model)
    samples = read_audio(learnt.output.parent / "tones" / "2.wav", 16000)
    tokens = model.generate(**processor.feature_extractor(samples, sampling_rate=16000, return_tensors="pt"))
    assert processor.decode(tokens[0], skip_special_tokens=True).strip() == WORDS[2]
    assert model.generation_config.language == "fr"


def test_predict_takes_files_of_any_length(learnt, tmp_path):
    clips = [learnt.output.parent / "tones" / f"{n}.wav" for n in range(4)]
    assert stillhouse.predict(learnt.model, clips) == WORDS[:4]
    unnamed = shutil.copytree(
        learnt.model, tmp_path / "unnamed", ignore=shutil.ignore_patterns("generation_*", "still*")
    )
    assert whisper.make_task(str(unnamed)).language is None
    assert stillhouse.predict(unnamed, clips) == WORDS[:4]
    # A window that ends in silence is cut 0.125 s early.
    slots = [np.pad(samples, (0, 14000 - len(samples))) for samples in (read_audio(clip, 16000) for clip in clips)]
    long = write(tmp_path / "long.flac", np.concatenate([*slots, np.zeros(28000), slots[1]]))
    assert stillhouse.predict(learnt.model, [long, write(tmp_path / "silent.wav", 0 * tone())]) == [
        "a bb cd e f bb",
        "",
    ]


def test_predict_names_a_bad_file_and_a_cut_text(small, tmp_path, caplog):
    with pytest.raises(InputError, match="Hello is not a file"):
        stillhouse.predict(small, "Hello")
    (tmp_path / "notes.wav").write_text("notes")
    with pytest.raises(InputError, match=r"notes\.wav: the audio cannot be decoded"):
        stillhouse.predict(small, [tmp_path / "notes.wav"])
    stillhouse.predict(small, [write(tmp_path / "tone.wav")], max_new_tokens=2)
    assert "cut at 2 tokens" in caplog.text


def test_each_task_and_language_has_its_own_rates(learnt):
    rows = [
        {"audio": "tones/0.wav", "text": "a"},
        {"audio": "tones/1.wav", "text": "z z", "language": "de", "task": "x"},
    ]
    path = tiny.write_rows(learnt.output.parent / "mixed.jsonl", rows)
    metrics = json.loads(json.dumps(stillhouse.evaluate(learnt.model, path, {"data.tasks.x.weight": 1})))
    assert metrics["wer"] == 2 / 3
    assert [metrics["languages"][code]["wer"] for code in ("fr", "de")] == [0, 1]
    assert [metrics["tasks"][name]["wer"] for name in ("main", "x")] == [0, 1]


def test_forgetting_is_reported_and_mixing_prevents_it(learnt, tmp_path, caplog):
    general = str(learnt.output.parent / "train.jsonl")
    narrow = tiny.write_rows(
        tmp_path / "narrow.jsonl", [{"audio": str(write(tmp_path / "x.wav", tone(6000))), "text": "x"}] * 4
    )
    recipe = {"model.name": str(learnt.model), "data.train": narrow, "data.language": "fr", "engine.device": "cpu"}
    recipe |= {"data.validation": {"narrow": narrow, "general": general}, "train.max_steps": 30, "train.eval_every": 30}
    forgot = tiny.run(recipe, tmp_path / "narrow", optim__lr=5e-3)
    assert "Training made 'general' worse: wer went from 0.0000" in caplog.text
    mixed = tiny.run(recipe, tmp_path / "mixed", optim__lr=5e-3, data__mix=general, data__mix_share=0.5)
    assert mixed.after["general"]["wer"] < forgot.after["general"]["wer"]
    assert mixed.after["narrow"]["wer"] == 0


def test_cer_ignores_spaces_in_scripts_without_them():
    metrics = scored("multilingual", ("你好\uff0c世界。", "你好世界"), ("你 好", "你们"), language="zh")
    assert metrics["cer"] == 1 / 6
    assert [(row["line"], row["errors"]) for row in metrics["worst"]] == [(2, 1)]


def test_a_model_may_write_the_symbols_and_language_that_it_was_taught(learnt, tmp_path):
    """The base bans a leading space and the quotation mark, as Whisper does, and has settings that cannot be saved."""
    base = shutil.copytree(learnt.model, tmp_path / "base")
    settings = json.loads((base / "generation_config.json").read_text())
    ids = AutoProcessor.from_pretrained(base).tokenizer.convert_tokens_to_ids(["Ġ", '"', "#"])
    settings |= {"begin_suppress_tokens": ids[:1], "suppress_tokens": ids[1:], "temperature": 0.2}
    (base / "generation_config.json").write_text(json.dumps(settings))
    clip = write(tmp_path / "tone.wav")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"audio": "tone.wav", "text": 'A"', "locale": "de"}])
    recipe = {"model.name": str(base), "data.train": rows, "data.validation_share": 0, "engine.device": "cpu"}
    recipe |= {"optim.lr": 2e-2, "speech.lowercase": True}
    model = tiny.run(recipe, tmp_path / "run", lora__rank=2).model
    saved = json.loads((model / "generation_config.json").read_text())
    assert (saved["suppress_tokens"], saved.get("begin_suppress_tokens"), saved["language"]) == (ids[2:], None, "de")
    speech = whisper.make_task(str(model))
    assert speech.language == "de"
    assert speech.load(speech.student, torch.float32).generation_config.suppress_tokens == ids[2:]
    whole = tiny.run(recipe, tmp_path / "whole", train__max_steps=60).model
    assert stillhouse.predict(whole, [clip]) == ['a"']
    assert stillhouse.evaluate(whole, rows, {"speech.normalizer": "none"})["cer"] == 0
