"""Pruning with a refit. Students are loaded by plain transformers."""

import copy
import json
import re
import weakref
from importlib import import_module

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
)

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.pruning import planning
from stillhouse.pruning.allocation import Option, allocate, combinations
from stillhouse.pruning.calibration import Calibration
from stillhouse.pruning.examples import drawn
from stillhouse.pruning.least_squares import FLOOR, RIDGE, LeastSquares
from stillhouse.pruning.request import parameters_for
from stillhouse.pruning.rescaling import rescale
from stillhouse.training.build import resolve_run
from tests import tiny, tiny_rna
from tests.pruning.test_shrink import IDS, logits, silence
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

FEW = {"examples": 2, "tokens": 300}


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(12))


def ridge_solution(inputs, targets, weights, old, kept):
    """The method as one stacked float64 least-squares problem."""
    inputs, targets = inputs.double() * weights, targets.double() * weights
    energy = inputs.square().sum(0)
    ridge = (RIDGE * energy + FLOOR * energy.mean())[kept].sqrt()
    left = torch.cat([inputs[:, kept], ridge.diag()])
    right = torch.cat([targets, ridge[:, None] * old.double().T[kept]])
    return torch.linalg.lstsq(left, right).solution.T


def test_size_1_leaves_the_logits(tmp_path, student, rows):
    found = stillhouse.shrink(student, output=tmp_path / "out", size=1, data=rows, **FEW)
    assert found["parameters"] == found["teacher_parameters"] and found["forward_kl"] == 0
    torch.testing.assert_close(logits(tmp_path / "out"), logits(student), rtol=0, atol=0)


