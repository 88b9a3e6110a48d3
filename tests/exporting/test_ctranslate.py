import json
from importlib.util import find_spec

import numpy as np
import pytest
from transformers import GenerationConfig

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.exporting import ctranslate
from tests import tiny
from tests.tasks.speech import whisper

needs_runtime = pytest.mark.skipif(find_spec("faster_whisper") is None, reason="needs the extra [ctranslate2]")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """English-only, as CTranslate2 knows a multilingual model by its full vocabulary."""
    folder = tmp_path_factory.mktemp("speech")
    base = whisper.save(folder / "base", multilingual=False, languages=("startoflm", "nospeech"), seconds=30)
    settings = GenerationConfig.from_pretrained(base)
    settings.alignment_heads = [[5, 0]]  # as a model that lost layers has them
    settings.save_pretrained(base)
    keys = {"model.name": base, "data.train": whisper.manifest(folder, 2), "data.validation_share": 0}
    tiny.run(keys, folder / "run", lora__rank=2, train__max_steps=1, optim__lr=0.03)
    return folder / "run"


@needs_runtime
def test_faster_whisper_writes_the_trained_transcript(run, tmp_path):
    from faster_whisper import WhisperModel

    metrics = stillhouse.export(run, format="ctranslate2", output=tmp_path / "out")
    assert metrics["identical"] == metrics["samples"] == 2
    settings = json.loads((tmp_path / "out" / "config.json").read_text())
    assert settings["alignment_heads"] == [[1, 0], [1, 1]]
    audio = np.pad(whisper.tone(200, 0.3), (0, 475200))
    segments, _ = WhisperModel(str(tmp_path / "out"), device="cpu").transcribe(
        audio, suppress_tokens=settings["suppress_ids"], max_new_tokens=10, **ctranslate.GREEDY
    )
    expected = stillhouse.predict(run, str(run.parent / "tones" / "0.wav"), max_new_tokens=6)
    assert [next(iter(segments)).text.strip()] == expected != [""]

    small = stillhouse.export(run, format="ctranslate2", output=tmp_path / "small", quantize="int8")["quantized"]
    assert small["megabytes"] == (tmp_path / "small" / "model.bin").stat().st_size / 1e6 < metrics["megabytes"]


@needs_runtime
def test_a_conversion_of_other_weights_leaves_nothing(monkeypatch, run, tmp_path):
    convert = ctranslate._convert
    monkeypatch.setattr(ctranslate, "_convert", lambda _, kind: convert(run.parent / "base", kind))
    with pytest.raises(StillhouseError, match="In faster-whisper, the export is not the trained model"):
        stillhouse.export(run, format="ctranslate2", output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_what_is_missing_is_named(monkeypatch, run, tmp_path):
    with pytest.raises(InputError, match="with --data FILE"):
        stillhouse.export(run.parent / "base", format="merged", output=tmp_path / "out")
    monkeypatch.setattr(ctranslate, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'stillhouse\[ctranslate2\]'"):
        stillhouse.export(run, format="ctranslate2", output=tmp_path / "out")
