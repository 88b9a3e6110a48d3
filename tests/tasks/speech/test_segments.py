"""Each transcript gets its own part of its recording: by times, a channel, cues or Kaldi's tables."""

import shutil

import numpy as np
import pytest

from stillhouse import InputError
from stillhouse.data.records import Problem
from stillhouse.tasks.speech.audio import read_audio
from tests import tiny
from tests.tasks.speech import whisper

CASES = tiny.CASES / "speech"
LOW, HIGH = (read_audio(CASES / f"{name}.wav", 16000) for name in ("low", "high"))
CUES = "".join(
    f"{n}\n00:00:0{n * 0.4:.3f} --> 00:00:0{n * 0.4 + 0.3:.3f}\n{text}\n\n" for n, text in enumerate("abcde")
)


@pytest.fixture(scope="module")
def speech(small):
    return whisper.make_task(small)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CASES, tmp_path / "speech")


def read(speech, spec):
    items = []
    for record in speech.open(str(spec), "data.train", "train").records():
        items += [record] if isinstance(record, Problem) else speech.encode([record], "")
    return items


def clips(examples):
    return [(one.details["text"], one.details["offset"], one.details["samples"] / 16000) for one in examples]


def assert_low_then_high(speech, examples):
    assert [example.details["text"] for example in examples] == ["low", "high"]
    for example, tone in zip(examples, (LOW, HIGH), strict=True):
        samples = speech.encoder.samples(example)
        assert len(samples) == (6400 if "then" in example.details["audio"]["path"] else len(tone))
        np.testing.assert_allclose(samples[100:6300], tone[100:6300], atol=0.02)


@pytest.mark.parametrize("name", ["mono.jsonl", "times.jsonl", "channels.jsonl", "low-then-high.srt"])
def test_each_transcript_gets_its_own_sound(speech, name):
    assert_low_then_high(speech, read(speech, CASES / name))


@pytest.mark.parametrize(
    ("audio", "low", "high"),
    [
        ("low-then-high.wav", {"begin_ms": 0, "end_ms": 400}, {"segment_start": "00:00:00,400", "dur": "0.4"}),
        ("low-left-high-right.wav", {"channel_id": "A"}, {"audio_channel": "right"}),
    ],
)
def test_other_names_for_times_and_channels(speech, folder, audio, low, high):
    rows = [{"audio": audio, "text": "low"} | low, {"audio": audio, "text": "high"} | high]
    assert_low_then_high(speech, whisper.encode(speech, folder, *rows))


def test_times_in_samples_and_a_channel_that_is_not_there_are_listed(speech, folder):
    rows = [{"start_sample": 0, "end_sample": 6400}, {"audio": "low-left-high-right.wav", "channel": 2}]
    first, second = whisper.encode(speech, folder, *(row | {"text": "a"} for row in rows))
    assert "must be seconds" in first.reason and "no channel 2" in second.reason


def test_channels_that_cancel_give_the_sound(speech, tmp_path):
    for example in read(speech, CASES / "inverted.jsonl"):
        assert np.abs(speech.encoder.samples(example)).max() == pytest.approx(0.37, abs=0.01)
    whisper.write(tmp_path / "a.flac", np.stack([LOW, -0.9 * LOW], 1), layout="stereo")
    np.testing.assert_allclose(read_audio(tmp_path / "a.flac", 16000), LOW, atol=1e-3)


def test_near_misses_of_control_tokens_are_listed(speech, tmp_path):
    others = whisper.encode(
        speech, tmp_path, *({"text": text} for text in ("< |en| > a", "a <endoftext|>", "1 < 2 | 3"))
    )
    for problem in [*read(speech, CASES / "look-alikes.jsonl"), *others[:2]]:
        assert "control token" in problem.reason
    assert others[2].details["text"] == "1 < 2 | 3"


def test_a_clip_without_speech_is_kept_when_asked(small, speech, tmp_path):
    assert "speech.keep_empty" in read(speech, CASES / "no-speech.jsonl")[1].reason
    keeping = whisper.make_task(small, speech__keep_empty=True)
    empty = read(keeping, CASES / "no-speech.jsonl")[1]
    assert (empty.supervised.sum(), empty.tokens[-1]) == (4, keeping.prompts.end)
    whisper.write(tmp_path / "quiet.wav", np.zeros(800))
    silent, *others = whisper.encode(keeping, tmp_path, {"audio": "quiet.wav", "sentence": " "}, {"text": None}, {})
    assert silent.supervised.sum() == 4 and all(isinstance(one, Problem) for one in others)


def test_webvtt_with_a_language_in_its_name(speech, folder):
    cues = "WEBVTT\n\nNOTE a\n\n00:00.000 --> 00:00.400 line:0\n<v Ann>low\n\n"
    cues += "NOTE later\n\nb\n00:00.400 --> 00:00.800\n<i>h&#105;gh</i>\n"
    (folder / "low-then-high.en.vtt").write_text(cues)
    assert_low_then_high(speech, read(speech, folder / "low-then-high.en.vtt"))


