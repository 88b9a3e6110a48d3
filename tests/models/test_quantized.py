import copy
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import stillhouse
from stillhouse import InputError
from stillhouse.models import loading, matmul, quantized
from stillhouse.models.quantized import bitsandbytes, quantize
from tests import tiny, tiny_rna
from tests.ranks import assert_engines_agree
from tests.tasks.speech import whisper

pytestmark = pytest.mark.skipif(bitsandbytes() is None, reason="needs the extra [quantize]")
IDS = torch.arange(3, 23)[None]
QLORA = {"model.quantize": 4, "lora.rank": 2}


def packed(model):
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "codes")}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("kind", "shape"), [("llama", {"tie_word_embeddings": False}), ("gpt2", {})])
def test_logits_and_gradients_are_those_of_the_rounded_weights(kind, shape, bits, monkeypatch):
    plain = tiny.causal_lm(kind, **shape)
    small = copy.deepcopy(plain)
    quantize(small, bits, torch.float32)
    monkeypatch.setattr(matmul, "uses_onednn", lambda: True)
    matmul.speed_up(small)
    assert torch.equal(small.lm_head.weight, plain.lm_head.weight)
    assert quantized.count_weights(small) == plain.num_parameters()
    assert len(packed(small)) == {"llama": 14, "gpt2": 8}[kind]
    for name, layer in packed(small).items():
        exact = plain.get_submodule(name).weight
        assert "forward" not in vars(layer)
        assert layer.codes.nbytes == exact.numel() * bits // 8
        assert 0 < (layer.weight - exact).norm() / exact.norm() < {4: 0.11, 8: 0.01}[bits]
        exact.data = layer.weight
    results = []
    for model in (small, plain):
        output = model(IDS, labels=IDS)
        results.append([output.logits, *torch.autograd.grad(output.loss, model.get_input_embeddings().weight)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_four_bits_are_the_weights_that_transformers_loads_as_nf4(tmp_path):
    folder = tiny.save(tmp_path, tiny.causal_lm(hidden_size=64, intermediate_size=128))
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, device_map="cpu")
    ours = AutoModelForCausalLM.from_pretrained(folder)
    quantize(ours, 4, torch.float32)
    for name, layer in packed(ours).items():
        weight = theirs.get_submodule(name).weight
        assert torch.equal(layer.weight, bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state))


def test_the_backward_pass_keeps_no_unpacked_weight():
    model, kept = tiny.causal_lm(), []
    quantize(model, 4, torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        model.model.layers[0].mlp.up_proj(torch.ones(3, 32, requires_grad=True))
    assert kept == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_qlora_learns_resumes_exactly_and_its_adapter_loads(recipe, teacher, validation, tmp_path, precision):
    recipe |= QLORA | {"teacher.name": teacher, "teacher.quantize": 8, "data.validation": validation}
    recipe |= {"train.max_steps": 4, "train.save_every": 2, "train.eval_every": 2, "engine.precision": precision}
    recipe |= {"train.gradient_checkpointing": True, "lora.dropout": 0.1, "optim.schedule": "constant"}
    tiny.run(recipe, tmp_path / "whole")
    tiny.run(recipe, tmp_path / "parts", train__max_steps=2)
    tiny.run(recipe, tmp_path / "parts")
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    first, *_, last = tiny.metrics(tmp_path / "whole", "validation")
    assert last["loss"] < first["loss"]

    def loss(*keys):
        return stillhouse.evaluate(tmp_path / "whole", validation, [f"engine.precision={precision}", *keys])["loss"]

    assert loss("model.quantize=4") == pytest.approx(last["loss"], 1e-5) != loss()
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "whole" / "model")
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_two_ranks_train_as_one_does(recipe, teacher, tmp_path):
    recipe |= QLORA | {"teacher.name": teacher, "teacher.quantize": 8}
    assert_engines_agree(recipe, tmp_path, ["ddp", "zero2"])


def test_whisper_and_masked_models_train_on_eight_bits_nearly_as_on_all(tmp_path):
    speech = {"model.name": whisper.save(tmp_path / "w"), "data.train": whisper.manifest(tmp_path)}
    speech |= {"data.language": "en", "data.validation_share": 0}
    masked = tiny_rna.recipe(tmp_path) | {"model.name": tiny_rna.save_encoder(tmp_path / "b")}
    masked = {key: value for key, value in masked.items() if not key.startswith("model.config")}
    for name, recipe in (("speech", speech), ("masked", masked)):
        for bits in (None, 8):
            tiny.run(recipe, tmp_path / f"{name}{bits}", model__quantize=bits, lora__rank=2, train__max_steps=2)
        exact, rounded = (tiny.curve(tmp_path / f"{name}{bits}") for bits in (None, 8))
        assert rounded == pytest.approx(exact, 0.05) and rounded != exact


def test_the_library_is_imported_where_it_cannot_fetch_a_kernel(monkeypatch):
    monkeypatch.setattr(quantized, "import_module", lambda _: [sys.modules["kernels"]])
    before = sys.modules.get("kernels", "absent")
    assert bitsandbytes.__wrapped__() == [None]
    assert sys.modules.get("kernels", "absent") == before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.quantize": 4}, "cannot train. Set lora.rank"),
        ({"model.quantize": 4, "model.init": "random"}, "needs trained weights"),
        (QLORA | {"engine.name": "fsdp"}, "model.quantize: FSDP"),
        ({"teacher.quantize": 8, "engine.zero_stage": 3}, "teacher.quantize: FSDP and ZeRO stage 3"),
        (QLORA, r"pip install 'stillhouse\[quantize\]'"),
    ],
)
def test_refusals_come_before_any_weights(recipe, teacher, tmp_path, monkeypatch, keys, message):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    if "pip" in message:
        monkeypatch.setattr(loading, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=message):
        tiny.run(recipe | {"teacher.name": teacher} | keys, tmp_path / "run")
