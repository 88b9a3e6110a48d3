"""`train`'s command line: a recipe file, `key=value` overrides, and the flags of DeepSpeed scripts."""

import difflib
import logging
import os
from pathlib import Path
from typing import Any

from stillhouse.config.deepspeed import ACCUMULATION, MICRO, batch_keys, merge_deepspeed, read_config
from stillhouse.config.engine import launcher_number
from stillhouse.config.foreign import advice
from stillhouse.config.loading import load_training_recipe
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError

log = logging.getLogger(__name__)

# Each flag's key and type.
KEYS: dict[str, tuple[str, type]] = {
    "model_name_or_path": ("model.name", str),
    "data_path": ("data.train", str),
    "save_name": ("output", str),
    "train_mode": ("data.mode", str),
    "learning_rate": ("optim.lr", float),
    "weight_decay": ("optim.weight_decay", float),
    "num_warmup_steps": ("optim.warmup", int),
    "seed": ("train.seed", int),
    "epochs": ("train.epochs", float),
    "total_num_steps": ("train.max_steps", int),
    "per_device_train_batch_size": ("train.micro_batch_size", int),
    "max_length": ("data.max_length", int),
    "gradient_checkpointing": ("train.gradient_checkpointing", bool),
    "log_steps": ("train.log_every", int),
    "save_steps": ("train.save_every", int),
    "ds_zero_stage": ("engine.zero_stage", int),
    "ds_offload_cpu": ("engine.offload", bool),
    "deepspeed_config": ("engine.deepspeed_config", str),
}
OTHERS = {"gradient_accumulation_steps": int, "ds_steps_per_print": int, "local_rank": int, "global_rank": int}
TYPES = {name: kind for name, (_, kind) in KEYS.items()} | OTHERS | {"deepspeed": bool}
UNSET_BY_MINUS_ONE = ("total_num_steps", "save_steps", "local_rank", "global_rank")
TRUTH = {"true": True, "false": False, "1": True, "0": False}


def recipe_from_words(words: list[str], output: str | None = None) -> Recipe:
    """Flags override the file, as `key=value` does. `output` is for a command that makes no run."""
    flags, rest = _split(words)
    for name, variable in (("local_rank", "LOCAL_RANK"), ("global_rank", "RANK")):
        if name in flags:
            _set_rank(name, variable, flags[name])
    keys = {KEYS[name][0]: value for name, value in flags.items() if name in KEYS}
    if output:
        keys.setdefault("output", output)
    if flags.get("deepspeed") or "ds_steps_per_print" in flags:
        keys["engine.name"] = "deepspeed"
    has_file = bool(rest) and ("=" not in rest[0] or Path(rest[0]).is_file())
    file, overrides = rest[0] if has_file else None, rest[has_file:]
    overridden = {word.partition("=")[0].removeprefix("--") for word in overrides}
    if twice := [name for name in flags if name in KEYS and KEYS[name][0] in overridden]:
        raise InputError(f"--{twice[0]} is another spelling of {KEYS[twice[0]][0]}, which is given too. Remove one.")
    recipe = load_training_recipe(file, [*(_override(key, value) for key, value in keys.items()), *overrides])
    if recipe.train.max_steps and "epochs" in flags:
        log.warning("The run has %d steps, whatever the number of epochs says.", recipe.train.max_steps)
    config = read_config(recipe.engine.deepspeed_config)
    if any(config.get(name) not in ("auto", None) for name in ("train_batch_size", MICRO, ACCUMULATION)):
        recipe = merge_deepspeed(
            recipe, flags.get(ACCUMULATION)
        )  # which solves for the batch, with the file's part of it
    else:
        recipe = merge_deepspeed(load_training_recipe(recipe, _batch(recipe, flags, "train.batch_size" in overridden)))
    if (every := flags.get("ds_steps_per_print")) is not None:
        config = dict(read_config(recipe.engine.deepspeed_config))
        if config.setdefault("steps_per_print", every) != every:
            raise InputError(
                f"--ds_steps_per_print is {every}, but the JSON has {config['steps_per_print']}. Remove one."
            )
        recipe = recipe.updated({"engine.deepspeed_config": config})
    return recipe


def _split(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    flags: dict[str, Any] = {}
    rest, pending = [], list(words)
    while pending:
        word = pending.pop(0)
        name, equals, text = word.removeprefix("--").partition("=")
        if not word.startswith("--") or (equals and ("." in name or name in Recipe.model_fields)):
            rest.append(word)
            continue
        name, following = name.replace("-", "_"), pending[0] if pending else "--"
        if name not in TYPES:
            near = difflib.get_close_matches(name, list(TYPES), n=1, cutoff=0.7)
            remedy = f"Did you mean --{near[0]}?" if near else "Write settings as key=value, such as optim.lr=1e-4."
            raise InputError(f"Unknown option --{name}. {advice(name) or remedy}")
        if name == "deepspeed" and (text if equals else following).endswith(".json"):  # as transformers' Trainer has it
            name = "deepspeed_config"
        if not equals:
            if TYPES[name] is bool and following.lower() not in TRUTH:
                text = "true"
            elif following.startswith("--"):
                raise InputError(f"--{name} needs a value after it.")
            else:
                text = pending.pop(0)
        flags[name] = _value(name, text)
    return {name: value for name, value in flags.items() if value != -1 or name not in UNSET_BY_MINUS_ONE}, rest


def _value(name: str, text: str) -> Any:
    kind = TYPES[name]
    try:
        value = TRUTH[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise InputError(f"--{name} takes {wanted}, not '{text}'.") from None
    if name in OTHERS and value < (lowest := -1 if name in UNSET_BY_MINUS_ONE else 1):
        raise InputError(f"--{name} must be at least {lowest}, not {value}.")
    return value


def _override(key: str, value: Any) -> str:
    """Text is quoted, so that a folder named 1e3 or null stays one."""
    if isinstance(value, str):
        return "{}='{}'".format(key, value.replace("'", "''"))
    return f"{key}={value}"


def _set_rank(name: str, variable: str, value: int) -> None:
    if (known := launcher_number(variable)) not in (None, value):
        raise InputError(f"--{name} is {value}, but the launcher set {variable} to {known}. Remove the flag.")
    os.environ[variable] = str(value)


def _batch(recipe: Recipe, flags: dict[str, Any], size_given: bool) -> dict[str, int]:
    """Scripts give a micro-batch's size. Ours is the whole update's, so it follows from the number of ranks."""
    train, accumulation = recipe.train, flags.get("gradient_accumulation_steps")
    if accumulation is None and "per_device_train_batch_size" not in flags:
        return {}
    size = train.batch_size if "batch_size" in train.model_fields_set else None
    keys = batch_keys(size, train.micro_batch_size, accumulation, ranks := recipe.engine.world_size())
    if size_given and keys.get("train.batch_size", size) != size:
        raise InputError(
            f"train.batch_size is {size}, but {train.micro_batch_size} per device x {accumulation} accumulation "
            f"steps x {ranks} ranks is {keys['train.batch_size']}. Remove one of them."
        )
    return keys
