import json
import os
import shutil
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.data.records import Problem
from stillhouse.tasks.speech.encoding import ASSUMED_ENGLISH, CAPITALS
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.speech.whisper import encode, encoded, make_task, read, tone, write


@pytest.fixture(scope="module")
def speech(small):
    return make_task(small)


def spelt(speech, ids):
    return "".join(speech.tokenizer.convert_ids_to_tokens(list(map(int, ids))))


def texts(examples):
    return [example.details["text"] for example in examples]


def test_each_row_has_its_own_prompt_one_start_and_its_end_as_a_target(small, tmp_path):
    speech = make_task(small, data__language="French")
    rows = [
        {"text": "oui"},
        {"text": "j", "language": "de-AT"},
        {"text": "no", "translation": "x", "task": "translate"},
    ]
    batch = speech.collate(encode(speech, tmp_path, *rows), None)
    expected = ["<|fr|><|transcribe|>%sĠoui", "<|de|><|transcribe|>%sĠj", "<|fr|><|translate|>%sĠx"]
    for row, text in enumerate(text % "<|notimestamps|>" for text in expected):
        assert spelt(speech, batch.targets[batch.example_ids == row]) == f"{text}<|endoftext|>"
        inputs = batch.inputs["decoder_input_ids"].flatten()[batch.positions[batch.example_ids == row]]
        assert spelt(speech, inputs) == f"<|startoftranscript|>{text}"


def test_an_english_only_model_gets_no_language_or_task(english, tmp_path):
    speech = make_task(english, data__language="en")
    example, french = encode(speech, tmp_path, {"text": "a"}, {"text": "a", "language": "fr"})
    assert spelt(speech, example.tokens) == "<|startoftranscript|><|notimestamps|>Ġa<|endoftext|>"
    assert "only English" in french.reason
    for keys in ({"data.language": "fr"}, {"speech.task": "translate"}):
        with pytest.raises(InputError, match=f"{next(iter(keys))}: .*multilingual"):
            make_task(english, **keys)


def test_limits_of_30_seconds_and_448_tokens(tmp_path):
    speech = make_task(whisper.save(tmp_path / "model", seconds=30, max_target_positions=448), speech__align=False)
    for name, seconds in {"30.wav": 30, "31.wav": 31, "padded.wav": 30.05}.items():
        write(tmp_path / name, tone(seconds=seconds))
    rows = [{"audio": name, "text": "a"} for name in ("30.wav", "31.wav", "padded.wav")]
    kept, long, cut, padded, full, over = encode(speech, tmp_path, *rows, {"text": "a" * 442}, {"text": "a" * 443})
    assert kept.details["samples"] == padded.details["samples"] == 480_000
    assert (long.line, long.cut) == (2, False)
    assert "longer than the model's 30 s" in long.reason
    assert (cut.line, cut.cut) == (3, True)
    assert len(full.tokens) == 448
    assert "449 tokens" in over.reason


def wav_header(rate, size):
    return struct.pack(
        "<4sI4s4sIHHIIHH4sI", b"RIFF", size + 36, b"WAVE", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size
    )


