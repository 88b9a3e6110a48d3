"""The teacher's cache changes no result, and is never stale."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import stillhouse
from stillhouse import InputError
from stillhouse.caching.shards import RECORD_BYTES, Shards
from stillhouse.caching.store import Shelf
from stillhouse.engines import Engine
from stillhouse.teachers.model import TeacherModel
from tests import tiny, tiny_rna
from tests.ranks import ENGINES, assert_same_metrics, on_two_ranks

OFF = {"cache.enabled": False}


@pytest.fixture
def recipe(recipe, teacher, validation):
    return recipe | {"teacher.name": teacher, "data.validation": validation, "train.epochs": 2}


@pytest.mark.parametrize(
    "keys",
    [
        {"loss.divergence": "taid", "loss.temperature": 2, "loss.hidden": 0.5, "loss.hidden_layers": [[1, 2], [2, 3]]},
        {"loss.top_k": 5, "loss.temperature": 2, "train.micro_batch_size": 1},
    ],
)
def test_filling_and_reading_give_the_live_run_and_a_full_cache_needs_no_teacher(recipe, keys, tmp_path, loads):
    tiny.run(recipe | keys | OFF, tmp_path / "live")
    tiny.run(recipe | keys, tmp_path / "filling")
    loads.clear()
    tiny.run(recipe | keys, tmp_path / "reading")
    assert "teacher" not in loads
    assert_same_metrics(tmp_path / "filling", tmp_path / "live")
    tiny.assert_same_run(tmp_path / "reading", tmp_path / "filling")


def test_the_command_fills_it_for_training_and_eval(recipe, teacher, validation, student, tmp_path, loads):
    result = stillhouse.cache(recipe | {"output": str(tmp_path / "run")})
    assert (result["examples"], result["fit"]) == (16, True) and not (tmp_path / "run").exists()
    loads.clear()
    tiny.run(recipe, tmp_path / "run")
    metrics = stillhouse.evaluate(student, validation, {"teacher.name": teacher, "text.generate": False})
    assert "teacher" not in loads
    alone = stillhouse.evaluate(teacher, validation, {"text.generate": False})
    assert [metrics["teacher_loss"], metrics["teacher_accuracy"]] == pytest.approx([alone["loss"], alone["accuracy"]])


def test_a_soft_cap_and_a_teacher_that_cannot_pack_are_remembered(recipe, tmp_path):
    models = {"bloom": {}, "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8}}
    for kind, shape in models.items():
        keys = {"teacher.name": tiny.save(tmp_path / kind, tiny.causal_lm(kind, **shape)), "train.epochs": 1}
        tiny.run(recipe | keys | {"train.max_steps": 1}, tmp_path / f"{kind}-first")
        tiny.run(recipe | keys, tmp_path / f"{kind}-cached")
        tiny.run(recipe | keys | OFF, tmp_path / f"{kind}-live")
        assert_same_metrics(tmp_path / f"{kind}-cached", tmp_path / f"{kind}-live")


@pytest.mark.parametrize("change", ["row", "template", "weight", "config"])
def test_entries_of_another_row_template_or_teacher_are_never_used(recipe, change, tmp_path, calls):
    own = Path(shutil.copytree(recipe["teacher.name"], tmp_path / "teacher"))
    recipe |= {"teacher.name": str(own), "train.epochs": 1}
    tiny.run(recipe, tmp_path / "first")
    if change == "row":
        tiny.write_rows(recipe["data.train"], [*tiny.sums(10), {"question": "10+100?", "answer": "111 ok ok"}])
    elif change == "template":
        recipe["model.name"] = tiny.save(tmp_path / "other", words=tiny.tokenizer(tiny.CHATML.replace("\n", " ")))
    elif change == "weight":
        weights = load_file(own / "model.safetensors")
        weights["model.norm.weight"][7] += 1
        save_file({name: weight.clone() for name, weight in weights.items()}, own / "model.safetensors")
    else:
        (own / "config.json").write_text((own / "config.json").read_text().replace("silu", "gelu"))
    teacher_calls = calls(TeacherModel, "teach")
    tiny.run(recipe, tmp_path / "cached")
    if change == "row":  # only that row is computed
        assert [len(arguments[1].lengths) for arguments in teacher_calls] == [1]
    tiny.run(recipe | OFF, tmp_path / "live")
    assert_same_metrics(tmp_path / "cached", tmp_path / "live")
    assert tiny.curve(tmp_path / "cached") != pytest.approx(tiny.curve(tmp_path / "first"), rel=1e-4)


def test_a_teacher_that_changes_before_it_is_loaded_is_refused(recipe, tmp_path, monkeypatch):
    own = Path(shutil.copytree(recipe["teacher.name"], tmp_path / "teacher"))
    recipe |= {"teacher.name": str(own)}
    tiny.run(recipe | {"train.max_steps": 1}, tmp_path / "first")
    update = Engine.update

    def changing(self, lr):
        (own / "config.json").write_text((own / "config.json").read_text().replace("silu", "gelu"))
        return update(self, lr)

    monkeypatch.setattr(Engine, "update", changing)
    with pytest.raises(InputError, match="changed during the run"):
        tiny.run(recipe, tmp_path / "second")


def test_an_on_policy_run_is_the_same_whether_its_other_rows_are_cached_yet(recipe, tmp_path):
    recipe |= {"loss.on_policy": 0.5, "loss.on_policy_tokens": 6}
    tiny.run(recipe, tmp_path / "filling")
    tiny.run(recipe, tmp_path / "reading")
    tiny.assert_same_run(tmp_path / "reading", tmp_path / "filling")


def test_a_run_killed_inside_a_write_resumes_bit_for_bit(recipe, tmp_path, monkeypatch):
    recipe |= {"train.save_every": 1, "model.config": {"attention_dropout": 0.3}}
    tiny.run(recipe | {"cache.dir": str(tmp_path / "own")}, tmp_path / "unbroken")
    append, written = Shards.append, []

    def dying(shards, shard, contents):
        append(shards, shard, contents)
        written.extend(contents)
        if len(written) == 2 + 5 + 4 + 4:  # the head, validation and two updates, of which the last loses a half
            keys = shard.with_suffix(".keys")
            keys.write_bytes(keys.read_bytes()[: -2 * RECORD_BYTES + 5])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Shards, "append", dying)
        tiny.run(recipe, tmp_path / "run")
    tiny.run(recipe, tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_past_its_budget_the_rest_is_computed(recipe, tmp_path, caplog):
    tiny.run(recipe | {"cache.max_gb": 1.2e-4}, tmp_path / "small")
    assert 5e4 < sum(path.stat().st_size for path in (tmp_path / "home").rglob("*.shard")) <= 8e4
    assert "has reached cache.max_gb" in caplog.text
    tiny.run(recipe | OFF, tmp_path / "live")
    assert_same_metrics(tmp_path / "small", tmp_path / "live")


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_ranks_share_it_and_load_the_teacher_when_one_of_them_misses(recipe, engine, tmp_path):
    stillhouse.cache(recipe | {"data.train": tiny.write_rows(tmp_path / "most.jsonl", tiny.sums(10)), "output": "none"})
    shared = {"cache.dir": str(tmp_path / "home" / "stillhouse")}
    on_two_ranks(tiny.run, recipe | shared | ENGINES[engine], tmp_path / "ranks")
    tiny.run(recipe | OFF, tmp_path / "live")
    assert_same_metrics(tmp_path / "ranks", tmp_path / "live")


def test_fresh_masks_are_not_cached_and_the_run_says_so(tmp_path, caplog):
    recipe = tiny_rna.recipe(tmp_path) | {"teacher.name": tiny_rna.save(tmp_path / "teacher", seed=1)}
    tiny.run(recipe, tmp_path / "run")
    assert "The teacher is not cached: masks are drawn anew" in caplog.text
    assert not list((tmp_path / "home").rglob("*.shard"))


def test_a_recipe_with_nothing_frozen_is_refused_by_the_command(recipe):
    del recipe["teacher.name"]
    with pytest.raises(InputError, match="Nothing in this recipe can be cached"):
        stillhouse.cache(recipe | {"output": "none"})


def test_bf16_entries_are_half_the_size(recipe, calls):
    stored = calls(Shelf, "put")
    stillhouse.cache(recipe | {"output": "none", "engine.precision": "bf16"})
    entries = [entry for _, group in stored for entry in group.values()]
    assert [entry["hidden"].dtype for entry in entries if "hidden" in entry] == [torch.bfloat16] * 16


@pytest.mark.parametrize("suffix", ["shard", "keys"])
def test_a_flipped_byte_changes_no_result_and_is_mended(recipe, tmp_path, caplog, loads, suffix):
    tiny.run(recipe, tmp_path / "first")
    [file] = (tmp_path / "home").rglob(f"*.{suffix}")
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.write_bytes(content)
    tiny.run(recipe, tmp_path / "second")
    assert caplog.text.count("damaged") == 1
    assert_same_metrics(tmp_path / "second", tmp_path / "first")
    loads.clear()
    tiny.run(recipe, tmp_path / "third")
    assert caplog.text.count("damaged") == 1 and "teacher" not in loads
