import json
import signal
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import stillhouse
from stillhouse import InputError, StillhouseError
from stillhouse.exporting import merged
from tests import tiny, tiny_rna
from tests.commands.test_cli import command
from tests.tasks.vision import tiny_vision


def assert_has_the_adapters_logits(export, base, adapter, text="a<new>b"):
    ids = AutoTokenizer.from_pretrained(export)(text, return_tensors="pt")["input_ids"]
    assert ids.tolist() == [AutoTokenizer.from_pretrained(adapter)(text)["input_ids"]]
    before = (model := AutoModelForCausalLM.from_pretrained(base))(ids).logits
    adapted = PeftModel.from_pretrained(model, adapter)(ids).logits
    reloaded = AutoModelForCausalLM.from_pretrained(export)
    assert (adapted - before).abs().max() > 0.01
    torch.testing.assert_close(reloaded(ids).logits, adapted, rtol=1e-4, atol=1e-5)
    return reloaded


@pytest.fixture
def base(tmp_path):
    """Tied embeddings, grown for an added token."""
    model, words = tiny.causal_lm(), tiny.tokenizer()
    words.add_tokens(["<new>"])
    model.resize_token_embeddings(len(words))
    return tiny.save(tmp_path / "base", model, words)


@pytest.fixture(scope="module")
def run(student, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    rows = [{"q": row["question"], "a": row["answer"]} for row in tiny.sums(4)]
    keys = {"model.name": student, "data.train": tiny.write_rows(folder / "train.jsonl", rows), "lora.rank": 2}
    keys |= {"data.columns": {"prompt": "q", "completion": "a"}, "data.validation_share": 0, "optim.lr": 0.05}
    tiny.run(keys, folder / "run")
    return folder / "run"


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(("targets", "tied"), [("q_proj,up_proj", True), ("q_proj,embed_tokens", False)])
def test_tied_embeddings_an_added_token_lora_and_a_merge(base, recipe, tmp_path, targets, tied):
    rows = tiny.write_rows(tmp_path / "new.jsonl", [{"question": "<new>?", "answer": "a <new>"}])
    tiny.run(recipe, tmp_path / "run", model__name=base, data__train=rows, lora__targets=targets, train__max_steps=3)
    stillhouse.export(tmp_path / "run", format="merged", output=tmp_path / "out")
    model = assert_has_the_adapters_logits(tmp_path / "out", base, tmp_path / "run" / "model")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings == tied


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [259]},
    ],
    ids=str,
)
def test_other_trainers_ways_to_teach_an_added_token(base, tmp_path, settings):
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapter = tiny.save(tmp_path / "adapter", model, AutoTokenizer.from_pretrained(base))
    stillhouse.export(adapter, format="merged", output=tmp_path / "out")
    assert_has_the_adapters_logits(tmp_path / "out", base, adapter)


def test_masked_and_vision_adapters_merge(tmp_path):
    masked = {key: value for key, value in tiny_rna.recipe(tmp_path).items() if not key.startswith("model.config")}
    masked |= {"model.name": tiny_rna.save_encoder(tmp_path / "bert"), "lora.targets": "query,word_embeddings"}
    rows = [{"image": str(tiny_vision.noise(tmp_path / "a.png")), "question": "What?", "answer": "Noise"}]
    vision = {"model.name": tiny_vision.save(tmp_path / "vlm", *tiny_vision.smolvlm()), "lora.rank": 2}
    vision |= {"data.train": tiny.write_rows(tmp_path / "images.jsonl", rows), "data.validation_share": 0}
    for name, keys in (("masked", masked), ("vision", vision)):
        tiny.run(keys, tmp_path / name, train__max_steps=2, optim__lr=0.05)
        stillhouse.export(tmp_path / name, format="merged", output=tmp_path / f"{name}-out")
        models = (tmp_path / f"{name}-out", tmp_path / name, keys["model.name"])
        exported, trained, before = (stillhouse.evaluate(model, keys["data.train"])["loss"] for model in models)
        assert exported == pytest.approx(trained, 1e-5) != before


def test_the_command_halves_the_weights_and_prints_the_effect(monkeypatch, capsys, run, tmp_path):
    words = ["export", run, "--format", "merged", "--quantize", "BF16", "--output", tmp_path / "new" / "out"]
    code, out, _ = command(monkeypatch, capsys, *words)
    metrics = json.loads((tmp_path / "new" / "out" / "export.json").read_text())
    assert (code, metrics["version"], metrics["samples"]) == (0, 1, 4 + 3)
    assert f"KL {metrics['quantized']['kl']:.2g}" in out
    assert 0 < metrics["quantized"]["kl"] < 1e-3
    assert metrics["quantized"]["megabytes"] == pytest.approx(metrics["megabytes"] / 2, 0.05)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "out").dtype == torch.bfloat16


def test_the_model_card_follows_and_no_longer_describes_an_adapter(reports, recipe, tmp_path):
    tiny.run(recipe, tmp_path / "run", lora__rank=2, track__samples=0)
    stillhouse.export(tmp_path / "run", format="merged", output=tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "library_name: transformers" in card and "A LoRA adapter" not in card and "train.jsonl" in card


def test_a_merge_that_loses_the_adapter_leaves_nothing(monkeypatch, run, tmp_path):
    monkeypatch.setattr(merged, "merge", lambda model: model.unload())
    with pytest.raises(StillhouseError, match="not the trained model: after merging, a logit is off"):
        stillhouse.export(run, format="merged", output=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_no_export_goes_where_the_run_would_replace_it(run):
    with pytest.raises(InputError, match="next save replaces"):
        stillhouse.export(run, format="merged", output=run / "model" / "out")


def test_sigterm_leaves_nothing(monkeypatch, capsys, run, tmp_path):
    monkeypatch.setattr(merged.Merged, "finish", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert command(monkeypatch, capsys, "export", run, "--format", "merged", "--output", tmp_path / "out")[0] == 143
    assert list(tmp_path.iterdir()) == []


def test_a_template_that_is_not_saved_is_a_mismatch(monkeypatch, run, tmp_path):
    save = merged._save
    monkeypatch.setattr(merged, "_save", lambda *given: (save(*given), (given[2] / "chat_template.jinja").unlink()))
    with pytest.raises(StillhouseError, match="gives other tokens"):
        stillhouse.export(run, format="merged", output=tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tflite"}, "Choose merged, gguf, ctranslate2, onnx"),
        ({"quantize": "q8_0"}, "Choose bf16, fp16"),
        ({"format": "ctranslate2"}, "not for a text model. Choose merged or gguf"),
        ({"output": "kept"}, "exists already"),
        ({"output": "kept/notes.txt/out"}, "cannot write"),
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "kept/odd.jsonl"}, "no usable row: line 1"),
        ({"overrides": ["model.quantize=4"]}, "model.quantize does not apply"),
    ],
)
def test_refusals_come_before_any_weights(monkeypatch, run, tmp_path, options, message):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("weights were loaded"))
    monkeypatch.chdir(tmp_path)
    Path("kept").mkdir()
    Path("kept/notes.txt").write_text("mine")
    tiny.write_rows("kept/odd.jsonl", [{"colour": "red"}])
    with pytest.raises(InputError, match=message):
        stillhouse.export(run, **{"format": "merged", "output": "out"} | options)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["kept", "notes.txt", "odd.jsonl"]
