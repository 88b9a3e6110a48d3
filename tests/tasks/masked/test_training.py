import math
import signal

import pytest
import torch
from transformers import AutoModelForMaskedLM

import stillhouse
from stillhouse import Interrupted
from stillhouse.engines import Engine
from tests import tiny, tiny_rna
from tests.tiny_rna import encoded, make_task

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "dog", "sat", "ran", "on", "mat", "home"]


def own_loss(model, batch):
    labels = torch.full_like(batch.inputs["input_ids"], -100)
    labels.view(-1)[batch.positions] = batch.targets
    return model(**batch.inputs, labels=labels)


def test_fifteen_percent_are_selected_and_split_eighty_ten_ten():
    masked = make_task()
    examples = encoded(masked, *(row + "NN" for row in tiny_rna.sequences(600, 50, 150)))
    batch = masked.collate(examples, 0)
    shown, truth = batch.inputs["input_ids"].flatten(), torch.zeros_like(batch.inputs["input_ids"])
    for row, example in zip(truth, examples, strict=True):
        row[: len(example.tokens)] = torch.from_numpy(example.tokens)
    unselected = ~batch.inputs["selected"].flatten()
    assert torch.equal(shown[unselected], truth.flatten()[unselected])
    assert torch.equal(batch.targets, truth.flatten()[batch.positions])
    assert set(batch.targets.tolist()) == {5, 6, 7, 8} and set(shown[batch.positions].tolist()) == {4, 5, 6, 7, 8}
    assert len(batch.targets) / sum(example.supervised.sum() for example in examples) == pytest.approx(0.15, abs=0.001)
    assert (shown[batch.positions] == 4).float().mean() == pytest.approx(0.8, abs=0.015)
    # A quarter of the random replacements are the right base.
    assert (shown[batch.positions] == batch.targets).float().mean() == pytest.approx(0.125, abs=0.012)


def test_masks_are_new_each_epoch_and_fixed_in_validation():
    first, other_seed = make_task(), make_task(train__seed=1)
    examples = encoded(first, *tiny_rna.sequences(2, 90, 90))

    def places(masked, epoch, rows=examples):
        batch = masked.collate(rows, epoch)
        return tuple(batch.positions[batch.example_ids == 0].tolist())

    assert len({places(first, 0), places(first, 1), places(other_seed, 0), places(first, None)}) == 4
    assert places(first, 1) == places(first, 1, examples[:1])
    assert places(first, None) == places(other_seed, None)


def test_on_uniformly_random_rna_the_loss_at_masked_positions_stays_at_ln_4(tmp_path, monkeypatch):
    def loss_after_training(name):
        train = tiny_rna.write_fasta(tmp_path / "random.fa", tiny_rna.sequences(1920, 16, 16))
        recipe = tiny_rna.recipe(tmp_path, num_hidden_layers=1, pairing_bias=True, helix_flank=2) | {
            "train.micro_batch_size": 32
        }
        result = tiny.run(recipe, tmp_path / name, data__train=train, train__batch_size=32, train__epochs=1)
        masked = make_task()
        batch = masked.collate(encoded(masked, *tiny_rna.sequences(500, 16, 16, seed=1)), None)
        hidden = batch.inputs["input_ids"].flatten()[batch.positions] == 4
        batch.positions, batch.targets = batch.positions[hidden], batch.targets[hidden]
        return own_loss(AutoModelForMaskedLM.from_pretrained(result.model), batch).loss.item()

    assert loss_after_training("ours") == pytest.approx(math.log(4), abs=0.02)

    # The test can fail: a prior built from the true bases gives the answer away within the same steps.
    kind, prior = type(make_task()), type(tiny_rna.model().model.prior)
    collate, forward, truth = kind.collate, prior.forward, []

    def leaking_collate(self, examples, epoch):
        truth[:] = [torch.stack([torch.from_numpy(example.tokens).long() for example in examples])]
        return collate(self, examples, epoch)

    monkeypatch.setattr(kind, "collate", leaking_collate)
    monkeypatch.setattr(prior, "forward", lambda self, ids, selected, dtype: forward(self, truth[0], ids < 0, dtype))
    assert loss_after_training("leaking") < math.log(4) - 0.2


def test_loss_and_gradient_are_the_models_own_with_its_balance_loss(tmp_path):
    folder = tiny_rna.save(tmp_path / "model", use_experts=True)
    recipe = tiny_rna.recipe(tmp_path) | {"model.name": folder, "model.config": {}}
    tiny.run(recipe, tmp_path / "run", train__batch_size=11, train__micro_batch_size=3)
    masked, model = make_task(), tiny_rna.model(use_experts=True).train()
    output = own_loss(model, masked.collate(encoded(masked, *tiny_rna.sequences(11)), 0))
    output.loss.backward()
    (row,) = tiny.metrics(tmp_path / "run")
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    expected = [output.loss.item(), output.aux_loss.item(), norm.item()]
    assert [row["loss"], row["balance"], row["grad_norm"]] == pytest.approx(expected, rel=1e-5)
    assert row["loss"] == pytest.approx(row["ce"] + 0.1 * row["balance"])


@pytest.mark.parametrize("teacher", ["ours", "mrna2vec.pt"])
def test_passes_and_gradient_checkpointing_change_nothing(tmp_path, teacher):
    (tiny_rna.save if teacher == "ours" else tiny_rna.save_mrna2vec)(tmp_path / teacher)
    recipe = tiny_rna.recipe(tmp_path, use_experts=True) | {"teacher.name": str(tmp_path / teacher), "loss.hidden": 0.5}
    tiny.run(recipe, tmp_path / "whole", train__micro_batch_size=4)
    tiny.run(recipe, tmp_path / "split", train__micro_batch_size=1, train__gradient_checkpointing=True)
    assert tiny.curve(tmp_path / "split") == pytest.approx(tiny.curve(tmp_path / "whole"), rel=1e-5)


