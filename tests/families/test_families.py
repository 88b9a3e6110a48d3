"""The quick part of the sweep: families that each differ from Llama in some way. See sweep.py for all of them."""

import pytest

from stillhouse import InputError
from tests import tiny
from tests.families.checks import CHECKS, Causal
from tests.families.sweep import outcomes
from tests.families.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("causal", "deepseek_v4"),  # experts, several residual streams, a grouped linear layer
        ("causal", "gemma4_text"),  # settings that differ by layer
        ("causal", "gpt2"),  # Conv1D, absolute positions
        ("masked", "convbert"),  # it sees its padding
        ("vision", "qwen2_vl"),
    ],
)
def test_every_step_gives_the_models_own_results(kind, family, tmp_path):
    assert outcomes(kind, family, tmp_path) == dict.fromkeys(CHECKS[kind].steps, "ok")


@pytest.mark.parametrize("family", ["qwen4_text", "gemma3n_text"])
def test_residual_streams_side_by_side_or_first_are_averaged(family, tmp_path):
    Causal(family, tmp_path).hidden_layers()


@pytest.mark.parametrize("key", ["model.name", "teacher.name"])
def test_a_model_that_sees_its_targets_is_refused(recipe, tmp_path, key):
    model = tiny_model("bert-generation")
    model.config.is_decoder = False
    with pytest.raises(InputError, match="sees the tokens after it"):
        tiny.run(recipe | {key: tiny.save(tmp_path / "model", model)}, tmp_path / "run")


def test_a_head_with_a_weight_that_would_get_no_gradient_is_refused(tmp_path):
    assert "logit_scale" in outcomes("causal", "dory", tmp_path)["train"]