@pytest.mark.parametrize(("rate", "reason"), [(16000, "longer than"), (1, "under the limit")])
def test_hours_of_audio_are_refused_in_bounded_memory(small, tmp_path, rate, reason):
    speech = make_task(small, speech__align=False)
    with (tmp_path / "hours.wav").open("wb") as file:
        file.write(wav_header(rate, 2**28))
        file.truncate(44 + 2**28)
    tracemalloc.start()
    (problem,) = encode(speech, tmp_path, {"audio": "hours.wav", "text": "a"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert reason in problem.reason and peak < 5_000_000


@pytest.mark.parametrize("missing", [None, "", float("nan")])
def test_a_missing_value_means_the_same_in_every_format(speech, tmp_path, missing):
    rows = [{"offset": missing, "duration": 0.2}, {"offset": missing, "start": 0.4}, {"start": missing, "end": 0.2}]
    examples = encode(speech, tmp_path, *(row | {"text": missing, "sentence": 2.5} for row in rows))
    assert [(one.details["offset"], one.details["samples"]) for one in examples] == [(0, 3200), (0.4, 1600), (0, 3200)]
    assert texts(examples) == ["2.5"] * 3


@pytest.mark.parametrize("line", ["{0}|{1}", "{0}|{1}|{1} too", "{0}|{1}|anna", "\ufeff{0}|anna|{1}", "{0}||{1}"])
def test_a_speakers_name_is_not_taken_for_the_transcript(speech, tmp_path, line):
    said = ["a b", "c d", "e f"]
    for number in range(3):
        write(tmp_path / "wavs" / f"{number}.wav")
    (tmp_path / "metadata.csv").write_text("\n".join(line.format(*row) for row in enumerate(said)), "utf-8")
    assert texts(read(speech, tmp_path)) == said


def test_bad_rows_are_listed_before_the_first_step(recipe, tmp_path):
    (tmp_path / "nothing.wav").touch()
    (tmp_path / "header.wav").write_bytes(encoded(tone())[:78])
    (tmp_path / "page.mp3").write_text("<html>Not found</html>")
    write(tmp_path / "silent.wav", 0 * tone())
    write(tmp_path / "nan.wav", np.nan * tone(), codec="pcm_f32le")
    write(tmp_path / "long.wav", tone(seconds=2))
    bad = [
        ({"audio": "absent.wav"}, "missing"),
        ({"audio": "tones"}, "missing"),
        ({"audio": "a\0" + "b" * 5000}, "missing"),
        ({"audio": 7}, "not a path"),
        ({"audio": "s3://bucket/a.wav"}, "download it"),
        ({"audio": "nothing.wav"}, "empty"),
        ({"audio": "header.wav"}, "empty"),
        ({"audio": "page.mp3"}, "cannot be decoded"),
        ({"audio": "silent.wav"}, "silent"),
        ({"audio": "nan.wav"}, "not finite"),
        ({"audio": "long.wav"}, "no part of the recording can be used"),
        ({"audio": {"array": [0.1, "x"]}}, "must be numbers"),
        ({"offset": 0.1, "duration": 0.9}, "ends before"),
        ({"offset": "1,5"}, "must be seconds"),
        ({"text": " "}, "`text` is empty"),
        ({"text": ["a"]}, "not text"),
        ({"text": "<|startoftranscript|>"}, "control token"),
        ({"language": "klingon"}, "no language 'klingon'"),
    ]
    del recipe["data.language"]
    good = {"audio": "tones/0.wav", "text": "a"}
    tiny.write_rows(recipe["data.train"], [*(good | row for row, _ in bad), good])
    with pytest.raises(InputError, match=f"{len(bad)} of {len(bad) + 1} rows are unusable"):
        tiny.run(recipe, tmp_path / "run")
    listed = list(map(json.loads, (tmp_path / "run" / "skipped.jsonl").read_text().splitlines()))
    for line, (problem, (_, reason)) in enumerate(zip(listed, bad, strict=True), 1):
        assert problem["line"] == line
        assert reason in problem["reason"]


def test_an_unnamed_language_and_capitals_are_pointed_out(speech, small, tmp_path):
    _, hindi = encode(speech, tmp_path, {"text": "YES"}, {"text": "काम"})
    assert "set data.language" in hindi.reason
    assert set(speech.notices()) == {ASSUMED_ENGLISH, CAPITALS}
    told = make_task(small, data__language="en", speech__lowercase=True)
    assert "Ġyes" in spelt(told, encode(told, tmp_path, {"text": "YES"})[0].tokens)
    assert told.notices() == []


def test_common_voice(speech, tmp_path):
    write(tmp_path / "clips" / "1.mp3")
    for name in ("train", "dev", "test", "validated"):
        (tmp_path / f"{name}.tsv").write_text(f'client_id\tpath\tsentence\tlocale\n9f\t1.mp3\t"{name}\tde\n')
    [example] = read(speech, tmp_path)
    assert (example.details["text"], example.details["language"]) == ('"train', "de")
    assert texts(read(speech, tmp_path, "validation") + read(speech, tmp_path / "test.tsv")) == ['"dev', '"test']


def test_librispeech(speech, tmp_path):
    (tmp_path / "SPEAKERS.TXT").write_text("; ID | SEX")
    for part, suffix in (("train-clean-100", ".flac"), ("dev-clean", ".wav")):
        chapter = write(tmp_path / part / "19" / "198" / f"19-198-0000{suffix}").parent
        (chapter / "19-198.trans.txt").write_text(f"19-198-0000 A {part[:3]}\r\n\r\n19-198-0001 LOST\r\n")
    example, lost = read(speech, tmp_path)
    assert example.details["text"] == "A tra"
    assert (lost.line, lost.reason.endswith("19-198-0001.flac")) == (3, True)
    assert texts(read(speech, tmp_path, "validation")[:1] + read(speech, tmp_path / "dev-clean")[:1]) == ["A dev"] * 2


def test_folders_with_metadata(speech, tmp_path):
    for split in ("train", "validation"):
        write(tmp_path / "set" / split / "sub" / "é.wav")
        (tmp_path / "set" / split / "metadata.csv").write_text(
            f"file_name,transcription\nsub\\e\u0301.wav,{split[0]}\n"
        )
        (tmp_path / "set" / split / "notes.txt").write_text("Recorded in May.")
    assert texts(read(speech, tmp_path / "set") + read(speech, tmp_path / "set", "validation")) == ["t", "v"]
    write(tmp_path / "lj" / "wavs" / "LJ001-0001.wav")
    (tmp_path / "lj" / "metadata.csv").write_text('LJ001-0000|Lost|Lost\nLJ001-0001|"In 1, a|"In one, a\n')
    lost, example = read(speech, tmp_path / "lj")
    assert (lost.line, example.details["text"]) == (1, '"In 1, a')


def test_nemo_segments(speech, tmp_path):
    write(tmp_path / "talk.flac", np.concatenate([tone(300, 3), tone(900, 1)]))
    row = {"audio_filepath": str(tmp_path / "talk.flac"), "offset": 3.0, "duration": 0.5, "text": 7}
    [example] = read(speech, tiny.write_rows(tmp_path / "manifest.json", [row]))
    np.testing.assert_allclose(speech.encoder.samples(example), tone(900), atol=1e-3)
    assert example.details["text"] == "7"


@pytest.mark.parametrize(
    "audio", [{"bytes": encoded(tone(), ".flac"), "path": "a.flac"}, {"array": tone().tolist(), "sampling_rate": 16000}]
)
def test_audio_inside_parquet(speech, tmp_path, audio):
    row = {"path": "/on/another/machine.flac", "audio": audio, "sentence": "a"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    [example] = read(speech, tmp_path / "rows.parquet")
    np.testing.assert_allclose(speech.encoder.samples(example), tone(), atol=1e-3)


def test_a_hub_data_set(small, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"audio": {"bytes": encoded(tone()), "path": None}, "text": "a"}])
    rows.cast_column("audio", datasets.Audio(decode=False)).save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.load_from_disk(tmp_path / "saved"))
    assert stillhouse.evaluate(small, "owner/tones@test")["examples"] == 1


