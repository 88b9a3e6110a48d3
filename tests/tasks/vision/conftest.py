import pytest

from tests import tiny
from tests.tasks.vision import tiny_vision


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("smol"), *tiny_vision.smolvlm())


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("qwen"), *tiny_vision.qwen())


@pytest.fixture(params=["smol", "qwen"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rows(tmp_path):
    """One image, three of different sizes, none, and two turns about one image."""
    sizes = [(84, 56), (56, 112), (140, 84), (56, 56)]
    a, b, c, d = (tiny_vision.noise(tmp_path / f"{n}.png", n, size) for n, size in enumerate(sizes))
    turns = [("human", "<image>\nWhere?"), ("gpt", "here"), ("human", "When?"), ("gpt", "now")]
    return [
        {"image": a, "question": "What?", "answer": "a car"},
        {"images": [b, c, d], "question": "Then?", "answer": "it turns left and stops"},
        {"question": "2+2?", "answer": "4"},
        {"image": c, "conversations": [{"from": speaker, "value": text} for speaker, text in turns]},
    ]


@pytest.fixture
def recipe(smol, rows, tmp_path):
    return {
        "model.name": smol,
        "data.train": tiny.write_rows(tmp_path / "train.jsonl", rows),
        "data.validation_share": 0,
        "vision.max_new_tokens": 6,
        "train.batch_size": 4,
        "optim.lr": 1e-2,
        "engine.device": "cpu",
    }