@pytest.mark.parametrize(
    "cues",
    [
        {"subtitles": "talk.srt"},
        {"segments": [{"start": n * 0.4, "end": n * 0.4 + 0.3, "text": text} for n, text in enumerate("abcde")]},
        {"chunks": [{"timestamp": [n * 0.4, n * 0.4 + 0.3], "text": text} for n, text in enumerate("abcde")]},
    ],
)
def test_a_long_recording_is_cut_at_its_cues_which_can_be_joined(small, speech, tmp_path, cues):
    whisper.write(tmp_path / "talk.wav", whisper.tone(seconds=2))
    (tmp_path / "talk.srt").write_text(CUES)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"audio": "talk.wav", "text": "a b c d e"} | cues])
    assert clips(read(speech, rows)) == [(text, pytest.approx(n * 0.4), 0.3) for n, text in enumerate("abcde")]
    joining = whisper.make_task(small, speech__join_cues=True)
    assert clips(read(joining, rows)) == [("a b", 0, 0.7), ("c d", 0.8, 0.7), ("e", 1.6, 0.3)]


def test_cues_are_not_joined_across_one_that_is_unusable_and_a_changed_cue_is_new_data(small, tmp_path):
    whisper.write(tmp_path / "talk.wav", whisper.tone(seconds=2))
    (tmp_path / "talk.srt").write_text(CUES)
    joining = whisper.make_task(small, speech__join_cues=True)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"audio": "talk.wav", "subtitles": "talk.srt"}])
    before = joining.open(rows, "data.train", "train").fingerprint()
    (tmp_path / "talk.srt").write_text(CUES.replace("00:00:00.700", "00:00:00.100"))
    first, problem, *rest = read(joining, rows)
    assert [text for text, *_ in clips([first, *rest])] == ["a", "c d", "e"] and "cue 2" in problem.reason
    assert joining.open(rows, "data.train", "train").fingerprint() != before


def kaldi(folder, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tables.items():
        (folder / name.replace("_", ".")).write_text(text)
    return folder


@pytest.mark.parametrize(
    "tables",
    [
        {"wav_scp": "u1 low.wav\nu2 flac -c -d -s high.wav |\n"},
        {"wav_scp": "r low-then-high.wav\n", "segments": "u2 r 0.4 -1\nu1 r 0.00 0.40\n"},
        {"wav_scp": "".join(f"u{n} /bin/sph2pipe -f wav -p -c {n} low-left-high-right.wav |\n" for n in (1, 2))},
    ],
)
def test_kaldi_folders(speech, folder, tables):
    kaldi(folder / "data" / "train", text="u1 low\nu2\thigh\n", utt2spk="u1 ann\nu2 bo\n", **tables)
    kaldi(folder / "data" / "dev", text="u1 other\n", wav_scp="u1 low.wav\n")
    for spec in ("data", "data/train", "data/train/wav.scp"):
        assert_low_then_high(speech, read(speech, folder / spec))
    records = speech.open(str(folder / "data"), "data.train", "train").records()
    assert [record.fields["speaker"] for record in records] == ["ann", "bo"]


def test_what_a_kaldi_folder_lacks_is_listed_and_no_command_is_run(speech, folder):
    recordings = "a sox low.wav -t wav - speed 0.9 |\nc low.wav\n"
    problems = read(speech, kaldi(folder / "set", text="a low\nb high\n", wav_scp=recordings))
    for problem, reason in zip(
        problems, ["never run", "'b' has no line in wav.scp", "'c' has no line in `text`"], strict=True
    ):
        assert reason in problem.reason
    with pytest.raises(InputError, match="text:2: 'a' is on line 1 too"):
        read(speech, kaldi(folder / "set", text="a low\na high\n"))


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_a_number_that_ends_a_cue_is_kept(speech, folder, suffix):
    text = "1\n00:00:00.000 --> 00:00:00.400\nPart\n7\n\n2\n00:00:00.400 --> 00:00:00.800\nPart\n8\n"
    (path := folder / f"low{suffix}").write_text("WEBVTT\n\n" * (suffix == ".vtt") + text)
    assert [one.details["text"] for one in read(speech, path)] == ["Part 7", "Part 8"]


def test_captions_that_time_each_word_and_scroll_give_each_word_once(speech, folder):
    (path := folder / "low-then-high.en.vtt").write_text(
        "WEBVTT\nKind: captions\n\n"
        "00:00:00.000 --> 00:00:00.390 align:start position:0%\n \n"
        "ab<00:00:00.100><c> cd</c><00:00:00.200><c> e</c>\n\n"
        "00:00:00.390 --> 00:00:00.400 align:start position:0%\nab cd e\n \n\n"
        "00:00:00.400 --> 00:00:00.800 align:start position:0%\nab cd e\nfg<00:00:00.600><c> h</c>\n"
    )
    assert clips(read(speech, path)) == [("ab cd e", 0, 0.39), ("fg h", 0.4, 0.4)]
