import signal

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoProcessor, WhisperForConditionalGeneration

import stillhouse
from stillhouse import InputError, Interrupted
from stillhouse.engines import Engine
from stillhouse.tasks.speech import attention
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.speech.features import spec_augment
from tests import tiny
from tests.tasks.speech import whisper
from tests.tasks.speech.whisper import WORDS


@pytest.fixture
def distilling(recipe, large):
    return recipe | {"teacher.name": large, "loss.divergence": "taid", "loss.hidden": 0.5, "speech.spec_augment": 0.2}


def own_pass(name, folder, model=None):
    """For each clip: the model's output from its own processor and labels, those labels, and the clip's positions."""
    processor, model = (
        AutoProcessor.from_pretrained(name),
        model or WhisperForConditionalGeneration.from_pretrained(name),
    )
    for number, word in enumerate(WORDS):
        samples = read_audio(folder / "tones" / f"{number}.wav", 16000)
        features = processor.feature_extractor(samples, sampling_rate=16000, return_tensors="pt")
        text = f"<|en|><|transcribe|><|notimestamps|> {word}<|endoftext|>"
        labels = processor.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        yield model(**features, labels=labels), labels.numel(), len(samples) // 320


def own_loss(name, folder, model=None):
    outputs, counts, _ = zip(*own_pass(name, folder, model), strict=True)
    return sum(output.loss * count for output, count in zip(outputs, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize("micro", [7, 2])
def test_loss_and_gradient_are_the_models_own(recipe, small, tmp_path, micro):
    tiny.run(recipe, tmp_path / "run", train__batch_size=7, train__micro_batch_size=micro)
    model = WhisperForConditionalGeneration.from_pretrained(small)
    model.model.encoder.embed_positions.requires_grad_(False)
    loss = own_loss(small, tmp_path, model)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert tiny.curve(tmp_path / "run") == pytest.approx([loss.item(), norm.item()], rel=1e-5)


def test_a_teacher_with_other_mel_bins_and_token_ids_gets_its_own_inputs(recipe, small, large, tmp_path):
    recipe |= {"teacher.name": large, "loss.hidden": 0.5, "train.batch_size": 7, "optim.lr": 0}
    tiny.run(recipe, tmp_path / "run")
    saved = tiny.last_tensors(tmp_path / "run")
    weight, bias = (saved[f"weight/projections.0.{name}"].double() for name in ("weight", "bias"))
    ours, theirs = (AutoProcessor.from_pretrained(name).tokenizer.get_vocab() for name in (small, large))
    assert ours["<|transcribe|>"] != theirs["<|transcribe|>"]
    divergences, errors = [], []
    for (student, _, real), (teacher, *_) in zip(own_pass(small, tmp_path), own_pass(large, tmp_path), strict=True):
        q = student.logits[0, :, list(ours.values())].double().softmax(-1)
        p = teacher.logits[0, :, [theirs[token] for token in ours]].double().softmax(-1)
        divergences.append((p * (p / q).log()).sum(-1))
        projected = student.encoder_last_hidden_state[0, :real].double() @ weight.T + bias
        errors.append((projected - teacher.encoder_last_hidden_state[0, :real]).square())
    [row] = tiny.metrics(tmp_path / "run")
    assert row["distill"] == pytest.approx(torch.cat(divergences).mean().item(), rel=1e-5)
    assert row["hidden"] == pytest.approx(torch.cat(errors).mean().item(), rel=1e-5)
    assert row["loss"] == pytest.approx(row["ce"] + row["distill"] + 0.5 * row["hidden"], rel=1e-5)


@pytest.mark.parametrize("name", ["forward_kl", "reverse_kl", "jsd", "skew_kl", "skew_reverse_kl", "tvd", "taid"])
def test_every_divergence_brings_the_student_nearer(recipe, large, tmp_path, name):
    recipe |= {"teacher.name": large, "loss.ce": 0, "loss.divergence": name, "data.validation": recipe["data.train"]}
    result = tiny.run(recipe, tmp_path / "run", train__max_steps=6, train__eval_every=6)
    assert result.after["validation"]["forward_kl"] < 0.9 * result.before["validation"]["forward_kl"]


def test_a_distillation_resumes_bit_for_bit(distilling, tmp_path, monkeypatch):
    distilling |= {"lora.rank": 2, "lora.dropout": 0.2, "model.config": {"dropout": 0.1}, "loss.taid.alpha": 0.5}
    distilling |= {"data.validation": whisper.manifest(tmp_path, 2, "two.jsonl"), "train.epochs": 3}
    tiny.run(distilling, tmp_path / "unbroken")
    update, calls = Engine.update, []

    def stopping(engine, lr):
        calls.append(np.random.rand())  # nothing may depend on numpy's global generator
        if len(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return update(engine, lr)

    monkeypatch.setattr(Engine, "update", stopping)
    with pytest.raises(Interrupted, match="step 3"):
        tiny.run(distilling, tmp_path / "run")
    halfway = tiny.last_tensors(tmp_path / "run")["weight/projections.0.weight"].clone()
    tiny.run(distilling, tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert not torch.equal(halfway, tiny.last_tensors(tmp_path / "run")["weight/projections.0.weight"])


def test_lora_with_gradient_checkpointing_learns_and_decodes(recipe, small, tmp_path):
    recipe |= {"lora.rank": 2, "data.validation": recipe["data.train"]}
    tiny.run(recipe, tmp_path / "plain")
    result = tiny.run(recipe, tmp_path / "run", train__gradient_checkpointing=True)
    tiny.assert_same_run(tmp_path / "run", tmp_path / "plain")
    adapter = load_file(result.model / "adapter_model.safetensors")
    assert {name.split(".")[3] for name in adapter} == {"encoder", "decoder"}
    assert all(weight.any() for weight in adapter.values())  # lora_B starts at zero
    model = PeftModel.from_pretrained(WhisperForConditionalGeneration.from_pretrained(small), result.model)
    assert own_loss(result.model, tmp_path, model).item() == pytest.approx(result.after["validation"]["loss"], rel=1e-5)
    assert stillhouse.evaluate(result.model, recipe["data.train"])["worst"] == result.after["validation"]["worst"]


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}])
@pytest.mark.parametrize(("frozen", "trained"), [("encoder", "decoder"), ("decoder", "encoder")])
def test_either_half_trains_alone(recipe, tmp_path, frozen, trained, lora):
    tiny.run(recipe | lora, tmp_path / "run", model__freeze=frozen)
    moments = {
        name: value for name, value in tiny.last_tensors(tmp_path / "run").items() if name.startswith("exp_avg/")
    }
    assert all(f".{trained}." in name and value.any() for name, value in moments.items())
    assert not any("encoder.embed_positions" in name for name in moments)


def test_spec_augment_masks_its_share_of_the_clip_and_no_padding():
    ones = torch.ones(80, 3000)
    masked = torch.stack([spec_augment(ones, 500, 0.1, np.random.default_rng(n)) for n in range(100)]) == 0
    assert masked[:, :, :500].all(1).float().mean() == pytest.approx(0.1, abs=0.015)
    assert masked[:, :, :500].all(2).float().mean() == pytest.approx(0.1, abs=0.015)
    assert not masked[:, :, 500:].any()
    assert ones.all()


def test_spec_augment_changes_by_epoch_and_spares_validation_and_the_teacher(small, tmp_path):
    speech = whisper.make_task(small, teacher__name=small, speech__spec_augment=0.3)
    examples = whisper.read(speech, whisper.manifest(tmp_path))
    clean, first, second = (speech.collate(examples, epoch).inputs["input_features"] for epoch in (None, 0, 1))
    assert clean.all()
    assert not first.all()
    assert not torch.equal(first, second)
    alone = speech.collate(examples[-1:], 0)
    assert torch.equal(alone.inputs["input_features"] == 0, first[-1:] == 0)
    torch.testing.assert_close(alone.teacher_inputs["input_features"], clean[-1:])


def test_a_checkpoints_own_layerdrop_and_spec_augment_are_switched_off(recipe, tmp_path, caplog):
    noisy = whisper.save(tmp_path / "noisy", encoder_layerdrop=0.9, decoder_layerdrop=0.9, apply_spec_augment=True)
    tiny.run(recipe, tmp_path / "plain")
    tiny.run(recipe, tmp_path / "run", model__name=noisy)
    tiny.assert_same_run(tmp_path / "run", tmp_path / "plain")
    assert caplog.text.count("It is switched off") == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.freeze": "encoder"}, "nothing in the encoder trains"),
        ({"lora.targets": "encoder_attn.q_proj"}, "nothing in the encoder trains"),
        ({"loss.hidden_layers": [[1, 1]]}, "encoder's output only"),
        ({"model.config": {"decoder_layerdrop": 0.1}}, "decoder_layerdrop cannot be used"),
        ({"model.config": {"num_mel_bins": 4}}, "feature extractor makes"),
        ({"data.language": "xx"}, "data.language: the model has no language 'xx'"),
        ({"data.max_length": 17}, "takes 16"),
        ({"data.tasks.a.prompt": "Say"}, "prompt does not apply"),
    ],
)
def test_settings_that_cannot_work_are_refused(distilling, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        tiny.run(distilling | changes, tmp_path / "run")


def test_teachers_that_do_not_fit_are_refused(recipe, english, tmp_path):
    with pytest.raises(InputError, match="English-only"):
        tiny.run(recipe, tmp_path / "run", teacher__name=english)
    with pytest.raises(InputError, match="window"):
        tiny.run(
            recipe,
            tmp_path / "run",
            teacher__name=recipe["model.name"],
            model__name=whisper.save(tmp_path / "long", seconds=2),
        )


def test_attention_by_head_equals_sdpa_to_rounding(small):
    features, results = torch.randn(3, 8, 100, generator=torch.Generator().manual_seed(0)), []
    for name in ("sdpa", attention.NAME):
        model = WhisperForConditionalGeneration.from_pretrained(small, attn_implementation=name)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(features, labels=torch.arange(15).view(3, 5))
        output.loss.backward()
        results.append([output.encoder_last_hidden_state, output.logits, model.model.encoder.conv1.weight.grad])
    for theirs, ours in zip(*results, strict=True):
        assert 0 < (ours - theirs).norm() < 0.03 * theirs.norm()


def test_a_model_trained_in_bf16_loads_without_our_attention(distilling, tmp_path):
    result = tiny.run(distilling, tmp_path / "run", engine__precision="bf16", data__validation=distilling["data.train"])
    assert attention.NAME not in (result.model / "config.json").read_text()
    assert own_loss(result.model, tmp_path).item() == pytest.approx(result.after["validation"]["loss"], rel=1e-2)
