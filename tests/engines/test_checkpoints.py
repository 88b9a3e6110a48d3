"""One checkpoint format: save under one engine and number of ranks, resume under another."""

import errno
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed

from stillhouse import InputError, Interrupted, StillhouseError
from stillhouse.commands.train import _settings
from stillhouse.config.loading import load_recipe
from stillhouse.engines import Engine
from stillhouse.run import checkpoint
from stillhouse.training.build import resolve_run
from stillhouse.training.trainer import Trainer
from tests import tiny
from tests.ranks import ENGINES, assert_same_metrics, on_two_ranks


@pytest.fixture
def stateful(recipe, teacher, validation, tmp_path):
    """Adam, a projection, TAID and the best model, with sizes that two ranks do not divide."""
    model = tiny.causal_lm(hidden_size=33, num_attention_heads=3, head_dim=8, num_key_value_heads=1)
    recipe |= {"model.name": tiny.save(tmp_path / "odd", model), "teacher.name": teacher, "data.validation": validation}
    recipe |= {"loss.divergence": "taid", "loss.taid.alpha": 0.5, "loss.hidden": 0.5, "optim.weight_decay": 0.1}
    return recipe | {"train.epochs": 3, "optim.lr": 1e-3}


def last_rank():
    return not distributed.is_initialized() or distributed.get_rank() == 1


def stopped(recipe, output, calls, owner=Engine, method="update"):
    """Trains until the last rank, and no other, gets SIGTERM in that call."""
    original, made = getattr(owner, method), []

    def signalling(*arguments, **options):
        made.append(None)
        if len(made) == calls and last_rank():
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(owner, method, signalling)
        tiny.run(recipe, output)


def assert_as_unbroken(run, unbroken):
    assert_same_metrics(run, unbroken)
    torch.testing.assert_close(tiny.last_tensors(run), tiny.last_tensors(unbroken), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 3}], ids=["full", "lora"])
def test_zero3_then_one_process_then_fsdp(stateful, tmp_path, lora):
    stateful |= lora
    tiny.run(stateful, tmp_path / "unbroken")
    on_two_ranks(stopped, stateful | ENGINES["zero3"], tmp_path / "run", 3)
    assert len(tiny.metrics(tmp_path / "run")) == 3
    stopped(stateful, tmp_path / "run", 3)
    assert len(tiny.metrics(tmp_path / "run")) == 6
    on_two_ranks(tiny.run, stateful | ENGINES["fsdp"], tmp_path / "run")
    assert_as_unbroken(tmp_path / "run", tmp_path / "unbroken")


def test_every_engine_takes_over_from_another(stateful, tmp_path):
    stateful["train.max_steps"] = len(ENGINES) + 1
    tiny.run(stateful, tmp_path / "unbroken")
    on_two_ranks(stopped, stateful | ENGINES["zero2"], tmp_path / "run", 1, Trainer, "run_frozen")
    assert (tmp_path / "run" / "checkpoints" / "step-0").is_dir()  # before Adam has made any state
    for keys in ENGINES.values():
        on_two_ranks(stopped, stateful | keys, tmp_path / "run", 1)
    tiny.run(stateful, tmp_path / "run")
    assert_as_unbroken(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("name", "precision"), [("fsdp", "fp32"), ("zero2", "bf16"), ("zero3", "fp16")])
def test_the_same_ranks_resume_bit_for_bit_with_dropout(recipe, tmp_path, name, precision):
    recipe |= ENGINES[name] | {"model.config": {"attention_dropout": 0.3}, "engine.precision": precision}
    on_two_ranks(tiny.run, recipe, tmp_path / "unbroken")
    on_two_ranks(stopped, recipe, tmp_path / "run", 1)
    on_two_ranks(tiny.run, recipe, tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def on_its_own_disk(recipe, output, stale):
    """Rank 1 sees nothing of the run's folder, or the folder of an earlier attempt."""
    read_bytes = Path.read_bytes

    def read(path):
        return read_bytes(stale / path.relative_to(output) if path.is_relative_to(output) else path)

    with pytest.MonkeyPatch.context() as patch:
        if last_rank():
            patch.setattr(Path, "read_bytes", read)
            patch.delattr(checkpoint.Checkpoint, "read")
        tiny.run(recipe, output)


def test_nodes_need_no_shared_file_system(recipe, tmp_path):
    tiny.run(recipe, tmp_path / "unbroken")
    stopped(recipe | {"optim.lr": 0.5}, tmp_path / "stale", 1)
    for disk in ("stale", "empty"):
        stopped(recipe, output := tmp_path / f"run-{disk}", 1)
        on_two_ranks(on_its_own_disk, recipe | ENGINES["fsdp"], output, tmp_path / disk)
        assert_same_metrics(output, tmp_path / "unbroken")


def with_a_full_disk(recipe, output):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "FILE_BYTES", 1)  # so that it fails with tensors still to gather
        patch.setattr(checkpoint, "save_file", full)
        tiny.run(recipe, output)


def test_a_failed_write_is_an_error_on_every_rank(recipe, tmp_path):
    with pytest.raises(StillhouseError, match="No space left"):
        on_two_ranks(with_a_full_disk, recipe | ENGINES["zero3"], tmp_path / "run")


def differing(recipe, output, changes):
    tiny.run(recipe | changes if last_rank() else recipe, output)


def test_ranks_with_other_data_settings_or_models_are_refused(recipe, tmp_path):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sums(11, start=1))
    models = [tiny.causal_lm(seed=5), tiny.causal_lm(num_hidden_layers=1), tiny.causal_lm()]
    retrained, shallow, copy = (tiny.save(tmp_path / str(number), model) for number, model in enumerate(models))
    files = [recipe["data.train"], other]
    elsewhere = {"model.name": copy, "data.train": [str(shutil.copy(file, copy)) for file in files]}
    on_two_ranks(differing, recipe | {"data.train": files}, tmp_path / "copied", elsewhere)
    changes = [("data.train", other), ("optim.lr", 0.5), ("model.freeze", "norm"), ("cache.enabled", False)]
    for key, value in [*changes, ("model.name", retrained), ("model.name", shallow)]:
        with pytest.raises(InputError, match=f"{key}.* differs between ranks 0 and 1"):
            on_two_ranks(differing, recipe, tmp_path / "run", {key: value})


def test_ranks_compare_all_of_a_listed_teacher_but_its_path(recipe, teacher, tmp_path):
    def settings(name, weight):
        teachers = [{"name": teacher}, {"name": name, "weight": weight}]
        return _settings(resolve_run(load_recipe(recipe, {"teachers": teachers}), training=True))

    first, second = settings(teacher, 1), settings(str(shutil.copytree(teacher, tmp_path / "copy")), 2)
    assert [key for key in first if first[key] != second[key]] == ["teachers.1.weight"]
