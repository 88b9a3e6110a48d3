import pytest

from tests import tiny
from tests.tasks.heads import tiny_heads


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_heads.save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def run(bert, tmp_path):
    """Trains on rows, without validation unless a key asks for it. In keys, `__` stands for the dot."""

    def train(rows, output="run", **keys):
        data = tiny.write_rows(tmp_path / f"{output}.jsonl", rows) if isinstance(rows, list) else str(rows)
        recipe = {"model.name": bert, "data.train": data, "data.validation_share": 0, "engine.device": "cpu"}
        return tiny.run(recipe, tmp_path / output, **keys)

    return train
