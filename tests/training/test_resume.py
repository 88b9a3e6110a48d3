import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

import stillhouse
from stillhouse import InputError, Interrupted, StillhouseError
from stillhouse.engines import Engine
from stillhouse.run import checkpoint
from stillhouse.run.folder import RunFolder
from stillhouse.training import validation as validating
from tests import tiny

KILLER = """
import os, sys
from stillhouse.cli import main
from stillhouse.engines import Engine
update, calls = Engine.update, []
def dying(self, lr):
    calls.append(lr)
    return os.kill(os.getpid(), 9) if len(calls) == 6 else update(self, lr)
Engine.update = dying
main()
"""


@pytest.fixture
def long_recipe(recipe, teacher, validation):
    """Everything that has state: dropout, Adam, a projection, TAID and the best model."""
    recipe |= {"model.config": {"attention_dropout": 0.3}, "teacher.name": teacher, "data.validation": validation}
    recipe |= {"loss.divergence": "taid", "loss.taid.alpha": 0.5, "loss.hidden": 0.5}
    return recipe | {"train.epochs": 3, "train.save_every": 2, "train.micro_batch_size": 2}


def at_call(monkeypatch, owner, method, number, action):
    original, calls = getattr(owner, method), []

    def patched(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, patched)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_killed_run_resumes_bit_for_bit(long_recipe, tmp_path):
    tiny.run(long_recipe, tmp_path / "unbroken")
    (tmp_path / "recipe.yml").write_text(yaml.safe_dump(long_recipe | {"output": str(tmp_path / "run")}))
    killed = subprocess.run([sys.executable, "-c", KILLER, "train", tmp_path / "recipe.yml"], capture_output=True)
    assert killed.returncode == -9, killed.stderr
    assert len(tiny.metrics(tmp_path / "run")) == 5  # one row more than the checkpoint has
    stillhouse.train(tmp_path / "run" / "recipe.yaml")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert [row["step"] for row in tiny.metrics(tmp_path / "run")] == list(range(1, 10))
    assert sorted(os.listdir(tmp_path / "run" / "checkpoints")) == ["step-8", "step-9"]  # noqa: PTH208
    weights = [(tmp_path / name / "model" / "model.safetensors").read_bytes() for name in ("run", "unbroken")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("number", "owner", "method", "call", "step", "changes"),
    [
        (signal.SIGINT, Engine, "update", 5, 5, {}),
        (signal.SIGTERM, Engine, "update", 3, 3, {"lora.rank": 2, "lora.dropout": 0.2}),  # just before a validation
        (signal.SIGTERM, validating, "_measure", 1, 0, {}),
        (signal.SIGHUP, Engine, "update", 2, 2, {}),
        (signal.SIGUSR1, Engine, "update", 1, 1, {}),
        (signal.SIGUSR2, Engine, "update", 1, 1, {}),
        (signal.SIGTERM, Engine, "update", 4, 4, {"engine.precision": "fp16"}),
    ],
)
def test_a_signal_saves_first(long_recipe, tmp_path, monkeypatch, number, owner, method, call, step, changes):
    long_recipe |= changes
    tiny.run(long_recipe, tmp_path / "unbroken")
    handler = signal.getsignal(number)
    at_call(monkeypatch, owner, method, call, lambda: signal.raise_signal(number))
    with pytest.raises(Interrupted, match=f"step {step}") as stop:
        tiny.run(long_recipe, tmp_path / "run")
    assert stop.value.signal == number
    assert signal.getsignal(number) == handler
    assert (tmp_path / "run" / "checkpoints" / f"step-{step}").is_dir()
    tiny.run(long_recipe, tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("file", ["tensors-00000.safetensors", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(long_recipe, tmp_path, caplog, file):
    for name in ("unbroken", "run"):
        tiny.run(long_recipe, tmp_path / name)
    path = tmp_path / "run" / "checkpoints" / "step-9" / file
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    caplog.set_level("INFO", "stillhouse")
    tiny.run(long_recipe, tmp_path / "run")
    assert "step-9 is damaged" in caplog.text
    assert f"Resuming from {path.parent.with_name('step-8')}" in caplog.text
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_full_disk_leaves_the_last_checkpoint(long_recipe, tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny.run(long_recipe, tmp_path / "unbroken")
    at_call(monkeypatch, checkpoint, "save_file", 2, full)
    with pytest.raises(StillhouseError, match=r"No space left.*Free some space"):
        tiny.run(long_recipe, tmp_path / "run", train__keep=1)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]
    tiny.run(long_recipe, tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_kill_between_the_two_renames_loses_no_model(long_recipe, tmp_path):
    result = tiny.run(long_recipe, tmp_path / "run")
    before = contents(result.output)
    result.model.rename(result.output / ".model.old")
    (result.output / ".model.partial").mkdir()
    assert tiny.run(long_recipe, tmp_path / "run") == result
    assert contents(result.output) == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim.lr": 0.5}, "optim.lr was 0.01, and is now 0.5"),
        ({"lora.rank": 8}, "lora.rank was 2, and is now 8"),
        ({"lora.targets": "q_proj"}, "lora.targets was"),
        ({"train.seed": 1}, "train.seed was 0"),
        ({}, "data.train has other examples"),
    ],
)
def test_a_different_run_is_refused_and_left_alone(recipe, tmp_path, changes, message):
    recipe["lora.rank"] = 2
    tiny.run(recipe, tmp_path / "run")
    before = contents(tmp_path / "run")
    if not changes:
        tiny.write_rows(recipe["data.train"], tiny.sums(11, start=1))
    with pytest.raises(InputError, match=message):
        tiny.run(recipe | changes, tmp_path / "run")
    assert contents(tmp_path / "run") == before


def test_other_weights_are_noticed_whatever_their_shards_are_called(recipe, tmp_path):
    def save(seed):
        model = tiny.causal_lm(seed=seed, tie_word_embeddings=False)
        tiny.save(folder, model)
        (folder / "model.safetensors").replace(folder / "part.0.safetensors")
        index = {"metadata": {}, "weight_map": dict.fromkeys(model.state_dict(), "part.0.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    recipe["model.name"] = str(folder := tmp_path / "sharded")
    save(0)
    tiny.run(recipe, tmp_path / "run")
    save(1)
    with pytest.raises(InputError, match=r"model\.name"):
        tiny.run(recipe, tmp_path / "run")


def test_another_scale_of_the_starting_adapter_is_noticed(recipe, tmp_path):
    adapter = tiny.run(recipe, tmp_path / "first", lora__rank=2).model
    tiny.run(recipe, tmp_path / "run", model__adapter=str(adapter))
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 99}))
    with pytest.raises(InputError, match=r"model\.name"):
        tiny.run(recipe, tmp_path / "run", model__adapter=str(adapter))


def test_a_run_may_move_its_data_and_grow_longer(recipe, tmp_path):
    recipe |= {"optim.schedule": "constant", "optim.warmup": 1}
    tiny.run(recipe, tmp_path / "unbroken", train__epochs=2)
    tiny.run(recipe, tmp_path / "run")
    tiny.run(
        recipe, tmp_path / "run", train__epochs=2, data__train=tiny.write_rows(tmp_path / "b.jsonl", tiny.sums(11))
    )
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_folders_that_are_not_ours_or_are_in_use_are_refused(recipe, tmp_path):
    (tmp_path / "theirs" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="is not a run"):
        tiny.run(recipe, tmp_path / "theirs")
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(InputError, match="another run is using"):
        tiny.run(recipe, tmp_path / "run")
    result = tiny.run(recipe, tmp_path / "run")
    with pytest.raises(InputError, match="would write over"):
        tiny.run(recipe, tmp_path / "run", model__name=str(result.model))


def test_a_later_format_is_refused_not_treated_as_damage(recipe, tmp_path):
    tiny.run(recipe, tmp_path / "run")
    path = tmp_path / "run" / "checkpoints" / "step-3" / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InputError, match="later stillhouse"):
        tiny.run(recipe, tmp_path / "run")


