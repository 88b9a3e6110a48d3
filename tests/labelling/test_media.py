import base64
import json
import math
import shutil

import numpy as np
import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.data.example import Example
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.vision.encoding import pictures_of
from stillhouse.tasks.vision.labelling import VisionLabeller
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fine_tuned(folder, model, rows, keys):
    keys |= {"model.name": model, "data.train": rows, "data.validation_share": 0, "train.batch_size": 4}
    return tiny.run(keys | {"optim.lr": 1e-2, "engine.device": "cpu"}, folder / "run").model


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hearing")
    rows = [row | {"language": ("en", "de")[n % 2]} for n, row in enumerate(read_manifest(folder))]
    rows = tiny.write_rows(folder / "rows.jsonl", rows)
    return fine_tuned(folder, whisper.save(folder / "random"), rows, {"train.max_steps": 120})


def read_manifest(folder):
    whisper.manifest(folder, 4)
    return read(folder / "train.jsonl")


def test_a_folder_of_recordings_becomes_a_manifest_that_may_move_with_it(hearing, tmp_path):
    read_manifest(root := tmp_path / "before")
    (root / "tones" / "broken.wav").write_text("not audio")
    whisper.write(root / "tones" / "deep" / "silent.flac", np.zeros(4000, np.float32))
    (root / "deep" / "down").mkdir(parents=True)
    (root / "link").symlink_to("deep/down")
    metrics = stillhouse.label(hearing, root / "tones", output=root / "link" / "labels.jsonl")
    assert (metrics["kept"], metrics["rejected"]) == (4, {"unusable": 2})
    output = root.rename(tmp_path / "after") / "link" / "labels.jsonl"
    rows = read(output)
    assert [row["text"] for row in rows] == whisper.WORDS[:4]
    assert [row["language"] for row in rows] == ["en", "de", "en", "de"]
    assert rows[0].keys() == {"audio", "text", "language", "labelled"}
    scored = stillhouse.evaluate(hearing, output)
    assert (scored["examples"], scored["wer"]) == (4, 0)
    reasons = [row["reason"] for row in read(output.with_name("labels.jsonl.rejected"))]
    assert "cannot be decoded" in reasons[0] and "silent" in reasons[1]

    shutil.copy(tmp_path / "after/tones/1.wav", tmp_path / "after/tones/0.wav")
    stillhouse.label(hearing, tmp_path / "after/tones/*.wav", output=output)
    assert [row["text"] for row in read(output)] == ["bb", "bb", "cd e", "f"]


def test_references_and_recordings_inside_the_data(hearing, tmp_path):
    rows = read_manifest(tmp_path)
    rows[0] = {"path": rows[0]["audio"], "sentence": "A!", "speaker": "x"}
    rows[1]["text"] = "other words"
    rows[2] = {"audio": {"array": read_audio(tmp_path / rows[2]["audio"], 16000).tolist(), "sampling_rate": 16000}}
    data, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out" / "labels.jsonl"
    metrics = stillhouse.label(hearing, data, output=output, max_wer=0.5)
    assert (metrics["rejected"], metrics["wer"]) == ({"wer": 1}, 2 / 4)
    first, inside, _ = read(output)
    assert (first["audio"], first["speaker"], first["labelled"]["reference"]) == ("../tones/0.wav", "x", "A!")
    assert inside["audio"].startswith("labels.jsonl.media/")
    assert stillhouse.evaluate(hearing, output)["wer"] == 0
    with pytest.raises(InputError, match="--prompt does not apply"):
        stillhouse.label(hearing, data, output=output, prompt="Hello")


def test_a_long_recording_becomes_segments_that_cover_it(hearing, tmp_path):
    pause = np.zeros(4800, np.float32)
    path = whisper.write(tmp_path / "long.wav", np.concatenate([whisper.tone(200, 0.55), pause] * 4))
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"audio": "long.wav", "start": 0.85, "end": 3.4}])
    for spec, skipped in ((path, 0), (data, 13600)):
        output = tmp_path / f"{skipped}.jsonl"
        stillhouse.label(hearing, spec, {"data.language": "en", "train.batch_size": 2}, output=output)
        speech = whisper.make_task(hearing)
        clips = [speech.encoder.samples(example) for example in whisper.read(speech, output)]
        assert len(clips) >= 3
        np.testing.assert_array_equal(np.concatenate(clips), read_audio(path, 16000)[skipped:])


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    rows = [{"image": tiny_vision.noise(folder / "a.png"), "question": ask, "answer": ask * 3} for ask in "ab"]
    model = tiny_vision.save(folder / "random", *tiny_vision.smolvlm())
    return fine_tuned(folder, model, tiny.write_rows(folder / "rows.jsonl", rows), {"train.max_steps": 100})


