import pytest
import torch

from tests import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def recipe(recipe, teacher):
    torch.compiler.reset()
    return recipe | {"teacher.name": teacher, "loss.divergence": "taid", "train.epochs": 3, "engine.precision": "fp32"}


def with_back_end(monkeypatch, back_end):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=back_end, **options))


@pytest.mark.parametrize("device", DEVICES)
def test_compiled_blocks_and_loss_are_the_plain_ones_and_are_not_compiled_anew(recipe, device, tmp_path, monkeypatch):
    """On a CPU only the tracing is tested: a C++ build takes a minute."""
    recipe["engine.device"], graphs = device, []
    tiny.run(recipe | {"engine.compile": False}, tmp_path / "plain")
    if device == "cpu":
        with_back_end(monkeypatch, lambda *given: graphs.append(1) or torch._dynamo.lookup_backend("aot_eager")(*given))
    tiny.run(recipe | {"engine.compile": True}, tmp_path / "compiled")
    assert tiny.curve(tmp_path / "compiled") == pytest.approx(tiny.curve(tmp_path / "plain"), rel=1e-4)
    assert device == "cuda" or 4 <= len(graphs) <= 12  # the loss, and a block before and after its attention


def test_without_a_compiler_the_run_says_so_and_goes_on(recipe, tmp_path, monkeypatch, caplog):
    def missing(*_):
        raise RuntimeError("no compiler")

    with_back_end(monkeypatch, missing)
    assert tiny.run(recipe | {"engine.compile": True}, tmp_path / "run").steps == 9
    assert caplog.text.count("The loss cannot be compiled") == caplog.text.count("LlamaDecoderLayer cannot be") == 1
