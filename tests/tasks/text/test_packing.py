import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stillhouse.data.example import Example
from stillhouse.models import varlen as varlen_back_end
from stillhouse.tasks.text import attention as back_end
from stillhouse.tasks.text.attention import EAGER, NAME, attend_by_document
from stillhouse.tasks.text.mixers import mix_by_document
from stillhouse.tasks.text.packing import packed, padded
from stillhouse.tasks.text.task import Text
from tests import tiny

gpu = pytest.mark.gpu


def document(length, seed):
    return Example(np.random.default_rng(seed).integers(3, 259, length), np.arange(length) > 2, "", 0, 0)


@torch.no_grad()
def losses(model, batch):
    batch = batch.to(model.device)
    logits = model(**batch.inputs).logits.flatten(0, 1)[batch.positions].float()
    return torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")[
        batch.example_ids == batch.example_ids[-1]
    ]


@pytest.mark.parametrize("attention", ["eager", "sdpa", NAME])
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 4})])
def test_a_packed_document_has_the_loss_that_it_has_alone(kind, changes, attention):
    model, second = tiny.causal_lm(kind, **changes), document(12, 0)
    alone = losses(model, packed([second]))
    model.set_attn_implementation(attention)
    for first in (document(9, 1), document(20, 2), document(2, 3)):
        torch.testing.assert_close(losses(model, packed([first, second])), alone)
        torch.testing.assert_close(losses(model, padded([first, second], 2)), alone)


def chats():
    """Prompts that share 6, 3 and none of the first's tokens. The third would run on from the short second."""
    first = document(14, 0)
    shapes = [(14, 14, 9), (7, 5, 6), (12, 6, 8), (11, 3, 8), (9, 0, 4)]  # length, common tokens, first target
    return [
        Example(np.where(np.arange(n) < common, first.tokens[:n], seed + 3), np.arange(n) >= start, "", 0, 0)
        for seed, (n, common, start) in enumerate(shapes)
    ]


def loss_and_gradients(model, batch):
    batch = batch.to(model.device)
    logits = model(**batch.inputs).logits.flatten(0, 1)[batch.positions].float()
    loss = torch.nn.functional.cross_entropy(logits, batch.targets)
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def use_plain_varlen(monkeypatch, version):
    options = {"2.10": {"is_causal"}, "2.13": {"scale", "window_size", "enable_gqa"}}[version]

    def attend(*arguments, **given):
        assert given.keys() == options
        return plain_varlen(*arguments, **given)

    monkeypatch.setattr(back_end, "_flash_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(varlen_back_end, "varlen_attn", attend)
    monkeypatch.setattr(varlen_back_end, "OPTIONS", options)


def plain_varlen(query, key, value, offsets, *_, is_causal=False, scale=None, window_size=(-1, -1), enable_gqa=False):
    """What torch documents for `varlen_attn`."""
    assert (is_causal or window_size[1] == 0) and offsets.dtype == torch.int32
    parts = zip(*(one.transpose(0, 1).split(offsets.diff().tolist(), 1) for one in (query, key, value)), strict=True)
    outputs = []
    for one in parts:
        length = one[0].shape[1]
        mask = torch.ones(length, length).tril().triu(-length if window_size[0] < 0 else -window_size[0]).bool()
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*one, mask, scale=scale, enable_gqa=enable_gqa))
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize("varlen", [None, "2.10", "2.13"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_shared_opening_is_computed_once_with_the_same_loss_and_gradient(kind, varlen, monkeypatch):
    model, batch = tiny.causal_lm(kind), packed(chats(), share=True)
    expected = loss_and_gradients(model, padded(chats(), 2))
    model.set_attn_implementation(NAME)
    if varlen:
        use_plain_varlen(monkeypatch, varlen)
    assert batch.inputs["input_ids"].shape[1] == packed(chats()).inputs["input_ids"].shape[1] - (5 + 5 + 3)
    torch.testing.assert_close(loss_and_gradients(model, batch), expected)


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 8}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
FAMILIES = {
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 8, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 4, **EXPERTS},
    "llama4_text": {"attention_chunk_size": 4, "intermediate_size_mlp": 16, **EXPERTS},
    "granite": {"attention_multiplier": 0.9},
    "doge": {},  # it computes with its mask
    "lfm2": {"full_attn_idxs": [1]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, **LINEAR},
}


@pytest.mark.parametrize(
    ("kind", "varlen"),
    [*((kind, None) for kind in FAMILIES), ("mistral", "2.13"), ("mistral", "2.10"), ("granite", "2.10")],
)
def test_windows_soft_caps_and_recurrences_give_the_plain_loss_and_gradient(kind, varlen, monkeypatch):
    model, documents = tiny.causal_lm(kind, **FAMILIES[kind]), [document(n, n) for n in (5, 19, 7, 11)]
    expected = loss_and_gradients(model, padded(documents, 2))
    monkeypatch.setattr(back_end, "BLOCK", 6)
    if varlen:
        use_plain_varlen(monkeypatch, varlen)
    attend_by_document(model)
    mix_by_document(model)
    assert model.config._attn_implementation in (NAME, EAGER)
    torch.testing.assert_close(loss_and_gradients(model, padded(documents, 2)), expected)
    model.train().activation_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(loss_and_gradients(model, packed(documents)), expected)


