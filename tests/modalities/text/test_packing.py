import numpy as np
import pytest
import torch

from stillhouse.data.example import Example
from stillhouse.modalities.text.attention import NAME
from stillhouse.modalities.text.packing import packed, padded
from tests import tiny

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def document(length, seed):
    return Example(np.random.default_rng(seed).integers(3, 259, length), np.arange(length) > 2, "", 0, 0)


@torch.no_grad()
def losses(model, batch):
    batch = batch.to(model.device)
    logits = model(**batch.inputs).logits.flatten(0, 1)[batch.positions].float()
    return torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")[batch.owners == batch.owners[-1]]


@pytest.mark.parametrize("attention", ["eager", "sdpa", NAME])
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_a_packed_document_has_the_loss_that_it_has_alone(kind, changes, attention):
    model, second = tiny.causal_lm(kind, **changes), document(12, 0)
    alone = losses(model, packed([second]))
    model.set_attn_implementation(attention)
    for first in (document(9, 1), document(20, 2), document(2, 3)):
        torch.testing.assert_close(losses(model, packed([first, second])), alone)
        torch.testing.assert_close(losses(model, padded([first, second], 2)), alone)


@gpu
@pytest.mark.parametrize("attention", ["sdpa", NAME, "flex_attention", "flash_attention_2"])
def test_gpu_back_ends_keep_documents_apart(attention):
    if attention.startswith("flash"):
        pytest.importorskip("flash_attn")
    model, second = tiny.causal_lm(hidden_size=128).to("cuda", torch.float16), document(12, 0)
    alone = losses(model, packed([second]))
    model.set_attn_implementation(attention)
    torch.testing.assert_close(losses(model, packed([document(9, 1), second])), alone, atol=0.03, rtol=0)


@pytest.mark.parametrize(("kind", "leaks"), [("bloom", True), ("llama", False), ("qwen3", False), ("gemma2", False)])
def test_a_model_that_leaks_is_padded_instead(recipe, tmp_path, caplog, kind, leaks):
    recipe["model.name"] = tiny.save(tmp_path / kind, tiny.causal_lm(kind))
    tiny.run(recipe, tmp_path / "together")
    assert ("padded instead" in caplog.text) == leaks
    tiny.run(recipe, tmp_path / "alone", train__micro_batch_size=1)
    assert tiny.curve(tmp_path / "together") == pytest.approx(tiny.curve(tmp_path / "alone"), rel=1e-4)
