"""Heads on RNA, proteins, images and recordings."""

import json
import random
import wave
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, EsmTokenizer, ViTImageProcessorPil, pipeline

import stillhouse
from tests import tiny
from tests.tasks.heads.test_training import fields
from tests.tasks.heads.tiny_heads import SHAPE
from tests.tasks.speech import whisper

RNA = {"model.name": "rna-small", "model.config": SHAPE | {"num_key_value_heads": 2}}
LEARNS = {"train.epochs": 4, "train.batch_size": 8, "optim.lr": 5e-3}


def assert_exports(result, data, tmp_path):
    """The export itself compares onnxruntime's outputs with the model's."""
    if find_spec("onnx") and find_spec("onnxruntime"):
        found = stillhouse.export(result.output, format="onnx", quantize="int8", data=data, output=tmp_path / "onnx")
        assert found["score"] == pytest.approx(stillhouse.evaluate(result.output, data)[found["metric"]], abs=1e-3)
        assert found["quantized"]["score"] == pytest.approx(found["score"], abs=0.1)


def sequences(count):
    draw = random.Random(0)
    return ["".join(draw.choices("ACGT", k=8 + number % 5)) for number in range(count)]


def test_an_rna_regressor_from_columns_of_any_name(run, tmp_path):
    lines = [f"{sequence},{sequence.count('G') / len(sequence):.3f}" for sequence in sequences(48)]
    (data := tmp_path / "utr.csv").write_text("\n".join(["utr,rl", *lines]))
    result = run(data, **RNA | LEARNS)
    assert stillhouse.evaluate(result.output, data)["spearman"] > 0.8
    theirs = pipeline("text-classification", str(result.model))("GGAUGGC")[0]["score"]
    assert fields(result.output, "ggatggc")[0]["label"] == pytest.approx(theirs, rel=1e-4)
    assert_exports(result, data, tmp_path)


def test_a_new_rna_model_starts_on_its_neighbours_and_a_saved_one_keeps_its_weights(run):
    rows = [{"sequence": one, "score": number / 3} for number, one in enumerate(sequences(4))]
    wider = {"model.name": "rna-small", "model.config": RNA["model.config"] | {"hidden_size": 64}}
    model = AutoModel.from_pretrained(run(rows, **wider, train__max_steps=1, optim__lr=0).model)
    weights = model(torch.randint(5, 9, (1, 12), generator=torch.manual_seed(0)), output_attentions=True).attentions[0]
    assert weights[0, :, 6].argmax(-1).tolist() == [7, 5, 8, 4]
    trained = run(rows, "trained", **RNA, train__max_steps=1).model
    saved = load_file(trained / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(AutoModel.from_pretrained(trained).embed_tokens.weight, saved)


@pytest.mark.parametrize("model", ["ours", "esm"])
def test_dot_brackets_are_tags(run, tmp_path, model):
    keys = RNA | {"model.head": "tag"}
    if model == "esm":
        (vocabulary := tmp_path / "vocab.txt").write_text(
            "\n".join(["<cls>", "<pad>", "<eos>", "<unk>", *"LAGTEC", "<mask>"])
        )
        config = AutoConfig.for_model("esm", **SHAPE, vocab_size=11, pad_token_id=1, mask_token_id=10)
        keys = {
            "model.name": tiny.save(
                tmp_path / "esm", AutoModelForMaskedLM.from_config(config), EsmTokenizer(vocabulary)
            )
        }
    brackets = str.maketrans("GCAT", "()..")
    result = run([{"sequence": one, "structure": one.translate(brackets)} for one in sequences(32)], **keys | LEARNS)
    assert stillhouse.predict(result.output, "ggatacc") == ["((...))"]
    assert_exports(result, tmp_path / "run.jsonl", tmp_path)


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_an_image_classifier_from_a_folder_for_each_class(run, tmp_path, kind):
    noise = np.random.default_rng(0)
    for number in range(12):
        (folder := tmp_path / "photos" / ["red", "green"][number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = noise.integers(0, 80, (20, 24, 3)) + 170 * np.eye(3)[number % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    (folder / "broken.png").write_bytes(b"no image")
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model(kind, **SHAPE, image_size=16, patch_size=8)).save_pretrained(
        tmp_path / kind
    )
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(tmp_path / kind)

    result = run(tmp_path / "photos", model__name=str(tmp_path / kind), train__max_steps=2)
    scores = stillhouse.evaluate(result.output, tmp_path / "photos")
    assert (scores["accuracy"], scores["skipped"]) == (1, 1)
    theirs = pipeline("image-classification", str(result.model))(str(folder / "1.png"))[0]
    assert fields(result.output, str(folder / "1.png"))[0]["probabilities"]["green"] == pytest.approx(
        theirs["score"], 1e-3
    )
    assert stillhouse.label(result.output, folder, output=tmp_path / "labelled.jsonl")["kept"] == 6
    assert stillhouse.evaluate(result.output, tmp_path / "labelled.jsonl")["accuracy"] == 1
    assert_exports(result, tmp_path / "photos", tmp_path)


def test_an_audio_classifier_hears_no_longer_than_its_clips_are(run, tmp_path):
    for number in range(8):
        (folder := tmp_path / "tones" / ["low", "high"][number % 2]).mkdir(parents=True, exist_ok=True)
        tone = 0.3 * np.sin(np.arange(8000 + 300 * number) * (0.1 + number % 2 + number / 200))
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((tone * 2**15).astype("<i2").tobytes())
    result = run(tmp_path / "tones", model__name=whisper.save(tmp_path / "whisper"), train__max_steps=2)
    assert json.loads((result.model / "config.json").read_text())["max_source_positions"] == 50
    assert stillhouse.evaluate(result.output, tmp_path / "tones")["accuracy"] == 1
    theirs = pipeline("audio-classification", str(result.model))(tone.astype(np.float32))[0]
    assert fields(result.output, str(folder / "7.wav"))[0]["probabilities"]["high"] == pytest.approx(
        theirs["score"], 1e-2
    )
    assert_exports(result, tmp_path / "tones", tmp_path)