class Largest(TorchDispatchMode):
    """Notes the size of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        made = operation(*arguments, **options or {})
        self.size = max([self.size, *(one.numel() for one in tree_leaves(made) if type(one) is torch.Tensor)])
        return made


@pytest.mark.parametrize(("kind", "documents"), [("llama", 8), ("mistral", 1), ("mistral", 8), ("gemma2", 1)])
def test_memory_grows_linearly_with_a_micro_batchs_tokens(kind, documents, monkeypatch):
    monkeypatch.setattr(back_end, "BLOCK", 128)
    model = tiny.causal_lm(kind, **FAMILIES.get(kind, {}))
    attend_by_document(model)

    def memory(tokens):
        kept, batch = [], packed([document(tokens // documents + 1, 0)] * documents)
        with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            model.base_model(**batch.inputs).last_hidden_state.sum().backward()
        return np.array([largest.size, sum(one.numel() for one in kept)])

    assert (memory(2048) <= 4.4 * memory(512)).all()


@st.composite
def examples(draw):
    """Of two tokens only, so that openings often agree, by any length."""
    tokens = draw(st.lists(st.sampled_from([3, 3, 3, 4]), min_size=2, max_size=9))
    supervised = np.array(draw(st.lists(st.booleans(), min_size=len(tokens), max_size=len(tokens))))
    first = draw(st.integers(1, len(tokens) - 1))
    supervised[:first], supervised[first] = False, True
    return Example(np.array(tokens), supervised, "", 0, 0)


@pytest.fixture(scope="module")
def plain_and_packing():
    models = tiny.causal_lm(), tiny.causal_lm()
    models[1].set_attn_implementation(NAME)
    return models


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(examples(), min_size=1, max_size=4))
def test_however_examples_are_joined_each_target_has_the_logits_that_it_has_alone(plain_and_packing, rows):
    plain, packing = plain_and_packing
    with torch.no_grad():
        alone = [plain(torch.from_numpy(row.tokens[None, :-1])).logits[0, row.supervised[1:]] for row in rows]
        for batch in (packed(rows), packed(rows, share=True), padded(rows, 2)):
            assert batch.targets.tolist() == [token for row in rows for token in row.tokens[row.supervised]]
            assert batch.example_ids.bincount().tolist() == [row.supervised.sum() for row in rows]
            torch.testing.assert_close(packing(**batch.inputs).logits.flatten(0, 1)[batch.positions], torch.cat(alone))


@gpu
def test_variable_length_flash_attention_gives_the_padded_loss_and_gradient():
    model = tiny.causal_lm(hidden_size=128).cuda()
    expected = loss_and_gradients(model, padded(chats(), 2))
    model.set_attn_implementation(NAME)
    with torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(
            loss_and_gradients(model, packed(chats(), share=True)), expected, atol=0.02, rtol=0.02
        )


@pytest.mark.parametrize(
    ("kind", "changes", "shares"),
    [("llama", {}, True), ("mistral", {"sliding_window": 4}, False), ("lfm2", FAMILIES["lfm2"], False)],
)
def test_openings_are_shared_only_where_that_changes_nothing(recipe, tmp_path, monkeypatch, kind, changes, shares):
    recipe["model.name"], seen, collate = tiny.save(tmp_path / kind, tiny.causal_lm(kind, **changes)), [], Text.collate
    monkeypatch.setattr(
        Text, "collate", lambda self, *given: seen.append(self.packs and self.shares) or collate(self, *given)
    )
    tiny.run(recipe, tmp_path / "together")
    assert seen[-1] == shares
    tiny.run(recipe, tmp_path / "alone", train__micro_batch_size=1)
    assert tiny.curve(tmp_path / "together") == pytest.approx(tiny.curve(tmp_path / "alone"), rel=1e-4)


@gpu
@pytest.mark.parametrize("attention", ["sdpa", NAME, "flex_attention", "flash_attention_2"])
def test_gpu_back_ends_keep_documents_apart(attention):
    if attention.startswith("flash"):
        pytest.importorskip("flash_attn")
    model, second = tiny.causal_lm(hidden_size=128).to("cuda", torch.float16), document(12, 0)
    alone = losses(model, packed([second]))
    model.set_attn_implementation(attention)
    torch.testing.assert_close(losses(model, packed([document(9, 1), second])), alone, atol=0.03, rtol=0)


@pytest.mark.parametrize(("kind", "leaks"), [("bloom", True), ("llama", False), ("lfm2", False), ("gemma2", False)])
def test_a_model_that_leaks_is_padded_instead(recipe, tmp_path, caplog, kind, leaks):
    recipe["model.name"] = tiny.save(tmp_path / kind, tiny.causal_lm(kind, **FAMILIES.get(kind, {})))
    tiny.run(recipe, tmp_path / "together")
    assert ("padded instead" in caplog.text) == leaks
    tiny.run(recipe, tmp_path / "alone", train__micro_batch_size=1)
    assert tiny.curve(tmp_path / "together") == pytest.approx(tiny.curve(tmp_path / "alone"), rel=1e-4)