@pytest.mark.parametrize("key", ["model.name", "teacher.name"])
def test_other_weights_under_the_same_name_are_refused(recipe, tmp_path, key):
    recipe |= {"lora.rank": 2, key: tiny.save(tmp_path / "base")}
    tiny.run(recipe, tmp_path / "run")
    tiny.save(tmp_path / "base", tiny.causal_lm(seed=5))
    with pytest.raises(InputError, match=f"{key} has other weights"):
        tiny.run(recipe, tmp_path / "run", train__epochs=2)


def test_a_run_that_goes_on_from_an_adapter_resumes(recipe, tmp_path):
    recipe |= {"model.name": str(tiny.run(recipe, tmp_path / "first", lora__rank=2).model), "lora.dropout": 0}
    assert tiny.run(recipe, tmp_path / "run") == tiny.run(recipe, tmp_path / "run")


def test_a_removed_model_is_written_again(recipe, tmp_path, validation):
    result = tiny.run(recipe, tmp_path / "run", data__validation=validation)
    before = contents(result.model)
    shutil.rmtree(result.model)
    tiny.run(recipe, tmp_path / "run", data__validation=validation)
    assert contents(result.model) == before


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_a_copied_or_moved_run_never_trains_into_its_old_folder(recipe, tmp_path, relocate):
    old, new = tmp_path / "a", tmp_path / "b"
    tiny.run(recipe, old, train__max_steps=4)
    relocate(old, new)
    before = contents(old)
    with pytest.raises(InputError, match=f"run {new}, but its output is {old}.*output={new}"):
        stillhouse.train(new / "recipe.yaml", ["train.max_steps=8"])
    assert stillhouse.train(new / "recipe.yaml", ["train.max_steps=8", f"output={new}"]).steps == 8
    assert stillhouse.train(new / "recipe.yaml").steps == 8
    assert contents(old) == before


@pytest.mark.parametrize(("deleted", "steps"), [("*", 4), ("*", 8), ("*", 12), ("step-8", 4), ("step-8", 6)])
def test_a_model_is_not_replaced_after_its_checkpoints_were_deleted(recipe, tmp_path, deleted, steps):
    tiny.run(recipe, tmp_path / "run", train__max_steps=8, train__save_every=4)
    for folder in (tmp_path / "run" / "checkpoints").glob(deleted):
        shutil.rmtree(folder)
    before = contents(tmp_path / "run")
    with pytest.raises(InputError, match="replace it"):
        tiny.run(recipe, tmp_path / "run", train__max_steps=steps)
    assert contents(tmp_path / "run") == before


def test_a_run_that_died_with_a_model_but_no_checkpoint_starts_again(recipe, tmp_path, validation, monkeypatch):
    recipe |= {"data.validation": validation, "train.eval_every": 1, "train.max_steps": 4}
    at_call(monkeypatch, Engine, "update", 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.run(recipe, tmp_path / "run")
    assert (tmp_path / "run" / "model").is_dir()
    assert not (tmp_path / "run" / "checkpoints").exists()
    assert tiny.run(recipe, tmp_path / "run").steps == 4