def test_the_refit_is_the_float64_least_squares_solution(tmp_path):
    """The second layer's inputs are the pruned first layer's, and its target is the teacher's state."""
    teacher = tiny.causal_lm()
    texts = torch.randint(3, 259, (3, 150), generator=torch.Generator().manual_seed(0))
    data = tiny.write_rows(tmp_path / "ids.jsonl", [{"input_ids": text.tolist()} for text in texts])
    stillhouse.shrink(tiny.save(tmp_path / "t", teacher), output=tmp_path / "s", ffn_width=20, refit=True, data=data)
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "s")

    def states(model, number):
        layer, seen = model.model.layers[number], {}
        with (
            layer.post_attention_layernorm.register_forward_pre_hook(lambda _, given: seen.update(rest=given[0])),
            layer.register_forward_hook(lambda _, __, output: seen.update(output=output)),
            torch.no_grad(),
        ):
            model(texts[:, :-1])
        return seen["rest"].flatten(0, 1), seen["output"].flatten(0, 1)

    for number, (whole, pruned) in enumerate(zip(teacher.model.layers, student.model.layers, strict=True)):
        kept = torch.cdist(pruned.mlp.up_proj.weight, whole.mlp.up_proj.weight).argmin(1)
        rest, target = states(student, number)[0], states(teacher, number)[1]
        normed = whole.post_attention_layernorm(rest)
        neurons = whole.mlp.act_fn(whole.mlp.gate_proj(normed)) * whole.mlp.up_proj(normed)
        weights = 1 / target.double().norm(dim=1, keepdim=True)
        expected = ridge_solution(neurons, target - rest, weights, whole.mlp.down_proj.weight, kept)
        torch.testing.assert_close(pruned.mlp.down_proj.weight.double(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("span", [1, 3])
def test_the_unit_that_goes_is_that_of_an_exhaustive_search(span):
    torch.manual_seed(0)
    inputs, old = torch.randn(60, 12) @ torch.randn(12, 12), torch.randn(5, 12)
    targets, weights = inputs @ old.T + torch.randn(60, 5), torch.rand(60, 1) + 0.5
    problem = LeastSquares(old, None)
    problem.add(inputs, targets, weights)
    energy = (inputs * weights).double().square().sum(0)

    def error(units):
        kept = torch.arange(12).view(-1, span)[units].flatten()
        new = torch.zeros(5, 12).double().index_copy(1, kept, ridge_solution(inputs, targets, weights, old, kept))
        penalty = ((new - old).square() * (RIDGE * energy + FLOOR * energy.mean())).sum()
        return ((inputs.double() @ new.T - targets) * weights).square().sum() + penalty

    options = [[unit for unit in range(12 // span) if unit != gone] for gone in range(12 // span)]
    assert problem.choose(12 // span - 1, span).tolist() == min(options, key=error)


def test_the_same_neurons_stay_in_mixed_precision_and_after_another_choice():
    """The inputs are nearly collinear, as neurons are, so a rounded inverse would rank them otherwise."""
    torch.manual_seed(0)
    inputs, old = torch.randn(400, 8) @ torch.randn(8, 192) + 0.1 * torch.randn(400, 192), torch.randn(16, 192)
    plain, mixed = LeastSquares(old, None), LeastSquares(old, None)
    for problem in (plain, mixed):
        problem.add(inputs, inputs @ old.T, torch.ones(400, 1))
    with torch.autocast("cpu", torch.bfloat16):
        mixed.choose(100)
        chosen = mixed.choose(24)
    assert chosen.tolist() == plain.choose(24).tolist()


def test_the_teacher_is_freed_before_the_student_is_saved(tmp_path, rows, monkeypatch):
    """Saving loads the student again. Beside the teacher, that would be the command's peak of memory."""
    command = import_module("stillhouse.commands.shrink")
    pruner, save, weights, alive = command.Pruner, command.save, [], []

    def noting(task, teacher, *rest):
        weights.extend(map(weakref.ref, teacher.parameters()))
        return pruner(task, teacher, *rest)

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        save(*arguments)

    monkeypatch.setattr(command, "Pruner", noting)
    monkeypatch.setattr(command, "save", counting)
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm())
    stillhouse.shrink(teacher, output=tmp_path / "out", size=0.8, data=rows, **FEW)
    assert weights and alive == [0]


@pytest.mark.parametrize("cut", [{"ffn_width": 16}, {"layers": 2}])
def test_a_refit_lowers_the_kl(tmp_path, cut):
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm(num_hidden_layers=3))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(7))
    plain, refitted = (
        stillhouse.shrink(teacher, output=tmp_path / str(refit), data=data, refit=refit, tokens=200, **cut)
        for refit in (False, True)
    )
    assert refitted["parameters"] == plain["parameters"] and refitted["forward_kl"] < 0.7 * plain["forward_kl"]


@pytest.mark.parametrize(("kind", "heads", "idle"), [("llama", 4, [0, 1, 2, 3]), ("llama", 2, [0, 1, 3, 4, 5, 6])])
def test_the_heads_that_write_nothing_go(tmp_path, rows, kind, heads, idle):
    """A whole group with its keys and values, or three of each group's four."""
    model = tiny.causal_lm(kind, num_attention_heads=8)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.view(32, 8, 4)[:, idle] = 0
    teacher = tiny.save(tmp_path / "teacher", model)
    stillhouse.shrink(teacher, output=tmp_path / "out", heads=heads, data=rows, **FEW)
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "out").config
    assert (config.num_attention_heads, config.num_key_value_heads) == (heads, 1 if heads == 4 else 2)
    torch.testing.assert_close(logits(tmp_path / "out"), logits(teacher), rtol=1e-3, atol=1e-4)


def test_size_prunes_what_does_no_damage(tmp_path, rows):
    model = tiny.causal_lm(num_hidden_layers=4)
    silence(model.model.layers[2].self_attn.o_proj, model.model.layers[2].mlp.down_proj)
    size = model.num_parameters() - sum(weight.numel() for weight in model.model.layers[2].parameters())
    teacher = tiny.save(tmp_path / "teacher", model)
    found = stillhouse.shrink(teacher, output=tmp_path / "out", size=size, data=rows, **FEW)
    assert (found["layers"], found["ffn_width"], found["parameters"]) == ([0, 1, 3], 48, size)
    torch.testing.assert_close(logits(tmp_path / "out"), logits(teacher), rtol=1e-3, atol=1e-4)


def test_the_allocation_is_the_best_of_all_combinations():
    random = np.random.default_rng(0)
    axes = [[Option(n, np.array([n * unit]), random.random() * n * n) for n in range(6)] for unit in (3, 5, 11)]
    best = allocate([combinations(str(n), {"width": options}) for n, options in enumerate(axes)], 47)
    enough = [(a, b, c) for a in axes[0] for b in axes[1] for c in axes[2] if (a.saved + b.saved + c.saved) >= 47]
    assert best.damage == pytest.approx(min(sum(option.damage for option in way) for way in enough))


def test_a_size_out_of_reach_is_refused_with_the_smallest_in_reach(tmp_path, student, rows):
    with pytest.raises(stillhouse.InputError, match="cannot be reached") as refusal:
        stillhouse.shrink(student, output=tmp_path / "out", size=0.01, data=rows, **FEW)
    smallest = int(re.search(r"--size (\d+)", str(refusal.value))[1])
    with pytest.raises(stillhouse.InputError, match="cannot be reached"):
        stillhouse.shrink(student, output=tmp_path / "out", size=smallest - 1, data=rows, **FEW)
    assert (
        stillhouse.shrink(student, output=tmp_path / "out", size=smallest, data=rows, **FEW)["parameters"] == smallest
    )


def test_sizes_are_shares_or_counts():
    sizes = [0.6, "0.6", "60%", "80M", "1.5b", "500k", 1, "1", 80_000_000, 8e7]
    expected = [600, 600, 600, 80 * 10**6, 15 * 10**8, 500_000, 1000, 1000, 80 * 10**6, 80 * 10**6]
    assert [parameters_for(size, 1000) for size in sizes] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "half"}, "such as 0.6"),
        ({"size": 0}, "such as 0.6"),
        ({"size": "1B"}, "Ask for fewer"),
        ({"heads": 3}, "Choose from 2, 4"),
        ({"experts": 1}, "no one such setting"),
        ({"vocabulary": 100}, "needed to encode any text"),
        ({"window": 5}, "Whisper"),
    ],
)
def test_mistakes_are_refused(tmp_path, student, rows, options, message):
    with pytest.raises(stillhouse.InputError, match=message):
        stillhouse.shrink(student, output=tmp_path / "out", data=rows, **FEW, **options)
    assert not (tmp_path / "out").exists()


