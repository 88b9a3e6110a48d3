import pytest

from tests.ranks import assert_engines_agree
from tests.tasks.speech import whisper


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["full", "lora"])
def test_two_ranks_distil_and_decode_as_one_does(recipe, large, tmp_path, lora):
    """The second update has three clips and validation has three, so one rank has a pass less than the other."""
    recipe |= {"teacher.name": large, "loss.divergence": "taid", "loss.hidden": 0.5, "speech.spec_augment": 0.2}
    recipe |= {"data.validation": whisper.manifest(tmp_path, 3, "three.jsonl"), "data.max_length": 12}
    assert_engines_agree(recipe | lora | {"optim.lr": 1e-3}, tmp_path)
