"""Closed terminals, odd names, credentials in rows, and settings that pass from one run to the next."""

import io
import json
import logging
import os
import shutil
import signal
import sys

import pytest
import torch
import yaml
from rich.console import Console
from safetensors.torch import load_file

import stillhouse
from stillhouse import InputError, Interrupted, terminal
from stillhouse.cli import app
from stillhouse.config.flags import recipe_from_words
from stillhouse.config.loading import load_recipe
from stillhouse.engines import Engine
from tests import tiny, tiny_rna


@pytest.fixture(autouse=True)
def _notices(caplog):
    caplog.set_level(logging.INFO, "stillhouse")


def after_each_update(monkeypatch, action):
    update = Engine.update
    monkeypatch.setattr(Engine, "update", lambda *given: [update(*given), action()][0])


def cli(*words):
    app(list(map(str, words)), standalone_mode=False)


def test_a_terminal_that_has_closed_takes_no_output_and_the_run_is_saved(recipe, tmp_path, monkeypatch):
    outer, inner = os.openpty()
    monkeypatch.setattr(sys, "stderr", io.TextIOWrapper(io.FileIO(inner, "w"), write_through=True))
    monkeypatch.setattr(terminal.console, "_force_terminal", True)
    monkeypatch.setattr(terminal.log, "handlers", [terminal._Handler()])

    def hang_up():
        os.close(outer)
        terminal.log.warning("Nobody reads this.")
        signal.raise_signal(signal.SIGHUP)

    after_each_update(monkeypatch, hang_up)
    with pytest.raises(Interrupted, match="saved at step 1"):
        tiny.run(recipe, tmp_path / "run")
    assert (tmp_path / "run" / "checkpoints" / "step-1").is_dir()