PER_LAYER = {"vocab_size_per_layer_input": 259, "hidden_size_per_layer_input": 4, "num_kv_shared_layers": 2}
PER_LAYER |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 8, "pad_token_id": 0}
FAMILIES = {
    "gpt2": {"n_inner": 48},
    "phi3": {},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8},
    "granite": {"residual_multiplier": 0.3},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "gemma3n_text": PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": PER_LAYER | {"global_head_dim": 8},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_experts": 6, "moe_intermediate_size": 16},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 8},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_causal_families_reach_a_size(tmp_path, rows, kind):
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm(kind, num_hidden_layers=4, **FAMILIES[kind]))
    found = stillhouse.shrink(teacher, output=tmp_path / "out", size=0.85, data=rows, examples=1, tokens=100)
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert 0.7 < student.num_parameters() / found["teacher_parameters"] <= 0.85
    assert student.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 9)


def test_the_experts_that_are_never_chosen_go(tmp_path, rows):
    model = tiny.causal_lm("mixtral", num_local_experts=4)
    model.model.embed_tokens.weight.data[:, 0] = 3
    for layer in model.model.layers:
        layer.mlp.gate.weight.data[[0, 2], 0] = -9
    teacher = tiny.save(tmp_path / "teacher", model)
    assert stillhouse.shrink(teacher, output=tmp_path / "out", experts=2, data=rows, **FEW)["experts"] == 2
    torch.testing.assert_close(logits(tmp_path / "out"), logits(teacher), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["rna", "experts", "bert", "modernbert", "esm"])
def test_encoders_reach_a_size(tmp_path, kind):
    if kind in ("rna", "experts"):
        teacher = tiny_rna.save(tmp_path / "teacher", num_hidden_layers=3, use_experts=kind == "experts")
    else:
        teacher = tiny_rna.save_encoder(tmp_path / "teacher", kind=kind, num_hidden_layers=4)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"sequence": one} for one in tiny_rna.sequences(6)])
    found = stillhouse.shrink(teacher, output=tmp_path / "out", size=0.6, data=data, **FEW)
    student = AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert 0.45 < student.num_parameters() / found["teacher_parameters"] <= 0.6


@pytest.mark.parametrize("family", [tiny_vision.smolvlm, tiny_vision.qwen])
def test_a_vision_encoder_is_pruned_with_its_language_part(tmp_path, family):
    teacher, out = tiny_vision.save(tmp_path / "teacher", *family()), tmp_path / "out"
    row = {"image": tiny_vision.noise(tmp_path / "a.png"), "question": "What?", "answer": "a car"}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row, {"question": "2+2?", "answer": "4"}])
    found = stillhouse.shrink(teacher, output=out, size=0.9, ffn_width=12, encoder=True, data=data, tokens=40)
    student = AutoModelForImageTextToText.from_pretrained(out)
    assert student.config.vision_config.intermediate_size == 12
    assert student.num_parameters() == found["parameters"] <= 0.9 * found["teacher_parameters"]
    assert stillhouse.evaluate(out, data, ["vision.max_new_tokens=2"])["examples"] == 2


