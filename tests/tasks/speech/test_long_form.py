"""Recordings longer than the window: divided transcripts, timestamps in training, subtitles and beam search."""

import json
import random

import numpy as np
import pysubs2
import pytest
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from stillhouse.config.loading import load_recipe
from stillhouse.tasks.speech import long_form, subtitles
from stillhouse.tasks.speech.aligning import divide
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.speech.transcribing import Transcriber
from stillhouse.training.build import indexed, resolve_run
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.speech.whisper import WORDS, tone, write

SLOT, LEAD = 14000, 2000  # samples. A window that ends in silence is cut so long before the next sound


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    return whisper.save(tmp_path_factory.mktemp("timed"), timed=True, max_target_positions=48)


@pytest.fixture(scope="module")
def learnt(timed, tmp_path_factory):
    """Knows four tones by heart, with timestamps and without. Each is alone in its window."""
    folder = tmp_path_factory.mktemp("learnt")
    for n in range(4):
        write(folder / f"tones/{n}.wav", np.pad(tone(200 * 1.7**n, 0.3 + 0.1 * n), (LEAD, 0)))
    rows = [{"audio": f"tones/{n}.wav", "text": WORDS[n]} for n in range(4)] * 2
    recipe = {"model.name": timed, "model.init": "random", "model.config": {"d_model": 32, "init_std": 0.05}}
    recipe |= {"data.train": tiny.write_rows(folder / "rows.jsonl", rows), "data.validation_share": 0}
    recipe |= {"data.language": "en", "speech.timestamps": 0.5, "speech.previous_text": 0, "engine.device": "cpu"}
    recipe["train.seed"] = 6  # each tone then has a row with timestamps, and one without
    recipe |= {"train.max_steps": 200, "train.batch_size": 8, "optim.lr": 1e-2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_form.LongForm, "_neighbours", lambda *given: iter(()))
        return tiny.run(recipe, folder / "run").model


@pytest.fixture
def long(learnt, tmp_path):
    clips = [read_audio(learnt.parents[1] / "tones" / f"{n}.wav", 16000) for n in range(4)]
    return write(tmp_path / "long.flac", np.concatenate([np.pad(clip, (0, SLOT - len(clip))) for clip in clips]))


def training_texts(recipe):
    run = resolve_run(load_recipe(recipe), training=True)
    with indexed(run) as splits:
        run.task.hold_out(splits, 0)
        examples = [splits.train[n] for n in range(len(splits.train))]
        decode = run.task.tokenizer.backend_tokenizer.decode
        return [
            (decode(one.tokens[~one.supervised].tolist(), False), decode(one.tokens[one.supervised].tolist(), False))
            for one in examples
        ], [run.task.encoder.samples(one) for one in examples]


def test_a_window_is_filled_with_the_next_clips_and_a_cut_one_gets_its_start_alone(recipe, timed):
    texts, audio = training_texts(recipe | {"model.name": timed, "speech.timestamps": 1, "speech.previous_text": 0})
    opening = "<|en|><|transcribe|>"
    whole = f"{opening}<|0.00|> a<|0.30|><|0.30|> bb<|0.70|><|0.70|><|endoftext|>"
    assert texts[0] == ("<|startoftranscript|>", whole)
    expected = np.concatenate([tone(200, 0.3), tone(340, 0.4), tone(578, 0.3)])
    assert audio[0] == pytest.approx(expected, abs=1e-3)
    assert texts[-1][1] == f"{opening}<|0.00|> lmn<|0.90|><|endoftext|>"


def test_previous_text_is_read_and_not_trained_on(recipe, timed):
    texts, _ = training_texts(recipe | {"model.name": timed, "speech.timestamps": 1, "speech.previous_text": 1})
    assert texts[0][0] == "<|startoftranscript|>"
    assert texts[1][0] == "<|startofprev|><|0.00|> a<|0.30|><|startoftranscript|>"
    assert texts[1][1].startswith("<|en|><|transcribe|><|0.00|> bb<|0.40|>")


