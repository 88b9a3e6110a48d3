"""Students are loaded by plain transformers, and compared with teachers that were cut by hand."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    GenerationConfig,
)
from typer.testing import CliRunner

import stillhouse
from stillhouse.cli import app
from tests import tiny, tiny_rna
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

IDS = torch.arange(3, 10)[None]


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(3))


def logits(folder, auto_class=AutoModelForCausalLM, **inputs):
    return auto_class.from_pretrained(folder)(**inputs or {"input_ids": IDS}).logits


def silence(*projections):
    for projection in projections:
        for weight in projection.parameters():
            weight.data.zero_()


def with_idle_layers(folder, idle, kind="llama", **changes):
    model = tiny.causal_lm(kind, num_hidden_layers=5, **changes)
    for layer in (model.model.layers[number] for number in idle):
        silence(layer.self_attn.o_proj, layer.mlp.down_proj)
    return tiny.save(folder, model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_shrinking_by_nothing_leaves_the_logits(tmp_path, rows, dtype, precision):
    teacher, out = tiny.save(tmp_path / "teacher", tiny.causal_lm().to(dtype)), tmp_path / "out"
    found = stillhouse.shrink(teacher, {"engine.precision": precision}, output=out, layers=2, ffn_width=48, data=rows)
    assert found["forward_kl"] == 0 and found["parameters"] == found["teacher_parameters"]
    torch.testing.assert_close(logits(out), logits(teacher), rtol=0, atol=0)
    assert load_file(out / "model.safetensors").keys() == load_file(f"{teacher}/model.safetensors").keys()


@pytest.mark.parametrize("measured_on_rows", [True, False])
def test_the_layers_that_do_nothing_go_and_the_rest_keep_their_kinds(tmp_path, rows, measured_on_rows):
    kinds = ["full_attention", "sliding_attention"] * 2 + ["full_attention"]
    window = {"layer_types": kinds, "use_sliding_window": True, "sliding_window": 3}
    teacher, out = with_idle_layers(tmp_path / "teacher", [1, 2], "qwen2", **window), tmp_path / "out"
    found = stillhouse.shrink(teacher, output=out, layers=3, data=rows if measured_on_rows else None, examples=2)
    assert found["layers"] == [0, 3, 4]
    torch.testing.assert_close(logits(out), logits(teacher))
    replies = [AutoModelForCausalLM.from_pretrained(one).generate(IDS, max_new_tokens=5) for one in (out, teacher)]
    assert replies[0].tolist() == replies[1].tolist()  # through the cache, which goes by the layers' numbers


def test_the_choice_and_its_kl_are_those_of_an_exhaustive_search(tmp_path):
    model = tiny.causal_lm(num_hidden_layers=5)
    teacher = tiny.save(tmp_path / "teacher", model)
    data = tiny.write_rows(tmp_path / "ids.jsonl", [{"input_ids": [*IDS[0].tolist(), 2]}])
    everything, kept = model.model.layers, list(range(5))

    def log_probabilities(layers):
        model.model.layers = torch.nn.ModuleList(everything[number] for number in layers)
        return model(IDS, use_cache=False).logits[0].double().log_softmax(-1)

    def kl(layers):
        whole = log_probabilities(range(5))
        return (whole.exp() * (whole - log_probabilities(layers))).sum(-1).mean().item()

    while len(kept) > 2:
        kept = min(([one for one in kept if one != gone] for gone in kept[1:]), key=kl)
    found = stillhouse.shrink(teacher, output=tmp_path / "out", layers=2, data=data)
    assert (found["layers"], found["forward_kl"]) == (kept, pytest.approx(kl(kept), rel=1e-4))


@pytest.mark.parametrize("kind", ["llama", "phi3", "gpt2"])  # a separate gate, a fused one, and transposed weights
def test_the_neurons_that_never_fire_go(tmp_path, rows, kind):
    model = tiny.causal_lm(kind, **{"n_inner": 48} if kind == "gpt2" else {})
    for name, weight in model.named_parameters():
        if name.endswith(("up_proj.weight", "c_fc.weight")):
            inputs = weight.data.T if kind == "gpt2" else weight.data
            inputs[-48:][torch.randperm(48)[:18]] = 0
    teacher, out = tiny.save(tmp_path / "teacher", model), tmp_path / "out"
    found = stillhouse.shrink(teacher, output=out, ffn_width=30, data=rows)
    assert found["teacher_parameters"] - found["parameters"] == 2 * 18 * (65 if kind == "gpt2" else 96)
    torch.testing.assert_close(logits(out), logits(teacher))


@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_whisper_loses_layers_of_one_part_and_keeps_its_alignment_heads(tmp_path, part):
    teacher, out = whisper.save(tmp_path / "teacher", encoder_layers=3, decoder_layers=3), tmp_path / "out"
    model = AutoModelForSpeechSeq2Seq.from_pretrained(teacher)
    idle = getattr(model.model, part).layers[1]
    silence(idle.fc2, *(module for name, module in idle.named_modules() if name.endswith("out_proj")))
    model.generation_config.alignment_heads = [[1, 0], [2, 1]]
    model.save_pretrained(teacher)
    data = whisper.manifest(tmp_path, 2)
    stillhouse.shrink(teacher, ["data.language=en"], output=out, layers=2, encoder=part == "encoder", data=data)

    student = AutoModelForSpeechSeq2Seq.from_pretrained(out)
    heard = AutoProcessor.from_pretrained(out)(whisper.tone(), sampling_rate=16000, return_tensors="pt")
    assert (student.config.encoder_layers, student.config.decoder_layers) == ((2, 3) if part == "encoder" else (3, 2))
    assert student.generation_config.alignment_heads == ([[1, 0], [2, 1]] if part == "encoder" else [[1, 1]])
    torch.testing.assert_close(*(one(**heard, decoder_input_ids=IDS).logits for one in (student, model)))
    assert student.generate(**heard, language="en").tolist() == model.generate(**heard, language="en").tolist()


def test_whisper_without_data_keeps_evenly_spaced_layers(tmp_path):
    teacher = whisper.save(tmp_path / "teacher", decoder_layers=5)
    settings = GenerationConfig.from_pretrained(teacher)
    settings.alignment_heads = [[3, 0]]
    settings.save_pretrained(teacher)
    found = stillhouse.shrink(teacher, output=tmp_path / "out", layers=3, ffn_width=8)
    assert found["layers"] == [0, 2, 4] and "forward_kl" not in found
    student = AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "out")
    assert (student.config.encoder_ffn_dim, student.config.decoder_ffn_dim) == (24, 8)
    assert student.generation_config.alignment_heads == [[1, 0], [1, 1], [2, 0], [2, 1]]


@pytest.mark.parametrize("family, with_images", [(tiny_vision.smolvlm, False), (tiny_vision.qwen, True)])
def test_a_vision_language_model_keeps_its_tower(tmp_path, family, with_images):
    teacher, out = tiny_vision.save(tmp_path / "teacher", *family()), tmp_path / "out"
    row = {"image": tiny_vision.noise(tmp_path / "a.png"), "question": "What?", "answer": "a car"}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    stillhouse.shrink(teacher, output=out, layers=1, ffn_width=16, data=data if with_images else None, examples=2)
    student, whole = (AutoModelForImageTextToText.from_pretrained(one) for one in (out, teacher))
    assert [layer.mlp.up_proj.out_features for layer in student.get_decoder().layers] == [16]
    torch.testing.assert_close(*(one.get_encoder("image").state_dict() for one in (student, whole)), rtol=0, atol=0)
    assert stillhouse.evaluate(out, data, ["vision.max_new_tokens=2"])["examples"] == 1


@pytest.mark.parametrize("kind", ["rna", "experts", "bert", "modernbert"])
def test_a_masked_model_keeps_its_first_layer(tmp_path, kind):
    if kind in ("rna", "experts"):
        teacher = tiny_rna.save(tmp_path / "teacher", num_hidden_layers=3, use_experts=kind == "experts")
    else:
        teacher = tiny_rna.save_encoder(tmp_path / "teacher", kind=kind, num_hidden_layers=4)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"sequence": one} for one in tiny_rna.sequences(3)])
    width = None if kind == "experts" else 16
    found = stillhouse.shrink(teacher, output=tmp_path / "out", layers=2, ffn_width=width, data=data)
    student = AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert (found["layers"][0], student.config.num_hidden_layers) == (0, 2)
    assert student.num_parameters() == found["parameters"] < found["teacher_parameters"]


def test_an_adapter_is_merged_and_the_student_learns_from_it(tmp_path, recipe):
    adapted = tiny.run(recipe, tmp_path / "lora", lora__rank=2)
    data = recipe["data.train"]
    stillhouse.shrink(adapted.output, output=tmp_path / "same", layers=2, data=data)
    losses = [stillhouse.evaluate(one, data)["loss"] for one in (tmp_path / "same", adapted.output)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    stillhouse.shrink(adapted.output, output=tmp_path / "small", layers=1, data=data)
    keys = {"model.name": str(tmp_path / "small"), "teacher.name": str(adapted.output), "data.validation": data}
    result = tiny.run(recipe | keys, tmp_path / "run", loss__ce=0)
    assert result.after["validation"]["forward_kl"] < result.before["validation"]["forward_kl"]


def test_a_model_whose_layers_act_by_their_number_loses_its_last(tmp_path, rows):
    model = tiny.causal_lm("gpt2", num_hidden_layers=3, scale_attn_by_inverse_layer_idx=True, initializer_range=0.3)
    silence(model.transformer.h[1].attn.c_proj, model.transformer.h[1].mlp.c_proj)
    found = stillhouse.shrink(tiny.save(tmp_path / "teacher", model), output=tmp_path / "out", layers=2, data=rows)
    assert found["layers"] == [0, 1]  # the idle one cannot go, as the last would then be scaled as the second


def test_experts_lose_layers_but_not_neurons(tmp_path, rows):
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm("mixtral", num_local_experts=2))
    with pytest.raises(stillhouse.InputError, match="one dense feed-forward block"):
        stillhouse.shrink(teacher, output=tmp_path / "out", ffn_width=8, data=rows)
    assert stillhouse.shrink(teacher, output=tmp_path / "out", layers=1, data=rows)["layers"] == [0]


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "--layers, --ffn-width or both"),
        ({"layers": 3}, "Choose from 1 to 2"),
        ({"layers": 0}, "Choose from 1 to 2"),
        ({"ffn_width": 49}, "Choose from 1 to 48"),
        ({"layers": 1, "encoder": True}, "Whisper's two parts"),
        ({"layers": 1, "examples": 0}, "at least 1"),
        ({"layers": 1, "data": "absent.jsonl"}, "absent.jsonl"),
        ({"layers": 1, "overrides": ["lora.rank=2"]}, "lora.rank does not apply"),
        ({"layers": 1, "overrides": ["data.train=rows.jsonl"]}, "with --data"),
    ],
)
def test_mistakes_are_refused(tmp_path, student, options, message):
    with pytest.raises(stillhouse.InputError, match=message):
        stillhouse.shrink(student, output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_nothing_is_written_over(student):
    with pytest.raises(stillhouse.InputError, match="exists already"):
        stillhouse.shrink(student, output=student, layers=1)


def test_the_command_prints_what_it_records(tmp_path, student, rows):
    words = ["shrink", student, "--layers", "1", "--data", rows, "--output", str(tmp_path / "out"), "--json"]
    printed = json.loads(CliRunner().invoke(app, words).stdout)
    notes = json.loads((tmp_path / "out" / "stillhouse.json").read_text())
    assert notes["shrunk"] == {"teacher": str(Path(student).resolve()), "part": None} | printed
