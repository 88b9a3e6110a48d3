"""What can be done with a checkpoint besides resuming: using it as a model, keeping it, and branching from it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import stillhouse
from stillhouse import InputError
from stillhouse.run.checkpoint import steps_in
from tests import tiny, tiny_rna
from tests.tasks.heads import tiny_heads

SHORT = {"text.max_new_tokens": 2}


def weights(folder):
    return load_file(next(folder.glob("*model.safetensors")))


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("has_model", [True, False])
def test_a_checkpoint_is_the_model_of_a_run_that_ends_there(recipe, validation, tmp_path, lora, has_model):
    recipe |= lora | {"optim.schedule": "constant", "optim.warmup": 0}
    ended = tiny.run(recipe, tmp_path / "ended", train__max_steps=2).model
    run = tiny.run(recipe, tmp_path / "run", train__max_steps=3, train__save_every=2).output
    if not has_model:
        shutil.rmtree(run / "model")
    step = run / "checkpoints/step-2"
    assert stillhouse.evaluate(step, validation, SHORT) == stillhouse.evaluate(ended, validation, SHORT)
    assert {path.name for path in ended.iterdir()} - {path.name for path in (run / "models/step-2").iterdir()} <= {
        "README.md"
    }
    assert stillhouse.predict(step, "1+1?", max_new_tokens=4) == stillhouse.predict(ended, "1+1?", max_new_tokens=4)
    for name, model in (("a", step), ("b", ended)):
        stillhouse.export(model, format="merged", output=tmp_path / name)
        tiny.run(recipe, tmp_path / f"from-{name}", model__name=str(model), train__max_steps=1)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)
    assert tiny.curve(tmp_path / "from-a") == tiny.curve(tmp_path / "from-b")
    shutil.rmtree(step)  # rotated out, and the run that started from it still resumes
    assert tiny.run(recipe, tmp_path / "from-a", model__name=str(step), train__max_steps=2).steps == 2


@pytest.mark.parametrize("rows", [tiny_heads.numbers, tiny_heads.classes, tiny_heads.pairs])
def test_the_last_checkpoint_of_a_task_model_is_its_model(rows, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows(12))
    keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert"), "data.train": data, "data.validation_share": 0}
    run = tiny.run(keys, tmp_path / "run", train__max_steps=2, model__freeze="embeddings").output
    assert stillhouse.evaluate(run / "checkpoints/step-2", data) == stillhouse.evaluate(run, data)


def test_a_checkpoint_that_cannot_be_used_says_why(recipe, student, validation, tmp_path):
    base = shutil.copytree(student, tmp_path / "base")
    run = tiny.run(recipe, tmp_path / "run", model__name=str(base), lora__rank=2, train__save_every=1).output
    with pytest.raises(InputError, match=r"step-7 is no checkpoint.*step-2, step-3"):
        stillhouse.evaluate(run / "checkpoints/step-7", validation)
    for other in (run / "checkpoints", shutil.copytree(run / "checkpoints/step-2", tmp_path / "step-2")):
        with pytest.raises(InputError, match=r"is not a model\. Name one checkpoint where its run left it"):
            stillhouse.evaluate(other, validation)
    with (run / "checkpoints/step-2/tensors-00000.safetensors").open("ab") as file:
        file.write(b"0")
    with pytest.raises(InputError, match="step-2 is damaged"):
        stillhouse.evaluate(run / "checkpoints/step-2", validation)
    tiny.save(base, tiny.causal_lm(seed=5))
    with pytest.raises(InputError, match="have changed since"):
        stillhouse.evaluate(run / "checkpoints/step-3", validation)


def test_each_epochs_checkpoint_is_kept(recipe, tmp_path):
    keys = {"train.epochs": 2.5, "train.keep": 1, "train.save_every": 2, "train.keep_epochs": True}
    run = tiny.run(recipe | keys, tmp_path / "run").output
    assert [path.name for path in steps_in(run / "checkpoints")] == ["step-3", "step-6", "step-8"]


def test_a_branch_goes_on_as_its_parent_did_until_a_setting_differs(recipe, teacher, validation, tmp_path):
    recipe |= {"train.epochs": 2, "train.keep_epochs": True, "data.validation": validation, "teacher.name": teacher}
    recipe |= {"loss.divergence": "taid"}
    parent = tiny.run(recipe, tmp_path / "parent").output
    recipe["train.branch_from"] = str(parent / "checkpoints/step-3")
    same = tiny.run(recipe, tmp_path / "same")
    assert tiny.curve(same.output) == tiny.curve(parent)[6:]
    torch.testing.assert_close(tiny.last_tensors(same.output), tiny.last_tensors(parent), rtol=0, atol=0)
    assert same.before["validation"]["loss"] == tiny.metrics(parent, "validation")[1]["loss"]
    slower = tiny.curve(tiny.run(recipe, tmp_path / "slower", optim__lr=1e-3).output)
    assert slower[:2] == tiny.curve(parent)[6:8] and slower[2] != tiny.curve(parent)[8]

    other = tiny.save(tmp_path / "other", tiny.causal_lm(seed=5))
    for change, message in (
        ({"train.epochs": 1}, "is at step 3, and this run ends at 3"),
        ({"model.name": other}, "began from other weights"),
        ({"train.branch_from": str(parent)}, "RUN/checkpoints/step-N"),
    ):
        with pytest.raises(InputError, match=message):
            tiny.run(recipe | change, tmp_path / "refused")
    shutil.rmtree(parent)
    assert tiny.run(recipe, tmp_path / "same", train__epochs=3).steps == 9


def test_other_scores_do_not_make_another_run(recipe, validation, tmp_path, caplog):
    recipe |= {"data.validation": validation, "optim.schedule": "constant", "optim.warmup": 0}
    unbroken, run = tiny.run(recipe, tmp_path / "unbroken", train__epochs=3).output, tmp_path / "run"
    tiny.run(recipe, run)
    second = tiny.write_rows(tmp_path / "second.jsonl", tiny.sums(3, start=40))
    recipe |= {"data.validation": {"mine": validation, "second": second}, "text.generate": True} | SHORT
    assert "rouge_l" in tiny.run(recipe, run, train__epochs=2).after["second"]
    assert "other scores" not in caplog.text  # the first set and its loss are as they were

    best = weights(run / "model")
    recipe |= {"data.validation": second, "train.best_by": "accuracy", "train.epochs": 3}
    result = tiny.run(recipe, run)
    assert tiny.curve(run) == tiny.curve(unbroken) and caplog.text.count("other scores") == 1
    torch.testing.assert_close(weights(run / "models/best-step-6"), best, rtol=0, atol=0)
    rows = [row for row in tiny.metrics(run, "validation") if row["set"] == "validation" and row["step"] >= 6]
    assert result.best_step == max(rows, key=lambda row: row["accuracy"])["step"]
    tiny.run(recipe, run)
    assert caplog.text.count("other scores") == 1 and json.loads((run / "run.json").read_text())["scoring"] == 1


def test_a_checkpoint_needs_neither_the_teacher_nor_the_data(recipe, teacher, validation, tmp_path):
    recipe |= {"teacher.name": str(shutil.copytree(teacher, tmp_path / "teacher")), "loss.hidden": 1}
    recipe["data.train"] = tiny.write_rows(tmp_path / "rows.jsonl", tiny.sums(8))
    run = tiny.run(recipe, tmp_path / "run", train__max_steps=2).output
    shutil.rmtree(tmp_path / "teacher")
    (tmp_path / "rows.jsonl").unlink()
    last = run / "checkpoints/step-2"
    assert stillhouse.evaluate(last, validation, SHORT) == stillhouse.evaluate(run, validation, SHORT)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"model.freeze": "layers.0"}, r"only one of the two runs trains model\.model\.layers\.0"),
        ({}, {"lora.rank": 2}, "only one of the two runs trains"),
        ({"lora.rank": 2}, {"lora.rank": 4}, r"had the shape \[.*2.*\], and now has"),
        ({"lora.rank": 2}, {"lora.rank": 2, "lora.alpha": 64}, r"lora\.alpha was"),
    ],
)
def test_a_branch_must_train_its_parents_weights(recipe, tmp_path, before, after, message):
    parent = tiny.run(recipe | before, tmp_path / "parent", train__max_steps=1).output
    with pytest.raises(InputError, match="holds a different run") as refusal:
        tiny.run(recipe | after, parent)
    assert "branch_from" not in str(refusal.value)
    step = parent / "checkpoints/step-1"
    for command in (stillhouse.check, stillhouse.train):
        with pytest.raises(InputError, match=f"{message}.*model.name={step}"):
            command(recipe | after | {"train.branch_from": str(step), "output": str(tmp_path / "branch")})


def test_a_branch_must_have_its_parents_classes(tmp_path):
    rows = tiny_heads.classes(12)
    keys = {"model.name": tiny_heads.save_encoder(tmp_path / "bert"), "data.validation_share": 0}
    keys["data.train"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    keys["train.branch_from"] = str(tiny.run(keys, tmp_path / "run", train__max_steps=1).output / "checkpoints/step-1")
    assert tiny.run(keys, tmp_path / "same", train__max_steps=2).steps == 2
    renamed = [row | {"label": row["label"].replace(rows[0]["label"], "zzz")} for row in rows]
    keys["data.train"] = tiny.write_rows(tmp_path / "renamed.jsonl", renamed)
    with pytest.raises(InputError, match=r"head\.labels was .* and is now .*zzz"):
        tiny.run(keys, tmp_path / "other", train__max_steps=2)


def test_validation_may_not_change_the_rows_that_a_resumed_run_trains_on(tmp_path):
    keys = tiny_rna.recipe(tmp_path)
    tiny.run(keys, tmp_path / "run", train__max_steps=1)
    keys["data.validation"] = tiny_rna.write_fasta(tmp_path / "shared.fasta", tiny_rna.sequences(6))
    with pytest.raises(InputError, match=r"other rows of data\.train are left out now"):
        tiny.run(keys, tmp_path / "run", train__max_steps=2)
    keys["data.validation"] = tiny_rna.write_fasta(tmp_path / "new.fasta", tiny_rna.sequences(6, seed=1))
    assert tiny.run(keys, tmp_path / "run", train__max_steps=2).steps == 2
