"""A frozen encoder or vision tower runs once for each clip or frame, and that changes no result."""

import threading

import pytest
from transformers.models.whisper.modeling_whisper import WhisperEncoder, WhisperForConditionalGeneration

from stillhouse.config.loading import load_recipe
from stillhouse.engines import join_world
from stillhouse.tasks.speech.encoding import SpeechEncoder
from stillhouse.tasks.vision import answering
from stillhouse.tasks.vision import frozen_encoder as vision_tower
from stillhouse.tasks.vision.frozen_encoder import VisionTower
from stillhouse.training.build import assemble, indexed, resolve_run
from tests import tiny
from tests.ranks import assert_engines_agree, assert_same_metrics
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision
from tests.tasks.vision.test_families import gemma3, llava

OFF = {"cache.enabled": False}
COMMON = {"train.batch_size": 3, "train.epochs": 2, "optim.lr": 1e-3, "engine.device": "cpu"}


@pytest.fixture
def speech(tmp_path):
    return COMMON | {
        "model.name": whisper.save(tmp_path / "student"),
        "model.freeze": ["encoder"],
        "teacher.name": whisper.save(tmp_path / "teacher", seed=1, bins=12, d_model=24),
        "data.train": whisper.manifest(tmp_path),
        "data.validation": whisper.manifest(tmp_path, 3, "three.jsonl"),
        "data.language": "en",
    }


@pytest.fixture
def twin(speech, tmp_path):
    """A teacher with the student's encoder, and another decoder."""
    model = WhisperForConditionalGeneration.from_pretrained(whisper.save(tmp_path / "twin", seed=2))
    model.model.encoder = WhisperForConditionalGeneration.from_pretrained(speech["model.name"]).model.encoder
    model.save_pretrained(tmp_path / "twin")
    return speech | {"teacher.name": str(tmp_path / "twin")}


def vision(folder, family):
    a, b, c = (
        tiny_vision.noise(folder / f"{n}.png", n, size) for n, size in enumerate([(84, 56), (56, 112), (56, 56)])
    )
    rows = [{"images": images, "question": "What?", "answer": "a car"} for images in ([a], [b, a, b], [c])]
    data = tiny.write_rows(folder / "rows.jsonl", rows + tiny.sums(2))
    keys = {"model.name": tiny_vision.save(folder / "model", *family()), "lora.rank": 2, "vision.max_new_tokens": 3}
    return COMMON | keys | {"data.train": data, "data.validation": data}


def test_with_a_full_cache_no_recording_is_decoded_and_no_encoder_runs(speech, tmp_path, calls):
    tiny.run(speech | OFF, tmp_path / "plain")
    tiny.run(speech, tmp_path / "filling")
    assert_same_metrics(tmp_path / "filling", tmp_path / "plain")
    heard, decoded = calls(WhisperEncoder, "forward"), calls(SpeechEncoder, "samples")
    tiny.run(speech, tmp_path / "reading")
    tiny.assert_same_run(tmp_path / "reading", tmp_path / "filling")
    counts = len(heard), len(decoded)
    tiny.run(speech | {"train.epochs": 4}, tmp_path / "longer")
    assert (len(heard), len(decoded)) == (2 * counts[0], 2 * counts[1])  # those of the start-up tests alone


@pytest.mark.parametrize(("keys", "clips"), [({}, 2), (OFF, 1)])
def test_a_cpu_takes_more_clips_in_a_pass_when_their_encoder_is_cached(speech, keys, clips):
    recipe = load_recipe(speech | keys | {"output": "unused"})
    with join_world(recipe) as world, indexed(run := resolve_run(recipe, training=True)) as splits:
        (passes,) = assemble(run, world, splits).loader.split([1540] * 4)
    assert {len(one) for one in passes} == {clips}


def test_an_encoder_that_both_models_have_runs_once(twin, tmp_path, calls, caplog, monkeypatch):
    twin |= OFF | {"data.validation": None, "data.validation_share": 0, "train.micro_batch_size": 3}
    heard = calls(WhisperEncoder, "forward")
    tiny.run(twin | {"train.max_steps": 1}, tmp_path / "short")
    one_step = len(heard)
    tiny.run(twin | {"train.max_steps": 3}, tmp_path / "shared")
    assert len(heard) - 2 * one_step == 2 and "runs once for both" in caplog.text
    monkeypatch.setattr("stillhouse.training.build.why_not_frozen", lambda _: "of this test")
    tiny.run(twin | {"train.max_steps": 3}, tmp_path / "plain")
    assert_same_metrics(tmp_path / "shared", tmp_path / "plain")