def test_a_folder_of_images_is_asked_the_prompt(seeing, tmp_path):
    (tmp_path / "images").mkdir()
    tiny_vision.noise(tmp_path / "images" / "a.png")
    (tmp_path / "images" / "broken.png").write_text("no image")
    output = tmp_path / "out" / "labels.jsonl"
    assert stillhouse.label(seeing, tmp_path / "images", output=output, prompt="b")["rejected"] == {"unusable": 1}
    [row] = read(output)
    shown = [{"type": "image", "image": "../images/a.png"}, {"type": "text", "text": "b"}]
    assert row["messages"] == [{"role": "user", "content": shown}, {"role": "assistant", "content": "bbb"}]
    assert row["labelled"]["confidence"] == pytest.approx(math.exp(-stillhouse.evaluate(seeing, output)["loss"]), 1e-3)
    with pytest.raises(stillhouse.StillhouseError, match="cut_off 1"):
        stillhouse.label(seeing, tmp_path / "images", output=tmp_path / "cut.jsonl", prompt="b", max_new_tokens=2)


def test_training_shows_what_the_teacher_was_shown(seeing, tmp_path, monkeypatch):
    for n in range(3):
        tiny_vision.noise(tmp_path / f"{n}.png", n)
    tiny_vision.counting_video(tmp_path / "clip.mp4")
    inline = "data:image/png;base64," + base64.b64encode((tmp_path / "2.png").read_bytes()).decode()
    rows = [
        {"images": ["0.png", "1.png", "2.png"], "image_mask": [1, 0, 1], "question": "a"},
        {"video": "clip.mp4", "start": 1, "end": 3, "question": "a"},
        {"images": ["1.png", "0.png"], "question": "Is <image> like <image>?"},
        {"image": inline, "instruction": "b", "input": "c"},
    ]
    answers = [{"answer": "x"}] * 3 + [{"output": "x"}]
    vision = tiny_vision.make_task(seeing)
    expected = tiny_vision.encode(vision, tmp_path, *(row | given for row, given in zip(rows, answers, strict=True)))

    def row(self, question, label, own=VisionLabeller.row):
        label.text, label.ended = "x", True  # whatever this model makes of them
        return own(self, question, label)

    monkeypatch.setattr(VisionLabeller, "row", row)
    output = tmp_path / "out" / "labels.jsonl"
    stillhouse.label(seeing, tiny.write_rows(tmp_path / "rows.jsonl", rows), output=output, max_new_tokens=3)
    found = list(vision.encode(vision.open(str(output), "data.train", "train").records(), ""))
    for ours, theirs in zip(found, [one for one in expected if isinstance(one, Example)], strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        assert [one.tobytes() for one in pictures_of(ours)] == [one.tobytes() for one in pictures_of(theirs)]


@pytest.mark.parametrize("layout", ["subtitles", "kaldi"])
def test_a_corpus_is_cut_where_it_says(hearing, tmp_path, layout):
    whisper.write(tmp_path / "set" / "talk.wav", whisper.tone(200, 0.8))
    cues = "1\n00:00:00,000 --> 00:00:00,300\na\n\n2\n00:00:00,400 --> 00:00:00,800\nbb\n"
    kaldi = {"wav.scp": "r talk.wav\n", "segments": "u1 r 0 0.3\nu2 r 0.4 0.8\n"}
    for name, text in (kaldi if layout == "kaldi" else {"talk.srt": cues}).items():
        (tmp_path / "set" / name).write_text(text)
    stillhouse.label(hearing, tmp_path / "set", output=tmp_path / "labels.jsonl")
    assert [(row["offset"], row["duration"]) for row in read(tmp_path / "labels.jsonl")] == [(0, 0.3), (0.4, 0.4)]
    if layout == "subtitles":
        whisper.write(tmp_path / "set" / "bare.wav", whisper.tone(340, 0.4))
        stillhouse.label(hearing, tmp_path / "set", output=tmp_path / "all.jsonl")
        assert [row["audio"] for row in read(tmp_path / "all.jsonl")] == ["set/bare.wav", "set/talk.wav"]
