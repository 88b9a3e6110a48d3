"""One reported run of each modality, made once. Tests that change one work on a copy."""

import pytest

from tests import tiny, tiny_rna, unreported
from tests.reporting.pages import MARKUP, TOKEN
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

BRIEF = {"train.batch_size": 4, "optim.lr": 1e-2, "engine.device": "cpu", "track.samples": 2}


def reported(recipe, output):
    was = unreported.skipped()
    unreported.skip_reports(False)
    try:
        return tiny.run(BRIEF | recipe, output).output
    finally:
        unreported.skip_reports(was)


@pytest.fixture(scope="session")
def text_run(tmp_path_factory, student, teacher):
    """TAID on two tasks. Its second set is unlike the training data, and gets worse."""
    folder = tmp_path_factory.mktemp("text")
    rows = [row | {"task": ("odd", "even")[n % 2]} for n, row in enumerate(tiny.sums(24))]
    other = [{"question": f"{MARKUP} {TOKEN} né 猫", "answer": f"ZQXJ{letter * 12}"} for letter in "WV"]
    recipe = {
        "model.name": student,
        "teacher.name": teacher,
        "data.train": tiny.write_rows(folder / "train.jsonl", [*rows[:20], {MARKUP: 1}]),
        "data.validation": {
            "sums": tiny.write_rows(folder / "sums.jsonl", rows[20:]),
            "<b>$other$": tiny.write_rows(folder / "other.jsonl", other),
        },
        "data.tasks": {"odd": {}, "even": {}},
        "loss.divergence": "taid",
        "loss.distill": 0.1,
        "text.max_new_tokens": 8,
        "train.epochs": 2,
    }
    return reported(recipe, folder / "taught")


@pytest.fixture(scope="session")
def speech_run(tmp_path_factory):
    """The teacher has other mel bins, and other ids for its special tokens."""
    folder = tmp_path_factory.mktemp("speech")
    languages = ("en", "de", "fr", "yue")
    recipe = {
        "model.name": whisper.save(folder / "small"),
        "teacher.name": whisper.save(folder / "large", seed=1, languages=languages, bins=12, d_model=24),
        "data.train": whisper.manifest(folder),
        "data.validation": whisper.manifest(folder, 3, "validation.jsonl"),
        "data.language": "en",
        "data.max_length": 16,
    }
    return reported(recipe, folder / "heard")


@pytest.fixture(scope="session")
def vision_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    a, b, c = (tiny_vision.noise(folder / f"{n}.png", n) for n in range(3))
    recipe = {
        "model.name": tiny_vision.save(folder / "smol", *tiny_vision.smolvlm()),
        "teacher.name": tiny_vision.save(folder / "wide", *tiny_vision.smolvlm(48), seed=1),
        "data.train": tiny.write_rows(folder / "train.jsonl", [{"image": a, "question": "Car?", "answer": "yes"}]),
        "data.validation": tiny.write_rows(
            folder / "validation.jsonl", [{"images": [b, c], "question": "Bus?", "answer": "no"}, {"text": "A note."}]
        ),
        "vision.max_new_tokens": 3,
        "lora.rank": 2,
    }
    return reported(recipe, folder / "seen")


@pytest.fixture(scope="session")
def masked_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    recipe = tiny_rna.recipe(folder) | {
        "teacher.name": tiny_rna.save_encoder(folder / "foreign"),
        "data.validation": tiny_rna.write_fasta(folder / "held.fasta", tiny_rna.sequences(4, 30, 40, seed=5)),
    }
    return reported(recipe, folder / "filled")
