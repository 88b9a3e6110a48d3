import copy

import pytest
import torch

from stillhouse.models import matmul
from tests import tiny


@pytest.fixture
def force(monkeypatch):
    def choose(value):
        monkeypatch.setenv("STILLHOUSE_ONEDNN", value)
        matmul.uses_onednn.cache_clear()
        if value == "1" and not matmul.uses_onednn():
            pytest.skip("this torch has no oneDNN")

    monkeypatch.setattr(matmul, "SMALLEST", 1)
    yield choose
    matmul.uses_onednn.cache_clear()


def test_a_layer_matches_float64(force):
    force("1")
    layer, rows = torch.nn.Linear(17, 9), torch.randn(3, 5, 34)[..., ::2].requires_grad_()
    plain = copy.deepcopy(layer).double()
    matmul.speed_up(layer)
    ours, theirs = layer(rows), plain(rows.double())
    assert "_Linear" in ours.grad_fn.name()
    found = [ours, *torch.autograd.grad(ours.square().sum(), [rows, *layer.parameters()])]
    wanted = [theirs, *torch.autograd.grad(theirs.square().sum(), [rows, *plain.parameters()])]
    torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("changes", [{}, {"lora.rank": 2, "train.gradient_checkpointing": True}])
def test_a_run_is_the_same_either_way(force, recipe, tmp_path, teacher, changes):
    for choice in "01":
        force(choice)
        tiny.run(recipe | changes, tmp_path / choice, teacher__name=teacher)
    assert tiny.curve(tmp_path / "1") == pytest.approx(tiny.curve(tmp_path / "0"), rel=1e-5)
