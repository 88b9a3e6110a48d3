import os

import pytest
import torch

from tests import tiny, unreported

# Tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def _no_reports():
    unreported.skip_reports(True)


@pytest.fixture
def reports():
    """Runs in this test write their report, as a user's do."""
    unreported.skip_reports(False)
    yield
    unreported.skip_reports(True)


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    model = tiny.causal_lm(seed=1, hidden_size=48, num_hidden_layers=3, tie_word_embeddings=False)
    return tiny.save(tmp_path_factory.mktemp("teacher"), model)


@pytest.fixture
def recipe(student, tmp_path):
    """Eleven rows, four to an update, without validation."""
    return {
        "model.name": student,
        "data.train": tiny.write_rows(tmp_path / "train.jsonl", tiny.sums(11)),
        "data.validation_share": 0,
        "train.batch_size": 4,
        "optim.lr": 1e-2,
        "engine.device": "cpu",
    }


@pytest.fixture
def validation(tmp_path):
    return tiny.write_rows(tmp_path / "validation.jsonl", tiny.sums(5, start=20))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