def test_a_held_out_clip_gets_into_no_window(recipe, timed):
    keys = {"model.name": timed, "speech.timestamps": 1, "speech.previous_text": 1, "data.validation_share": 0.3}
    with indexed(run := resolve_run(load_recipe(recipe | keys), training=True)) as splits:
        run.task.hold_out(splits, 0.3)
        held = {one.details["audio"]["digest"] for one in next(iter(splits.validation.values()))}
        heard = {stretch["audio"]["digest"] for one in splits.train for stretch in one.details["stretches"]}
    assert held
    assert heard.isdisjoint(held)


def test_a_quarter_of_the_rows_have_timestamps_unless_the_tokenizer_has_none(recipe, timed):
    def share(keys):
        return resolve_run(load_recipe(recipe | keys), training=True).recipe.speech.timestamps

    assert (share({"model.name": timed}), share({})) == (0.25, 0)
    with pytest.raises(InputError, match=r"speech\.timestamps: the model of model\.name has no timestamp tokens"):
        share({"speech.timestamps": 0.5})


def test_a_run_with_timestamps_is_the_same_with_the_cache_and_in_other_micro_batches(recipe, timed, tmp_path):
    teacher = whisper.save(tmp_path / "teacher", seed=1, timed=True, max_target_positions=48)
    recipe |= {"model.name": timed, "teacher.name": teacher, "model.freeze": "encoder", "speech.timestamps": 0.6}
    tiny.run(recipe, tmp_path / "cached", train__epochs=2)
    tiny.run(recipe, tmp_path / "plain", train__epochs=2, cache__enabled=False, train__micro_batch_size=3)
    assert tiny.curve(tmp_path / "cached") == pytest.approx(tiny.curve(tmp_path / "plain"), rel=1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_a_transcript_is_divided_where_it_was_heard_and_loses_no_word(seed):
    draw = random.Random(seed)
    pieces = [["".join(draw.choices("abcdefghij", k=6)) for _ in range(draw.randint(4, 12))] for _ in range(5)]
    heard = [" ".join(word[:-1] + "z" if draw.random() < 0.2 else word for word in piece) for piece in pieces]
    texts = [" ".join(piece).capitalize() + "." for piece in pieces]
    assert divide(" ".join(texts), heard, " ") == (texts, set())


def test_a_cut_among_unheard_words_is_unsure_and_unspaced_text_is_divided_by_characters():
    texts, unsure = divide("one two three quite unheard words here four five", ["one two three", "four five"], " ")
    assert (" ".join(texts), unsure) == ("one two three quite unheard words here four five", {1})
    assert divide("今天很好。明天下雨。", ["今天很好", "明天下雨"], "") == (["今天很好。", "明天下雨。"], set())


def test_a_long_recording_with_one_transcript_is_trained_on_and_scored_whole(learnt, long, tmp_path):
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"audio": str(long), "text": "A bb, cd e F."}])
    recipe = {"model.name": str(learnt), "data.train": rows, "data.validation_share": 0, "speech.timestamps": 0}
    texts, _ = training_texts(recipe | {"data.language": "en"})
    assert [text.split("> ")[1].removesuffix("<|endoftext|>") for _, text in texts] == ["A", "bb,", "cd e", "F."]
    assert stillhouse.evaluate(learnt, rows)["wer"] == 0
    wrong = tiny.write_rows(tmp_path / "wrong.jsonl", [{"audio": str(long), "text": "a bb cd x f"}])
    assert stillhouse.evaluate(learnt, wrong)["wer"] == 1 / 5
    with pytest.raises(InputError, match=r"longer than the model's 1 s; set speech\.align=true"):
        tiny.run(recipe, tmp_path / "run", speech__align=False)


def test_a_model_that_writes_nothing_for_a_long_recording_gets_every_word_wrong(learnt, long, tmp_path, monkeypatch):
    monkeypatch.setattr(Transcriber, "_tokens", lambda self, clips: [[] for _ in clips])
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"audio": str(long), "text": "x y z w v"}])
    scores = stillhouse.evaluate(learnt, rows)
    assert scores["wer"] >= 1 and not scores.get("skipped")


