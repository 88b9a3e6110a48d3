"""DeepSpeed scripts' flags and JSON files, as recipes."""

import json
import os
import shlex

import pytest

from stillhouse import InputError
from stillhouse.config.deepspeed import deepspeed_config
from stillhouse.config.flags import recipe_from_words
from stillhouse.config.loading import dump_recipe, flatten
from tests import tiny

BASE = "--model_name_or_path m --data_path d --save_name o "
USUAL_FILE = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": 0, "warmup_num_steps": 50}},
    "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True},
    "gradient_accumulation_steps": 4,
    "train_micro_batch_size_per_gpu": 2,
    "train_batch_size": "auto",
    "gradient_clipping": 0.5,
}


@pytest.fixture(autouse=True)
def _four_ranks(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "4"})
    monkeypatch.chdir(tmp_path)


def parsed(line, config=None):
    if config is not None:
        with open("ds.json", "w") as file:  # noqa: PTH123
            json.dump(config, file)
        line += " --deepspeed_config ds.json"
    return recipe_from_words(shlex.split(BASE + line))


def settings(line, config=None):
    return flatten(parsed(line, config).model_dump(mode="json"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--learning_rate 1e-4 --weight_decay=0.1", {"optim.lr": 1e-4, "optim.weight_decay": 0.1}),
        ("--num_warmup_steps 1 --seed 3 --epochs 2", {"optim.warmup": 1, "train.seed": 3, "train.epochs": 2}),
        ("--total_num_steps 9 --max_length 64", {"train.max_steps": 9, "data.max_length": 64}),
        ("--log_steps 5 --save_steps -1 --local_rank -1", {"train.log_every": 5, "train.save_every": None}),
        ("--gradient_checkpointing --train_mode sft", {"train.gradient_checkpointing": True, "data.mode": "sft"}),
        ("--gradient_checkpointing False lora.rank=4", {"train.gradient_checkpointing": False, "lora.rank": 4}),
        ("--deepspeed --optim.lr=0.5", {"engine.name": "deepspeed", "optim.lr": 0.5}),
        ("--ds_zero_stage 3 --ds_offload_cpu", {"engine.zero_stage": 3, "engine.offload": True}),
        ("--ds_steps_per_print 7", {"engine.deepspeed_config.steps_per_print": 7}),
        ('--save_name 1e3 --data_path "it\'s #1"', {"output": "1e3", "data.train": "it's #1"}),
        ("--per_device_train_batch_size 3", {"train.batch_size": 12, "train.micro_batch_size": 3}),
        ("--per_device_train_batch_size 3 --gradient_accumulation_steps 5", {"train.batch_size": 60}),
        ("--per_device_train_batch_size 3 train.batch_size=50", {"train.batch_size": 50}),
        ("--gradient_accumulation_steps 2 train.batch_size=32", {"train.micro_batch_size": 4}),
        ("--gradient_accumulation_steps 16", {"train.micro_batch_size": 8, "train.batch_size": 512}),
    ],
)
def test_flags_set_our_keys(line, expected):
    assert expected.items() <= settings(line).items()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rat 1", "Did you mean --learning_rate"),
        ("--seed", "--seed needs a value"),
        ("--epochs many", "--epochs takes a number"),
        ("--gradient_accumulation_steps 0", "at least 1"),
        ("--train_mode dpo", "'pretrain' or 'sft'"),
        ("--ds_zero_stage 4", "engine.zero_stage"),
        ("--seed 1 train.seed=2", "another spelling of train.seed"),
        ("--per_device_train_batch_size 3 --gradient_accumulation_steps 5 train.batch_size=8", "4 ranks is 60"),
        ("--gradient_accumulation_steps 3 train.batch_size=8", "8 does not divide"),
        ("--ds_zero_stage 2 engine.name=fsdp", "zero_stage is for DeepSpeed"),
        ("--ds_zero_stage 0 --ds_offload_cpu", "offload needs sharding"),
        ("--per_device_train_batch_size 1 engine.ranks=2", "the launcher started 4"),
        ("--deepspeed absent.json", "cannot read absent.json"),
    ],
)
def test_bad_flags_are_named(line, message):
    with pytest.raises(InputError, match=message):
        parsed(line)


def test_rank_flags_stand_in_for_the_environment_and_must_not_contradict_it():
    parsed("--local-rank=1 --global_rank 3")
    assert (os.environ["LOCAL_RANK"], os.environ["RANK"]) == ("1", "3")
    with pytest.raises(InputError, match="set RANK to 3"):
        parsed("--global_rank 0")


def test_a_json_file_sets_the_recipe_and_keeps_what_is_deepspeeds_own(caplog, tmp_path):
    recipe = parsed("--weight_decay 0.2 --per_device_train_batch_size 2", USUAL_FILE)
    assert recipe.optim.model_dump(exclude_defaults=True) == {
        "lr": 3e-5, "schedule": "linear", "warmup": 50, "weight_decay": 0.2, "betas": (0.9, 0.95), "clip": 0.5
    }  # fmt: skip
    assert (recipe.train.batch_size, recipe.train.micro_batch_size, recipe.engine.precision) == (32, 2, "bf16")
    assert "no effect of fp16.loss_scale, fp16.initial_scale_power" in caplog.text
    config = deepspeed_config(recipe)
    zero = config["zero_optimization"]
    assert (zero["stage"], zero["overlap_comm"], config["gradient_clipping"]) == (3, True, 0.5)
    assert (zero["offload_optimizer"], zero["offload_param"]) == (
        {"device": "cpu", "pin_memory": True},
        {"device": "none"},
    )
    assert config["bf16"]["enabled"] and "optimizer" not in config and "scheduler" not in config

    (tmp_path / "saved.yaml").write_text(dump_recipe(recipe))
    os.environ["WORLD_SIZE"] = "3"
    assert recipe_from_words(["saved.yaml"]).model_dump() == recipe.model_dump()