@pytest.mark.parametrize("keys", [{}, {"speech.spec_augment": 0.2}])
def test_reading_ahead_in_another_thread_changes_nothing(speech, keys, tmp_path, monkeypatch):
    tiny.run(speech | keys | {"cache.dir": str(tmp_path / "own")}, tmp_path / "in-turn")
    threads, samples = set(), SpeechEncoder.samples
    monkeypatch.setattr(SpeechEncoder, "samples", lambda *given: threads.add(threading.get_ident()) or samples(*given))
    monkeypatch.setattr("stillhouse.training.trainer.PREFETCHES", ["cpu"])
    tiny.run(speech | keys, tmp_path / "ahead")
    tiny.assert_same_run(tmp_path / "ahead", tmp_path / "in-turn")
    assert len(threads) == 2


def test_sharded_ranks_agree_on_a_cached_encoder(twin, tmp_path):
    assert_engines_agree(twin | {"data.max_length": 10}, tmp_path, ["fsdp", "zero3"])


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"speech.spec_augment": 0.2}, "SpecAugment"),
        ({"model.config": {"dropout": 0.1}}, "it has dropout"),
        ({"model.freeze": []}, "it trains"),
    ],
)
def test_an_encoder_whose_output_varies_is_not_cached(speech, keys, reason, tmp_path, caplog):
    tiny.run(speech | keys, tmp_path / "cached")
    assert f"The audio encoder is not cached: {reason}" in caplog.text
    tiny.run(speech | keys | OFF, tmp_path / "plain")
    assert_same_metrics(tmp_path / "cached", tmp_path / "plain")


@pytest.mark.parametrize("family", [tiny_vision.smolvlm, tiny_vision.qwen, llava, gemma3])
def test_each_frame_is_seen_once_while_the_connector_trains(family, tmp_path, calls, caplog):
    recipe = vision(tmp_path, family)
    opened = calls(answering, "pictures_of")
    tiny.run(recipe | OFF, tmp_path / "plain")
    runs, plain = calls(VisionTower, "run"), len(opened)
    tiny.run(recipe, tmp_path / "cached")
    assert "Caching the vision tower's output" in caplog.text
    assert sum(len(decoded) for _, _, decoded in runs) == 1 + 3  # one for the start-up test
    assert not any(example.details.get("frames") for (example,) in opened[plain:])  # nor to generate
    assert_same_metrics(tmp_path / "cached", tmp_path / "plain")


def test_entries_of_another_image_are_never_used(tmp_path):
    recipe = vision(tmp_path, tiny_vision.smolvlm) | {"train.epochs": 1}
    recipe["teacher.name"] = tiny_vision.save(tmp_path / "teacher", *tiny_vision.smolvlm(48), seed=1)
    tiny.run(recipe, tmp_path / "first")
    tiny_vision.noise(tmp_path / "0.png", 9, (84, 56))
    tiny.run(recipe, tmp_path / "cached")
    tiny.run(recipe | OFF, tmp_path / "plain")
    assert_same_metrics(tmp_path / "cached", tmp_path / "plain")
    assert tiny.curve(tmp_path / "cached") != pytest.approx(tiny.curve(tmp_path / "first"), rel=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_model_that_ignores_features_gets_pixels(precision, tmp_path, monkeypatch, caplog):
    recipe = vision(tmp_path, tiny_vision.smolvlm) | {"train.epochs": 1, "engine.precision": precision}
    tiny.run(recipe, tmp_path / "taking")
    assert "Caching the vision tower's output" in caplog.text
    tiny.run(recipe | OFF, tmp_path / "plain")
    monkeypatch.setattr(vision_tower, "connected", lambda *_: None)
    tiny.run(recipe, tmp_path / "ignoring")
    assert "does not take its features back" in caplog.text
    assert_same_metrics(tmp_path / "ignoring", tmp_path / "plain")
