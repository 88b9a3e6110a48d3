"""Pruning classifiers, taggers, regressors and embedding models, and distilling into what is left."""

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForAudioClassification,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    ViTImageProcessorPil,
    WhisperFeatureExtractor,
)

import stillhouse
from stillhouse.models.embedding import Embedding, write_embedding
from tests import tiny
from tests.pruning.test_shrink import silence
from tests.tasks.heads import tiny_heads
from tests.tasks.heads.tiny_heads import SHAPE, TOPICS, named
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

HEADS = {
    "classify": (AutoModelForSequenceClassification, named(list(TOPICS)), tiny_heads.classes),
    "tag": (AutoModelForTokenClassification, named(["O", *(f"B-{one}" for one in TOPICS)]), tiny_heads.tags),
    "regress": (AutoModelForSequenceClassification, {"num_labels": 1}, tiny_heads.numbers),
    "embed": (AutoModel, {}, tiny_heads.pairs),
}


def teacher_for(head, folder):
    auto_class, settings, rows = HEADS[head]
    teacher = tiny_heads.save_encoder(folder / "teacher", auto_class, num_hidden_layers=3, **settings)
    if head == "embed":
        write_embedding(Embedding(max_length=32), 32, folder / "teacher")
    return teacher, tiny.write_rows(folder / "rows.jsonl", rows(60))


@pytest.mark.parametrize("head", HEADS)
def test_a_refit_keeps_the_answers_closer(tmp_path, head):
    teacher, rows = teacher_for(head, tmp_path)
    plain, refitted = (
        stillhouse.shrink(teacher, output=tmp_path / str(refit), data=rows, ffn_width=12, refit=refit, examples=1)
        for refit in (False, True)
    )
    damage = "forward_kl" if head in ("classify", "tag") else "relative_error"
    assert refitted[damage] < 0.75 * plain[damage]


@pytest.mark.parametrize("head", HEADS)
def test_a_student_of_a_size_with_fewer_tokens_is_taught(tmp_path, head):
    teacher, rows = teacher_for(head, tmp_path)
    found = stillhouse.shrink(teacher, output=tmp_path / "student", data=rows, size=0.7, vocabulary=22, examples=1)
    student = HEADS[head][0].from_pretrained(tmp_path / "student")
    assert student.config.vocab_size == 22 and student.num_parameters() <= 0.7 * found["teacher_parameters"]
    recipe = {"model.name": str(tmp_path / "student"), "teacher.name": teacher, "data.train": rows}
    tiny.run(recipe, tmp_path / "run", train__max_steps=2, data__validation_share=0, track__samples=0)
    assert stillhouse.evaluate(tmp_path / "run", rows)["examples"] == 60


@pytest.mark.parametrize("medium", ["image", "audio"])
def test_a_classifier_of_media_loses_its_idle_layer(tmp_path, medium):
    if medium == "image":
        config = AutoConfig.for_model("vit", **SHAPE, image_size=32, patch_size=8, initializer_range=0.1)
        model, reader = AutoModelForImageClassification.from_config(config), ViTImageProcessorPil(size=32)
        files = [tiny_vision.noise(tmp_path / f"{n}.png", n) for n in range(4)]
    else:
        config = AutoConfig.from_pretrained(whisper.save(tmp_path / "whisper"))
        model, reader = AutoModelForAudioClassification.from_config(config), WhisperFeatureExtractor(8, chunk_length=1)
        files = [whisper.write(tmp_path / f"{n}.wav", whisper.tone(200 * n + 200)).name for n in range(4)]
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    silence(*(module for module in layers[1].modules() if isinstance(module, torch.nn.Linear)))
    size = model.num_parameters() - sum(weight.numel() for weight in layers[1].parameters())
    teacher = tiny.save(tmp_path / "teacher", model, reader)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{medium: file} for file in files])
    found = stillhouse.shrink(teacher, output=tmp_path / "student", data=rows, size=size, examples=2)
    assert found["layers"] == [0] and found["forward_kl"] == pytest.approx(0, abs=1e-6)