def test_whisper_is_pruned_in_both_parts_with_a_shorter_window(tmp_path):
    teacher = whisper.save(tmp_path / "teacher", seconds=2)
    data, out = whisper.manifest(tmp_path, 3), tmp_path / "out"
    found = stillhouse.shrink(teacher, ["data.language=en"], output=out, size=0.8, window=1, data=data, examples=1)
    assert found["parameters"] <= 0.8 * found["teacher_parameters"] and {"encoder", "layers"} <= found.keys()
    heard = AutoProcessor.from_pretrained(out)(whisper.tone(), sampling_rate=16000, return_tensors="pt")
    assert heard.input_features.shape[-1] == 100
    assert len(AutoModelForSpeechSeq2Seq.from_pretrained(out).generate(**heard, language="en")) == 1
    assert json.loads((out / "stillhouse.json").read_bytes())["shrunk"]["window"] == 1


def test_qwen3_vl_keeps_feeding_its_early_vision_layers_to_the_language_part(tmp_path):
    teacher = tiny_vision.save(tmp_path / "teacher", *tiny_vision.qwen3())
    row = {"image": tiny_vision.noise(tmp_path / "a.png"), "question": "What?", "answer": "a car"}
    data = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    found = stillhouse.shrink(teacher, output=tmp_path / "out", size=0.85, data=data, tokens=40)
    student = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert student.num_parameters() == found["parameters"] <= 0.85 * found["teacher_parameters"]
    assert student.config.vision_config.deepstack_visual_indexes == [0]


def test_several_files_give_equal_shares_of_the_tokens(tmp_path, student):
    files = [tiny.write_rows(tmp_path / f"{count}.jsonl", tiny.sums(count, count)) for count in (20, 200)]
    recipes = [load_recipe({"model.name": student, "data.train": file}) for file in files]
    fitted = drawn(recipes, 2, 1000, None)[1].fitted
    shares = [sum(len(row.tokens) for row in fitted if row.file == file) for file in files]
    assert shares == pytest.approx([500, 500], abs=60)


@pytest.mark.parametrize("kind", ["llama", "gemma", "gpt2"])
def test_logits_that_are_too_sure_are_scaled_to_the_teachers(tmp_path, rows, kind):
    teacher = tiny.causal_lm(kind, **({"head_dim": 8} if kind == "gemma" else {}))
    task, examples = drawn(
        [load_recipe({"model.name": tiny.save(tmp_path / "t", teacher), "data.train": rows})], 2, 0, None
    )
    student = copy.deepcopy(teacher)
    student.lm_head.weight = torch.nn.Parameter(teacher.lm_head.weight / 0.8)
    with torch.no_grad():
        assert rescale(student, Calibration(task, teacher, examples.measured, [])) == 0.8
        torch.testing.assert_close(student(IDS).logits, teacher(IDS).logits)


def test_a_refitted_student_is_trained_with_defaults_of_its_own(tmp_path, student, rows):
    stillhouse.shrink(student, output=tmp_path / "shrunk", ffn_width=24, refit=True, data=rows, **FEW)
    keys = {"model.name": str(tmp_path / "shrunk"), "teacher.name": student, "data.train": rows}
    keys |= {"train.max_steps": 1, "track.samples": 0, "data.validation_share": 0, "data.max_length": 64}

    def settings(**changes):
        recipe = resolve_run(load_recipe(keys | changes), training=True).recipe
        return recipe.optim.lr, recipe.loss.ce, recipe.loss.on_policy

    assert settings() == (1e-4, 0.2, 0.5)
    assert settings(**{"optim.lr": 1e-3, "loss.temperature": 2}) == (1e-3, 1, 0)
    tiny.run(keys, tmp_path / "run")
    assert stillhouse.train(tmp_path / "run" / "recipe.yaml", ["train.max_steps=2"]).steps == 2
    assert "unlikelihood" in tiny.metrics(tmp_path / "run")[-1]
    assert settings(**{"model.name": str(tmp_path / "run")}) == (5e-5, 1, 0)


def test_experts_are_left_whole_if_fewer_cannot_run(tmp_path, rows, monkeypatch):
    keep_experts = planning.keep_experts

    def broken(*arguments):
        student = keep_experts(*arguments)
        student.model.norm.weight = torch.nn.Parameter(torch.ones(3))
        return student

    monkeypatch.setattr(planning, "keep_experts", broken)
    teacher = tiny.save(tmp_path / "teacher", tiny.causal_lm("mixtral", num_local_experts=4))
    stillhouse.shrink(teacher, output=tmp_path / "out", size=0.85, data=rows, examples=1, tokens=100)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.num_local_experts == 4
