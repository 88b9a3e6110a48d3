import pytest

from tests.tasks.speech import whisper


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return whisper.save(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """It differs from `small` as large-v3 does from the others: wider, with more mel bins and one more language."""
    languages = ("en", "de", "fr", "yue")
    return whisper.save(tmp_path_factory.mktemp("large"), seed=1, languages=languages, bins=12, d_model=24)


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    return whisper.save(tmp_path_factory.mktemp("english"), multilingual=False)


@pytest.fixture
def recipe(small, tmp_path):
    """Seven clips, four to an update, without validation."""
    return {
        "model.name": small,
        "data.train": whisper.manifest(tmp_path),
        "data.language": "en",
        "data.validation_share": 0,
        "train.batch_size": 4,
        "optim.lr": 1e-2,
        "engine.device": "cpu",
    }
