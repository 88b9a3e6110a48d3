import pytest

from tests import tiny
from tests.ranks import assert_engines_agree


@pytest.mark.parametrize(
    ("kind", "keys"), [("smol", {"lora.rank": 2}), ("qwen", {"model.freeze": [], "train.gradient_checkpointing": True})]
)
def test_text_on_one_rank_and_images_on_the_other_give_the_one_process_run(kind, keys, request, recipe, rows, tmp_path):
    """Of three rows, two to an update: an image beside text, or text alone, and then a rank with no row."""
    mixed = [rows[1], *tiny.sums(2)]
    data = tiny.write_rows(tmp_path / "mixed.jsonl", [row | {"task": f"t{n}"} for n, row in enumerate(mixed)])
    recipe |= {"model.name": request.getfixturevalue(kind), "data.train": data, "data.validation": data}
    recipe |= {"train.batch_size": 2, "train.epochs": 2, "train.eval_every": 9, "vision.max_new_tokens": 2}
    assert_engines_agree(recipe | keys | {"optim.lr": 1e-3}, tmp_path)
    updates = [set(row["tasks"]) for row in tiny.metrics(tmp_path / "one")]
    assert any("t0" in tasks and len(tasks) == 2 for tasks in updates)
    assert any("t0" not in tasks for tasks in updates)