def test_the_index_sees_recordings_come_and_change(small, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"clip": name, "words": "a"} for name in ("a.wav", "b.wav")])
    write(tmp_path / "a.wav")
    with pytest.raises(InputError, match=r"only clip, words; set data\.columns\.audio"):
        stillhouse.evaluate(small, rows)
    keys = {"data.columns": {"audio": "Clip", "text": "words"}, "data.max_unusable": 1}
    assert stillhouse.evaluate(small, rows, keys)["examples"] == 1
    before = write(tmp_path / "b.wav").stat()
    assert stillhouse.evaluate(small, rows, keys)["examples"] == 2
    os.utime(write(tmp_path / "b.wav", 0 * tone()), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stillhouse.evaluate(small, rows, keys)["examples"] == 1


def test_a_run_resumes_on_moved_recordings_but_not_on_other_ones(recipe, tmp_path):
    result = tiny.run(recipe, tmp_path / "run")
    shutil.copytree(tmp_path / "tones", tmp_path / "moved" / "tones")
    recipe["data.train"] = str(shutil.copy(recipe["data.train"], tmp_path / "moved"))
    assert tiny.run(recipe, tmp_path / "run") == result
    write(tmp_path / "moved" / "tones" / "0.wav", tone(1000, 0.3))
    with pytest.raises(InputError, match="other examples"):
        tiny.run(recipe, tmp_path / "run")


def test_a_recording_that_changes_during_a_run_is_named(speech, tmp_path):
    examples = encode(speech, tmp_path, {"text": "a"})
    write(tmp_path / "tone.wav", tone(seconds=0.1))
    with pytest.raises(InputError, match="line 1: the recording changed"):
        speech.collate(examples, 0)
    (tmp_path / "tone.wav").unlink()
    with pytest.raises(InputError, match=r"tone\.wav has gone"):
        speech.collate(examples, 0)


@pytest.mark.skipif(not tiny.SHARED.is_dir(), reason="needs the real data sets")
def test_the_real_librispeech_tree_equals_its_manifest(tmp_path):
    speech = make_task(whisper.save(tmp_path, seconds=30, max_target_positions=448))
    tree, listed = (read(speech, tiny.SHARED / "librispeech" / name) for name in ("validation", "validation.jsonl"))
    assert not any(isinstance(row, Problem) for row in tree)
    assert sorted((e.group, e.details["text"]) for e in tree) == sorted((e.group, e.details["text"]) for e in listed)
    assert len(tree) == 45


def test_a_corpus_never_gives_another_split_than_the_one_asked_for(speech, tmp_path):
    write(tmp_path / "train" / "a.wav")
    (tmp_path / "train" / "metadata.csv").write_text("file_name,text\na.wav,t\n")
    with pytest.raises(InputError, match="no validation split"):
        read(speech, tmp_path, "validation")
    write(tmp_path / "validation" / "a.wav")
    tiny.write_rows(tmp_path / "validation" / "metadata.jsonl", [{"file_name": "a.wav", "text": "v"}])
    assert texts(read(speech, tmp_path, "validation")) == ["v"]


def test_translation_rows(speech, tmp_path):
    rows = [{"source_lang": "de", "target_lang": "en"}, {"task": "Translation", "locale": "fr", "translation": "b"}]
    rows += [{"task": "translate", "locale": "fr", "translation": ""}, {"source_lang": "en", "target_lang": "de"}]
    nemo, named, *bad = encode(speech, tmp_path, *({"text": "a"} | row for row in [*rows, {"task": "translate"}]))
    assert "<|de|><|translate|>" in spelt(speech, nemo.tokens)
    assert "<|fr|><|translate|><|notimestamps|>Ġb" in spelt(speech, named.tokens)
    for problem, reason in zip(bad, ["`translation` is empty", "English only", "set data.language"], strict=True):
        assert reason in problem.reason


def test_the_runs_language_stands_in_for_unknown_ones_and_general_data_keeps_its_own(small, tmp_path):
    speech = make_task(small, data__language="fr", speech__task="translate", speech__lowercase=True)
    [kabyle] = encode(speech, tmp_path, {"text": "Azul", "locale": "kab"})
    assert (kabyle.details["language"], kabyle.details["text"]) == ("fr", "Azul")
    assert speech.notices() == ["The model has no language 'kab', so those rows count as 'fr'."]
    for name in ("19-198-0000", "mine"):
        write(tmp_path / "general" / f"{name}.flac")
    (tmp_path / "general" / "19-198.trans.txt").write_text("19-198-0000 YES\nmine OUI\n")
    mixed = speech.encode(speech.open(str(tmp_path / "general"), "data.mix", "train").records(), "mix")
    found = [[example.details[name] for name in ("language", "goal", "text")] for example in mixed]
    assert found == [["en", "transcribe", "yes"], ["fr", "transcribe", "oui"]]
    assert "data.mix name no language" in speech.notices()[0]


def test_chinese_starts_without_a_space(tmp_path):
    speech = make_task(whisper.save(tmp_path / "model", languages=("en", "zh")), data__language="Mandarin Chinese")
    assert speech.tokenizer.decode(encode(speech, tmp_path, {"text": "你好"})[0].tokens[4:-1]) == "你好"


def test_segments_by_start_and_end(speech, tmp_path):
    rows = [
        {"start": 0.1, "end": 0.2},
        {"offset": "", "duration": "0.2"},
        {"start": 70, "end": 70.5},
        {"duration": 0.1},
    ]
    *examples, backwards = encode(speech, tmp_path, *({"text": "a"} | row for row in [*rows, {"start": 2, "end": 1}]))
    assert [(e.details["offset"], e.details["samples"]) for e in examples] == [(0.1, 1600), (0, 3200), *[(0, 8000)] * 2]
    assert len({example.group for example in examples}) == 1
    assert "in order" in backwards.reason