@pytest.mark.parametrize(
    ("line", "config", "expected"),
    [
        ("--gradient_accumulation_steps 8", {"train_micro_batch_size_per_gpu": 2}, {"train.batch_size": 64}),
        ("--gradient_accumulation_steps 4", {"train_batch_size": 64}, {"train.micro_batch_size": 4}),
        ("--per_device_train_batch_size 3", {"gradient_accumulation_steps": 2}, {"train.batch_size": 24}),
        ("--per_device_train_batch_size 3", {"train_batch_size": "auto"}, {"train.batch_size": 12}),
        ("", {"fp16": {"enabled": False}, "bf16": {"enabled": False}}, {"engine.precision": "fp32"}),
        ("", {"fp16": {"enabled": False}, "bf16": {"enabled": True}}, {"engine.precision": "bf16"}),
        ("engine.precision=bf16", {"fp16": {"enabled": False}}, {"engine.precision": "bf16"}),
        ("", {"scheduler": {"type": "WarmupCosineLR"}}, {"optim.warmup": 1000, "optim.floor": 1e-4}),
        ("--num_warmup_steps 5", {"scheduler": {"type": "WarmupLR"}}, {"optim.warmup": 5}),
        ("", {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, {"optim.warmup": 0.03}),
    ],
)
def test_flags_and_a_file_are_solved_together(line, config, expected):
    assert expected.items() <= settings(line, config).items()


def test_a_files_step_count_does_not_override_the_epochs_silently(caplog):
    parsed("train.epochs=3", {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 900}}})
    assert "900 steps, whatever the number of epochs" in caplog.text


def test_offload_covers_the_weights_at_stage_3_only():
    offloaded = [deepspeed_config(parsed(f"--ds_offload_cpu --ds_zero_stage {n}"))["zero_optimization"] for n in (2, 3)]
    assert [zero.get("offload_param") for zero in offloaded] == [None, {"device": "cpu"}]
    assert [zero["offload_optimizer"] for zero in offloaded] == [{"device": "cpu"}] * 2


@pytest.mark.parametrize(
    ("line", "config", "message"),
    [
        (
            "--ds_zero_stage 2",
            USUAL_FILE,
            "zero_optimization.stage makes engine.zero_stage 3, but the recipe makes it 2",
        ),
        ("--learning_rate 1e-4", USUAL_FILE, "optimizer.params.lr makes optim.lr 3e-05"),
        ("engine.precision=fp32", USUAL_FILE, "bf16.enabled makes engine.precision bf16"),
        ("engine.offload=false", USUAL_FILE, "offload_optimizer.device makes engine.offload True"),
        ("", USUAL_FILE | {"train_batch_size": 16}, "x 4 ranks makes train.batch_size 32, but train_batch_size makes"),
        ("engine.precision=bf16", {"bf16": {"enabled": False}}, "bf16.enabled is false"),
        ("--ds_steps_per_print 5", {"steps_per_print": 6}, "the JSON has 6"),
        ("", {"optimizer": {"type": "Lamb"}}, 'optimizer.type is "Lamb"'),
        ("", {"zero_optimization": {"offload_param": {"device": "nvme"}}}, '"nvme", which is not supported'),
        ("", {"zero_optimization": {"zenflow": {"topk_ratio": 0.1}}}, "zenflow.topk_ratio is not supported"),
        ("--gradient_accumulation_steps 2", USUAL_FILE, "is 4, but --gradient_accumulation_steps is 2"),
        ("", {"zero_optimization": {"compute_grad_norm": False}}, "compute_grad_norm is false"),
        ("", {"pipeline": {"stages": 2}}, "pipeline.stages is not supported"),
        ("", {"gradient_cliping": 1}, "Did you mean gradient_clipping"),
        ("", {"gradient_clipping": "high"}, "ds.json: optim.clip"),
        ("", {"gradient_accumulation_steps": 0}, "a whole number above 0"),
        ("", {"zero_optimization": True}, "is a section"),
        ("", [1], "one JSON object"),
    ],
)
def test_conflicts_are_named(line, config, message):
    with pytest.raises(InputError, match=message):
        parsed(line, config)


def test_train_mode_decides_the_targets(recipe, tmp_path):
    del os.environ["WORLD_SIZE"]
    recipe["data.train"] = tiny.write_rows(tmp_path / "chat.jsonl", [{"question": "abc", "answer": "de"}])
    for mode in ("sft", "pretrain"):
        tiny.run(recipe, tmp_path / mode, data__mode=mode)
    whole = tiny.tokenizer()("<|im_start|>user\nabc<|im_end|>\n<|im_start|>assistant\nde<|im_end|>")["input_ids"]
    assert [tiny.metrics(tmp_path / mode)[0]["tokens"] for mode in ("sft", "pretrain")] == [3, len(whole) - 1]
    documents = tiny.write_rows(tmp_path / "text.jsonl", [{"text": "a document"}])
    with pytest.raises(InputError, match=r"no reply for data\.mode=sft"):
        tiny.run(recipe, tmp_path / "documents", data__mode="sft", data__train=documents)