def test_the_expert_model_resumes_bit_for_bit(tmp_path, monkeypatch):
    recipe = tiny_rna.recipe(tmp_path, use_experts=True, dropout=0.2) | {"train.epochs": 3, "loss.hidden": 0.5}
    recipe |= {"teacher.name": tiny_rna.save(tmp_path / "teacher", seed=1), "data.validation_share": 0.2}
    recipe |= {"masked.windows": "crop", "data.max_length": 24, "train.micro_batch_size": 2}
    tiny.run(recipe, tmp_path / "unbroken")
    update, calls = Engine.update, []

    def stopping(self, lr):
        calls.append(lr)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return update(self, lr)

    monkeypatch.setattr(Engine, "update", stopping)
    with pytest.raises(Interrupted, match="step 4"):
        tiny.run(recipe, tmp_path / "run")
    stillhouse.train(tmp_path / "run" / "recipe.yaml")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_bf16_and_lora_train_the_expert_model(tmp_path):
    recipe = tiny_rna.recipe(tmp_path) | {"model.name": tiny_rna.save(tmp_path / "model", use_experts=True)}
    recipe |= {"model.config": {}, "lora.rank": 2}
    tiny.run(recipe, tmp_path / "fp32")
    tiny.run(recipe, tmp_path / "bf16", engine__precision="bf16")
    assert tiny.curve(tmp_path / "bf16")[:2] == pytest.approx(tiny.curve(tmp_path / "fp32")[:2], rel=0.1)
    assert stillhouse.predict(tmp_path / "fp32", "ACGUAC") != stillhouse.predict(tmp_path / "model", "ACGUAC")


def test_eval_gives_the_runs_own_figures_and_the_frequency_baseline(tmp_path):
    rows = ["A" * 30 + "C" * 10 + row for row in tiny_rna.sequences(20, seed=3)]
    validation = tiny_rna.write_fasta(tmp_path / "validation.fa", rows)
    result = tiny.run(tiny_rna.recipe(tmp_path), tmp_path / "run", data__validation=validation, train__seed=5)
    metrics = stillhouse.evaluate(tmp_path / "run", validation)
    assert {name: metrics[name] for name in result.after["validation"]} == pytest.approx(result.after["validation"])

    masked = make_task()
    asked = masked.tokenizer.decode(masked.collate(encoded(masked, *rows), None).targets.tolist())
    shares = {base: "".join(rows).count(base) / len("".join(rows)) for base in "ACGU"}
    assert metrics["baseline_loss"] == pytest.approx(-sum(math.log(shares[base]) for base in asked) / len(asked))
    assert metrics["baseline_accuracy"] == pytest.approx(asked.count("A") / len(asked))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "electra", "esm"])
def test_a_text_encoders_loss_is_its_own(tmp_path, kind):
    folder = tiny_rna.save_encoder(tmp_path / "model", WORDS, kind, letters=False)
    rows = [{"text": "the cat sat on the mat " * count + "the zebra ran home"} for count in range(5)]
    metrics = stillhouse.evaluate(folder, tiny.write_rows(tmp_path / "rows.jsonl", rows))
    masked = make_task(model__name=folder)
    batch = masked.collate(encoded(masked, *rows), None)
    assert batch.targets.min() >= 5 and metrics["tokens"] == len(batch.targets)
    assert metrics["loss"] == pytest.approx(own_loss(AutoModelForMaskedLM.from_pretrained(folder), batch).loss.item())


def test_a_text_encoder_learns_from_one_text_file_and_fills_a_mask(tmp_path):
    folder = tiny_rna.save_encoder(tmp_path / "model", WORDS, letters=False, initializer_range=0.05)
    lines = [("the cat sat on the mat", "the dog ran home")[row[0] in "AC"] for row in tiny_rna.sequences(400)]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    recipe = {"model.name": folder, "data.train": str(tmp_path / "text.txt"), "data.max_length": 22, "optim.lr": 1e-2}
    result = tiny.run(recipe, tmp_path / "run", train__max_steps=40, train__eval_every=40, engine__device="cpu")
    assert result.after["held_out"]["loss"] < result.before["held_out"]["loss"] - 0.3
    assert stillhouse.predict(result.model, "<mask> cat sat") == ["the cat sat"]


def test_eval_leaves_out_the_long_rows_that_the_run_did(tmp_path):
    validation = tiny_rna.write_fasta(tmp_path / "validation.fa", tiny_rna.sequences(20, seed=3))
    keys = {"data.validation": validation, "data.max_length": 26, "data.overlong": "skip", "data.max_unusable": 0.9}
    after = tiny.run(tiny_rna.recipe(tmp_path) | keys, tmp_path / "run").after["validation"]
    metrics = stillhouse.evaluate(tmp_path / "run", validation)
    assert metrics["skipped"] > 4 and {name: metrics[name] for name in after} == pytest.approx(after)


def test_a_roberta_gets_no_more_tokens_than_its_shifted_positions_allow(tmp_path):
    folder = tiny_rna.save_encoder(tmp_path / "model", WORDS, "roberta", letters=False)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "cat " * count} for count in (61, 62)])
    assert stillhouse.evaluate(folder, rows)["examples"] == 3
