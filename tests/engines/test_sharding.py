"""What each rank holds, and ranks that do not call the same modules."""

import os

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.engines import Engine, engine_for, join_world
from stillhouse.engines.blocks import lay_out
from stillhouse.engines.zero_import import import_deepspeed
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.models.head import HeadHook
from stillhouse.training.checkpointer import Checkpointer
from tests import tiny
from tests.ranks import ENGINES, USUAL, on_two_ranks

IDS = [torch.tensor([[5, 6, 7, 8, 9, 10]]), torch.tensor([[20, 3, 3, 3, 3, 21]])]


class Experts(nn.Module):
    """A pass goes to one expert, which its length picks."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, hidden):
        return self.experts[hidden.shape[1] % 3](hidden)


def with_experts():
    model = tiny.causal_lm()
    for layer in model.model.layers:
        layer.mlp = Experts()
    return model, [{"input_ids": IDS[0]}, {"input_ids": IDS[1][:, :5]}]


def with_layerdrop():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2, "vocab_size": 32}
    config = AutoConfig.for_model("opt", num_hidden_layers=4, layerdrop=0.5, dropout=0.0, **shape)
    return AutoModelForCausalLM.from_config(config), [{"input_ids": ids} for ids in IDS]


def with_a_tower():
    text = tiny.causal_lm().config
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower = AutoConfig.for_model("clip_vision_model", image_size=8, patch_size=4, **shape)
    model = LlavaForConditionalGeneration(LlavaConfig(vision_config=tower, text_config=text, image_token_index=3))
    return model, [{"input_ids": IDS[0]}, {"input_ids": IDS[1], "pixel_values": torch.randn(1, 3, 8, 8)}]


def with_a_tower_under_frozen_layers():
    """Only the rank with the image needs a backward pass through the first layer."""
    model, passes = with_a_tower()
    for part in (model.get_input_embeddings(), model.model.language_model.layers[0], model.model.vision_tower):
        part.requires_grad_(False)
    return model, passes


def norms(build, keys):
    """Three updates of two passes, which the ranks take in turn. Between them, the ranks generate unequally."""
    model, passes = build()
    plain = {"model.name": "unused", "output": "unused", "engine": {"device": "cpu", "precision": "fp32"}}
    recipe, found = load_recipe(plain | keys), []

    def loss(inputs):
        return model(**inputs, use_cache=False).logits.square().mean(), None

    def generate(number):
        return model.generate(IDS[0], min_new_tokens=1 + 3 * number, max_new_tokens=1 + 3 * number).tolist()

    with join_world(recipe) as world:
        engine = engine_for(recipe, world, True)(recipe, world, ModelWrapper(model, HeadHook(model), None))
        for step in range(3):
            mine = [(step + world.rank) % 2] if world.size == 2 else [0, 1]
            model.train()
            for number in mine:
                torch.manual_seed(10 * step + number)
                engine.accumulate(loss, passes[number], last=number == mine[-1])
            found.append(engine.update(1e-3))
            model.eval()
            answers = {number: engine.infer(generate, number, alone=True) for number in mine}
        engine.close()
    return found, answers


@pytest.mark.parametrize("build", [with_experts, with_layerdrop, with_a_tower, with_a_tower_under_frozen_layers])
def test_ranks_that_call_different_modules_give_the_one_process_gradient(build):
    expected, answers = norms(build, {})
    for name in (*USUAL, "zero1"):
        (found, first), (_, second) = on_two_ranks(norms, build, ENGINES[name])
        assert found == pytest.approx(expected, rel=1e-5), name
        assert first | second == answers, name


def test_blocks_are_the_layers_that_every_pass_calls():
    model = with_a_tower()[0]
    assert lay_out(ModelWrapper(model, None, None)).blocks == list(model.model.language_model.layers)
    assert lay_out(ModelWrapper(with_layerdrop()[0], None, None)).blocks == []
    layers = (model := tiny.causal_lm(num_hidden_layers=3)).model.layers
    layers[2].mlp.up_proj.weight = layers[0].mlp.up_proj.weight
    assert lay_out(ModelWrapper(model, None, None)).blocks == [layers[1]]


def held(weight):
    """How many of its values this rank has."""
    if hasattr(weight, "ds_tensor"):
        return weight.ds_tensor.numel() + weight.data.numel()
    return weight.to_local().numel() if isinstance(weight, DTensor) else weight.numel()


def watched(recipe, output):
    """The most fp32 values that this rank had of the teacher and of the student while loading, and at the end."""
    import_deepspeed(torch.device("cpu"))
    from stillhouse.engines.zero import Zero

    roots, peaks, ends, teachers = [], {}, [], []
    made, saved = ModelWrapper.__init__, Checkpointer.save_model

    def in_fp32(root):
        return sum(held(weight) for weight in root.parameters() if weight.dtype == torch.float32)

    def watching(cast):
        def watch(*arguments, **options):
            cast(*arguments, **options)
            peaks.update({root: max(peaks.get(root, 0), in_fp32(root)) for root in roots})

        return watch

    def save(checkpointer):
        saved(checkpointer)
        ends[:] = map(in_fp32, roots)
        state = roots[0].model.state_dict()
        teachers.append({name: w.full_tensor() if isinstance(w, DTensor) else w for name, w in state.items()})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelWrapper, "__init__", lambda root, *rest: (made(root, *rest), roots.append(root))[0])
        patch.setattr(Checkpointer, "save_model", save)
        for owner in (Engine, Zero):
            patch.setattr(owner, "cast", watching(owner.cast))
        tiny.run(recipe, output)
    original = AutoModelForCausalLM.from_pretrained(recipe["teacher.name"], dtype=torch.float32)
    torch.testing.assert_close(teachers[-1], original.state_dict(), rtol=0, atol=0)
    return [count / original.num_parameters() for count in (*(peaks[root] for root in roots), *ends)]


@pytest.mark.parametrize("name", ["fsdp", "zero3"])
def test_no_rank_ever_holds_a_whole_model_and_the_teacher_is_unchanged(recipe, tmp_path, name):
    """The file is bf16, so what is fp32 has been copied out of it."""
    model = tiny.save(tmp_path / "deep", tiny.causal_lm(num_hidden_layers=8, intermediate_size=128).bfloat16())
    recipe |= ENGINES[name] | {"model.name": model, "teacher.name": model, "train.max_steps": 1}
    recipe["cache.dir"] = str(tmp_path / "cache")  # with a full one, the teacher would not be loaded
    for shares in on_two_ranks(watched, recipe, tmp_path / "run"):
        assert len(shares) == 4
        assert all(0.45 < share < 0.6 for share in shares), shares


@pytest.mark.parametrize("name", ["ddp", "zero3"])
def test_scoring_on_two_ranks(student, teacher, validation, name):
    keys = {"teacher.name": teacher, "text.max_new_tokens": 6}
    expected = stillhouse.evaluate(student, validation, keys)
    exact = {name: expected.pop(name) for name in list(expected) if not isinstance(expected[name], int | float)}
    assert "samples" in exact
    for metrics in on_two_ranks(stillhouse.evaluate, student, validation, keys | ENGINES[name]):
        assert {name: metrics.pop(name) for name in exact} == exact
        assert metrics == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["fsdp-offload", "zero3-offload"])
def test_a_sharding_engine_needs_no_launcher_for_one_rank(recipe, tmp_path, name):
    linear = nn.functional.linear
    for output, keys in {"one": {}, name: ENGINES[name]}.items():
        tiny.run(recipe | keys, tmp_path / output)
    assert tiny.curve(tmp_path / name) == pytest.approx(tiny.curve(tmp_path / "one"), rel=1e-5)
    assert not torch.distributed.is_initialized()
    assert "LOCAL_RANK" not in os.environ
    assert nn.functional.linear is linear


@pytest.mark.parametrize("key", ["zero_optimization.overlap_com", "gradient_predivide_factor"])
def test_what_deepspeed_refuses_is_an_input_error(recipe, tmp_path, key):
    recipe[f"engine.deepspeed_config.{key}"] = 4
    with pytest.raises(stillhouse.InputError, match=f"DeepSpeed refuses it: .*{key.split('.')[-1]}"):
        on_two_ranks(tiny.run, recipe, tmp_path / "run")
