import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

import stillhouse
from stillhouse import InputError
from tests import tiny


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.targets": "q_proj,v_prj"}, "'v_prj' matches no layer.*v_proj"),
        ({"lora.targets": "lm_head"}, "matches no layer"),
        ({"model.freeze": "embed_token"}, "Did you mean embed_tokens"),
        ({"model.freeze": "model"}, "no weight to train"),
        ({"model.name": "./absent"}, "not a folder"),
        ({"model.config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"model.config": {"hidden_size": 16}}, "model.init=random"),
        ({"model.config": {"hidden_size": "32k"}}, "whole number"),
        ({"model.attention": "fastest"}, "model.name: cannot load"),
        ({"data.max_length": 257}, "takes 256"),
        ({"data.language": "fr"}, "does not apply"),
        ({"loss.balance": 0.1}, "no experts"),
        ({"train.best_by": "wer", "data.validation_share": 0.2}, "train.best_by"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(recipe, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        tiny.run(recipe | changes, tmp_path / "run")
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize(
    ("shape", "damage"),
    [
        ({"hidden_size": 16}, None),
        ({"num_hidden_layers": 1}, None),
        ({"num_hidden_layers": 3}, None),
        ({}, "adapter_model.safetensors"),
        ({}, "adapter_config.json"),
    ],
)
@pytest.mark.filterwarnings("ignore:Found .* adapter keys")
def test_an_adapter_that_does_not_load_whole_is_an_error(recipe, tmp_path, shape, damage):
    get_peft_model(tiny.causal_lm(**shape), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    if damage:
        (tmp_path / "lora" / damage).write_bytes((tmp_path / "lora" / damage).read_bytes()[:100])
    with pytest.raises(InputError, match=r"model\.adapter"):
        tiny.run(recipe, tmp_path / "run", model__adapter=str(tmp_path / "lora"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_from_elsewhere_may_cover_the_head(recipe, tmp_path, options):
    base = tiny.causal_lm(tie_word_embeddings=False)
    recipe["model.name"] = tiny.save(tmp_path / "base", base)
    config = LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | options)
    get_peft_model(base, config).save_pretrained(tmp_path / "lora")
    result = tiny.run(
        recipe, tmp_path / "run", model__adapter=str(tmp_path / "lora"), data__validation=recipe["data.train"]
    )
    moments = [
        value
        for name, value in tiny.last_tensors(result.output).items()
        if "exp_avg/model.base_model.model.lm_head" in name
    ]
    assert moments
    assert all(moment.any() for moment in moments)
    scored = stillhouse.evaluate(result.model, recipe["data.train"])
    assert scored["loss"] == pytest.approx(result.after["validation"]["loss"], rel=1e-5)


def test_frozen_modules_get_no_training_and_no_adapter(recipe, tmp_path):
    for name, changes in {"full": {}, "lora": {"lora.rank": 2}}.items():
        tiny.run(recipe | changes, tmp_path / name, model__freeze="layers.0,embed_tokens")
        trained = " ".join(tiny.last_tensors(tmp_path / name))
        assert "layers.1" in trained
        assert "layers.0" not in trained
        assert "embed_tokens" not in trained


def test_pickles_remote_code_and_missing_files_are_refused(recipe, tmp_path, student):
    folder = shutil.copytree(student, tmp_path / "copy")
    recipe["model.name"] = str(folder)
    (folder / "model.safetensors").unlink()
    torch.save(tiny.causal_lm().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="Only safetensors"):
        tiny.run(recipe, tmp_path / "run")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        tiny.run(recipe, tmp_path / "run")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match=r"model\.trust_remote_code=true"):
        tiny.run(recipe, tmp_path / "run")


def test_generation_settings_neither_stop_the_save_nor_steer_predict(recipe, tmp_path, teacher):
    folder = shutil.copytree(teacher, tmp_path / "copy")
    (folder / "generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6, "repetition_penalty": 9.0}')
    result = tiny.run(recipe, tmp_path / "run", model__name=str(folder), optim__lr=0)
    replies = [stillhouse.predict(model, ["a", "bc"], max_new_tokens=30) for model in (result.model, teacher)]
    assert replies[0] == replies[1]


def test_a_quantised_checkpoint_is_refused(recipe, tmp_path, student):
    config = shutil.copytree(student, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(InputError, match="quantised"):
        tiny.run(recipe, tmp_path / "run", teacher__name=str(config.parent))


def test_an_adapters_trained_biases_are_saved(recipe, tmp_path, validation):
    base = tiny.causal_lm(attention_bias=True)
    recipe |= {"model.name": tiny.save(tmp_path / "base", base), "data.validation": validation}
    get_peft_model(base, LoraConfig(target_modules=["q_proj"], bias="all")).save_pretrained(tmp_path / "lora")
    result = tiny.run(recipe, tmp_path / "run", model__adapter=str(tmp_path / "lora"))
    assert stillhouse.evaluate(result.model, validation)["loss"] == pytest.approx(result.after["validation"]["loss"])


FAMILIES = {
    "mamba": {"state_size": 4},
    "mixtral": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 48, "head_dim": 8},
    "jamba": {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize("kind", FAMILIES)
def test_recurrent_and_expert_models_take_lora_by_default_and_resume(recipe, tmp_path, kind):
    recipe |= {"model.name": tiny.save(tmp_path / kind, tiny.causal_lm(kind, **FAMILIES[kind])), "lora.rank": 2}
    result = tiny.run(recipe, tmp_path / "run", data__validation=recipe["data.train"])
    assert result.after["validation"]["loss"] < result.before["validation"]["loss"]
    assert ("balance" in tiny.metrics(result.output)[0]) == (kind == "mixtral")
    assert any(".experts." in name for name in tiny.last_tensors(result.output)) == (kind in ("mixtral", "llama4_text"))
    assert tiny.run(recipe, tmp_path / "run", data__validation=recipe["data.train"]) == result