def test_under_nohup_the_run_goes_on(recipe, tmp_path, monkeypatch):
    after_each_update(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert tiny.run(recipe, tmp_path / "run").steps == 3
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("name", ["dev{v2}", "[/bold]{0"])
def test_a_sets_name_is_plain_text_in_the_progress_bar(recipe, validation, tmp_path, monkeypatch, name):
    screen = io.StringIO()
    monkeypatch.setattr(terminal, "console", Console(file=screen, force_terminal=True, width=200))
    sets = {name: validation} if "/" in name else [str(shutil.copy(validation, tmp_path / f"{name}.jsonl"))]
    assert name in tiny.run(recipe, tmp_path / "run", data__validation=sets).after
    assert f"Scoring {name}" in screen.getvalue()


@pytest.mark.parametrize("secret", ["hf_" + "x" * 34, "the-value-of-a-variable"])
def test_no_file_of_a_run_holds_a_credential_from_its_rows(recipe, tmp_path, monkeypatch, reports, secret):
    monkeypatch.setenv("SHOP_API_KEY", "the-value-of-a-variable")
    rows = [{"prompt": f"Key {n}?", "completion": f"It is\n{secret}"} for n in range(5)]
    rows.append({"messages": [{"role": secret, "content": "?"}]})
    keys = {"data.validation": tiny.write_rows(tmp_path / "keys.jsonl", rows), "train.max_steps": 1}
    output = tiny.run(recipe | keys, tmp_path / "run", text={"generate": True, "max_new_tokens": 2}).output
    assert not [path.name for path in output.rglob("*.*") if path.is_file() and secret.encode() in path.read_bytes()]
    for name in ("metrics.jsonl", "checkpoints/step-1/state.json"):
        assert "[hidden]" in (output / name).read_text()


@pytest.mark.parametrize("words", [["--save_name", "x"], ["--save_name=x"], ["output=x"], []])
def test_cache_takes_any_output_or_none(recipe, teacher, tmp_path, monkeypatch, caplog, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "output_dir").mkdir()
    data = shutil.copy(recipe["data.train"], "output_dir")
    cli("cache", f"model.name={recipe['model.name']}", f"teacher.name={teacher}", f"data.train={data}", *words)
    assert "The cache holds all 11 examples" in caplog.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["output_dir", "train.jsonl"]


@pytest.mark.parametrize("kind", ["text", "rna"])
def test_a_later_stage_starts_from_the_weights_of_a_run_that_began_at_random(recipe, tmp_path, kind):
    if kind == "rna":
        recipe = tiny_rna.recipe(tmp_path) | {"model.name": "rna-small", "model.config.num_hidden_layers": 1}
    else:
        recipe["model.init"] = "random"
    first = tiny.run(recipe, tmp_path / "first", train__max_steps=2)
    name = first.output if kind == "text" else first.model
    keys = {"model.name": str(name), "output": str(tmp_path / "second"), "optim.lr": 0}
    second = stillhouse.train(first.output / "recipe.yaml", keys)
    weights = [load_file(result.model / "model.safetensors") for result in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_random_weights_in_place_of_trained_ones_are_never_silent(recipe, teacher, tmp_path, caplog):
    first = tiny.run(recipe | {"model.init": "random"}, tmp_path / "first", train__max_steps=1)
    assert "Warning" not in caplog.text and "only its shape" not in caplog.text
    assert load_recipe(first.output / "recipe.yaml", {"model.name": teacher}).model.init == "random"
    assert f"{teacher} gives only its shape" in caplog.text
    keys = {"model.name": str(first.output), "model.init": "random", "output": str(tmp_path / "second")}
    stillhouse.train(first.output / "recipe.yaml", keys)
    assert f"the trained weights of {first.model} are not used" in caplog.text


@pytest.mark.parametrize("source", ["file", "flag"])
def test_a_step_count_that_means_thousands_of_epochs_is_pointed_out(recipe, tmp_path, caplog, source):
    file = tmp_path / "recipe.yaml"
    file.write_text(yaml.safe_dump(recipe | {"output": str(tmp_path / "run")}))
    if source == "file":
        scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": 30000}}
        (tmp_path / "ds.json").write_text(json.dumps({"scheduler": scheduler, "zero_optimization": {"stage": 0}}))
        given = recipe_from_words([str(file), "--deepspeed_config", str(tmp_path / "ds.json")])
        assert "total_num_steps, the run has 30000 steps" in caplog.text
        given = given.updated({"engine": load_recipe(file).engine})  # DeepSpeed takes seconds to import
    else:
        given = recipe_from_words([str(file), "--total_num_steps", "30000"])
    assert any("30,000 steps are 10,000 epochs" in warning for warning in stillhouse.check(given)["warnings"])


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("optim.learning_rate=1", "Did you mean optim.lr"),
        ("learning_rate=1", "Did you mean optim.lr"),
        ("train.num_train_epochs=1", "Did you mean train.epochs"),
        ("lora.r=8", "Did you mean lora.rank"),
        ("lora.target_modules=q_proj", "Did you mean lora.targets"),
        ("train.gradient_accumulation_steps=4", "Set train.batch_size"),
        ("--max_grad_norm=1", "Did you mean optim.clip"),
        ("data.packing=true", "Remove it"),
    ],
)
def test_the_names_of_other_trainers_lead_to_ours(word, advice):
    with pytest.raises(InputError, match=advice):
        recipe_from_words(["model.name=m", "data.train=d", "output=o", word])


def test_eval_calls_its_data_by_the_arguments_name(student, tmp_path):
    for rows in ("missing.jsonl", tiny.write_rows(tmp_path / "empty.jsonl", [{"question": "?", "answer": ""}])):
        with pytest.raises(InputError, match=r"^DATA: ") as refusal:
            stillhouse.evaluate(student, rows)
        assert "data.validation" not in str(refusal.value)


def test_a_different_run_names_ways_on_that_work(recipe, tmp_path):
    first = tiny.run(recipe, tmp_path / "run", train__max_steps=1).output
    with pytest.raises(InputError, match="holds a different run") as refusal:
        tiny.run(recipe, first, optim__lr=0.5)
    assert f"add model.name={first} output={first}-2." in str(refusal.value)
    assert f"stillhouse train {first}/recipe.yaml" in str(refusal.value)
    assert tiny.run(recipe, f"{first}-2", optim__lr=0.5, model__name=str(first)).steps == 3
    assert stillhouse.train(f"{first}/recipe.yaml").steps == 1


def test_the_terminal_says_what_accuracy_is_per(recipe, validation, tmp_path, caplog, capsys):
    result = tiny.run(recipe, tmp_path / "run", data__validation=validation, train__max_steps=1)
    shown = f"{result.after['validation']['accuracy']:.4f} (per token)"
    assert f"accuracy {shown}" in caplog.text
    cli("eval", result.model, validation, "text.generate=false")
    assert f"accuracy: {shown}" in capsys.readouterr().out