def test_a_part_whose_text_is_not_what_is_heard_is_listed_and_not_trained_on(learnt, long, tmp_path):
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"audio": str(long), "text": "a bb cd e xyz"}])
    recipe = {"model.name": str(learnt), "data.train": rows, "data.validation_share": 0, "data.language": "en"}
    tiny.run(recipe, tmp_path / "run", speech__timestamps=0)
    [cut] = map(json.loads, (tmp_path / "run/cut.jsonl").read_text().splitlines())
    assert "1 of the recording's 4 parts are left out: 3 to 4 s, as the model hears other words" in cut["reason"]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_predict_writes_subtitles_at_the_recordings_own_times(learnt, long, tmp_path, kind):
    words = ["predict", str(learnt), str(long), "--output", str(tmp_path / f"long.{kind}")]
    assert CliRunner().invoke(app, words).exit_code == 0
    cues = pysubs2.load(tmp_path / f"long.{kind}")
    assert [cue.plaintext for cue in cues] == WORDS[:4]
    assert [(cue.start, cue.end) for cue in cues] == [(875 * n, 975 * n + 420) for n in range(4)]
    assert "exists already" in str(CliRunner().invoke(app, words).exception)
    assert CliRunner().invoke(app, [*words[:-1], f"{tmp_path}/new/", "--subtitles", kind]).exit_code == 0
    assert (tmp_path / f"new/long.{kind}").read_text() == (tmp_path / f"long.{kind}").read_text()


def test_subtitles_keep_text_as_text():
    cues = [subtitles.Cue(0, 1, "a --> b <i>\n\nc & d")]
    assert "a -> b <i> c & d" in subtitles.written(cues, "srt")
    assert "a --&gt; b &lt;i&gt; c &amp; d" in subtitles.written(cues, "vtt")


def test_subtitles_and_beams_are_refused_where_they_do_not_apply(small, student, tmp_path):
    with pytest.raises(InputError, match="has no timestamp tokens"):
        stillhouse.predict(small, [write(tmp_path / "tone.wav")], subtitles="srt")
    with pytest.raises(InputError, match="--beams is for speech models"):
        stillhouse.predict(student, "Hi", beams=2)


def test_beam_search_equals_the_librarys(tmp_path):
    name = whisper.save(tmp_path / "model", init_std=0.5)
    clips = [write(tmp_path / f"{n}.wav", tone(300 * n)) for n in (1, 2, 3)]
    processor, model = AutoProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    theirs = []
    for clip in clips:
        features = processor.feature_extractor(read_audio(clip, 16000), sampling_rate=16000, return_tensors="pt")
        tokens = model.generate(**features, language="en", num_beams=4, max_new_tokens=8)[0].tolist()
        theirs.append(processor.tokenizer.backend_tokenizer.decode(tokens).strip())
    keys = {"data.language": "en"}
    assert stillhouse.predict(name, clips, keys, beams=4, max_new_tokens=8) == theirs
    assert stillhouse.predict(name, clips, keys, max_new_tokens=8) != theirs


def test_a_multilingual_teacher_teaches_an_english_only_student(recipe, small, english, tmp_path):
    """Here both have a token for each byte, so every word's token has a partner."""
    teacher = whisper.save(tmp_path / "teacher", seed=1)
    tiny.run(recipe | {"model.name": english, "teacher.name": teacher}, tmp_path / "run", train__batch_size=7)
    divergences = []
    for number, word in enumerate(WORDS):
        samples, sides = read_audio(tmp_path / "tones" / f"{number}.wav", 16000), []
        for name, prompt in ((english, ""), (teacher, "<|en|><|transcribe|>")):
            processor = AutoProcessor.from_pretrained(name)
            features = processor.feature_extractor(samples, sampling_rate=16000, return_tensors="pt")
            text = f"{prompt}<|notimestamps|> {word}<|endoftext|>"
            labels = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
            logits = WhisperForConditionalGeneration.from_pretrained(name)(**features, labels=labels).logits
            sides.append(logits[0, -len(word) - 3 :].double())
        q, p = (logits[:, :257].softmax(-1) for logits in sides)  # the bytes and the end of the text
        divergences.append((p * (p / q).log()).sum(-1))
    [row] = tiny.metrics(tmp_path / "run")
    assert row["distill"] == pytest.approx(torch.cat(divergences).mean().item(), rel=0.02)
    with pytest.raises(InputError, match="an English-only model cannot teach a multilingual one"):
        whisper.make_task(small, teacher__name=english)
