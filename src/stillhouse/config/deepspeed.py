"""DeepSpeed's configuration: what a user's JSON says about the recipe, and what the recipe says to DeepSpeed."""

import difflib
import json
import logging
import os
from collections import Counter
from pathlib import Path
from typing import Any

from stillhouse.config.loading import assign, flatten, load_training_recipe
from stillhouse.config.schema import Recipe
from stillhouse.decoding import read_settings
from stillhouse.errors import InputError

log = logging.getLogger(__name__)

ZERO = "zero_optimization."
MICRO, ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
PER_DEVICE = 8  # examples in a micro-batch, where only their number is given
# DeepSpeed's keys that are ours under another name.
SAME = {
    "train_batch_size": "train.batch_size",
    MICRO: "train.micro_batch_size",
    "gradient_clipping": "optim.clip",
    "optimizer.params.lr": "optim.lr",
    "optimizer.params.betas": "optim.betas",
    "optimizer.params.weight_decay": "optim.weight_decay",
    "scheduler.params.warmup_max_lr": "optim.lr",
    "scheduler.params.warmup_num_steps": "optim.warmup",
    "scheduler.params.total_num_steps": "train.max_steps",
    "scheduler.params.cos_min_ratio": "optim.floor",
    f"{ZERO}stage": "engine.zero_stage",
}
SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# Keys of which only some values are possible here.
FIXED: dict[str, list[Any]] = {
    "optimizer.type": ["adamw", "adam"],
    "optimizer.params.eps": [1e-8],
    "optimizer.params.adam_w_mode": [True],
    "optimizer.params.bias_correction": [True],
    "scheduler.type": list(SCHEDULES),
    "scheduler.params.warmup_type": ["linear"],
    "scheduler.params.warmup_min_lr": [0],
    "scheduler.params.warmup_min_ratio": [0],
    "scheduler.params.last_batch_iteration": [-1],
    "fp16.enabled": [True, False],
    "bf16.enabled": [True, False],
    f"{ZERO}compute_grad_norm": [True],
    f"{ZERO}cpu_offload": [True, False],
    f"{ZERO}offload_optimizer.device": ["cpu", "none"],
    f"{ZERO}offload_optimizer.ratio": [1],
    f"{ZERO}offload_param.device": ["cpu", "none"],
}
# Sections that go to DeepSpeed as they are, and those that set parts of it which are not used.
PASSED = (
    *("zero_optimization", "communication_data_type", "data_types", "prescale_gradients", "gradient_predivide_factor"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "zero_allow_untested_optimizer"),
)
SECTIONS = ("zero_optimization", f"{ZERO}offload_optimizer", f"{ZERO}offload_param", "data_types", "fp16", "bf16")
# Other optimizers, and other units of sharding than our blocks.
REFUSED = tuple(
    ZERO + name
    for name in ("zenflow", "reflow", "offload_optimizer.super_offload", "leaf_module", "stage3_module_granularity")
)
UNUSED = ("fp16.", "bf16.", "activation_checkpointing.", "zero_force_ds_cpu_optimizer", "optimizer.params.torch_adam")


def read_config(given: str | dict[str, Any] | None) -> dict[str, Any]:
    if not isinstance(given, str):
        return given or {}
    try:
        content = json.loads(read_settings(Path(os.path.expanduser(given))), object_pairs_hook=_unrepeated)  # noqa: PTH111
    except OSError as error:
        raise InputError(f"engine.deepspeed_config: cannot read {given}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"engine.deepspeed_config: {given} is not JSON: {error}. Fix it there.") from None
    if not isinstance(content, dict):
        raise InputError(f"engine.deepspeed_config: {given} must hold one JSON object. Name a DeepSpeed file.")
    return content


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key '{repeated[0]}' appears twice")
    return dict(pairs)


def merge_deepspeed(recipe: Recipe, accumulation: int | None = None) -> Recipe:
    """Moves the JSON's settings to the keys that mean the same, unless the recipe sets those otherwise.

    Only what is DeepSpeed's own stays in `engine.deepspeed_config`, so `recipe.yaml` resumes on any number of ranks.
    `accumulation` is --gradient_accumulation_steps, which has no key.
    """
    if (given := recipe.engine.deepspeed_config) is None:
        return recipe
    place = given if isinstance(given, str) else "engine.deepspeed_config"
    written = flatten(read_config(given))
    theirs = {key: value for key, value in written.items() if value not in ("auto", None)}
    if accumulation and theirs.setdefault(ACCUMULATION, accumulation) != accumulation:
        raise InputError(
            f"{place}: {ACCUMULATION} is {theirs[ACCUMULATION]}, but --{ACCUMULATION} is {accumulation}. Remove one."
        )
    kept = _own_part(theirs, place)
    ours = flatten(recipe.model_dump(mode="json", exclude_unset=True))
    ours = {key: value for key, value in ours.items() if value not in ("auto", None)}
    found: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for name, key, value in _claims(theirs, ours, recipe.engine.world_size(), place):
        if key in ours | found and (ours | found)[key] != value:
            raise InputError(
                f"{place}: {name} makes {key} {value}, but {origins.get(key, 'the recipe')} makes it "
                f'{(ours | found)[key]}. Remove one, or write "auto" in the JSON.'
            )
        found[key], origins[key] = value, name
    if ours.get("engine.precision") in ("fp16", "bf16") and theirs.get(f"{ours['engine.precision']}.enabled") is False:
        half = ours["engine.precision"]
        raise InputError(f"{place}: {half}.enabled is false, but engine.precision is {half}. Remove one.")
    if "train.max_steps" in found and "train.max_steps" not in ours:
        log.warning(
            f"{place}: with {origins['train.max_steps']}, the run has {found['train.max_steps']} steps, whatever the "
            'number of epochs says. To train by epochs, write "auto" there.'
        )
    # What the file means by leaving a key out. The recipe's own keys win over these.
    implied: dict[str, Any] = {}
    if "scheduler.type" in theirs and "scheduler.params.warmup_num_steps" not in written:
        implied["optim.warmup"] = 1000
    if theirs.get("scheduler.type") == "WarmupCosineLR" and "scheduler.params.cos_min_ratio" not in written:
        implied["optim.floor"] = 1e-4
    if False in (theirs.get("fp16.enabled"), theirs.get("bf16.enabled")):
        implied["engine.precision"] = "fp32"
    found = {key: value for key, value in implied.items() if key not in ours} | found
    try:
        return load_training_recipe(recipe, found | {"engine.deepspeed_config": _nested(kept)})
    except InputError as error:
        raise InputError(f"With the settings of {place}: {error}") from None


def _own_part(theirs: dict[str, Any], place: str) -> dict[str, Any]:
    kept, unused = {}, []
    for key, value in theirs.items():
        if key in FIXED and (str(value).lower() if key == "optimizer.type" else value) not in FIXED[key]:
            choices = " or ".join(map(json.dumps, FIXED[key]))
            raise InputError(f"{place}: {key} is {json.dumps(value)}, which is not supported. Use {choices}.")
        if key in (*SAME, *FIXED, ACCUMULATION) and key != f"{ZERO}offload_param.device":
            continue
        if key in SECTIONS:
            raise InputError(f"{place}: {key} is a section, not a value. Write it as an object.")
        if key.split(".")[0] in PASSED and not key.startswith(REFUSED):
            kept[key] = value
        elif key.startswith(UNUSED):
            unused += [key] if theirs.get(f"{key.split('.')[0]}.enabled") is not False else []
        else:
            near = difflib.get_close_matches(key, [*SAME, *FIXED, *PASSED, ACCUMULATION], n=1, cutoff=0.8)
            remedy = f"Did you mean {near[0]}?" if near else "Remove it."
            raise InputError(f"{place}: {key} is not supported. {remedy}")
    if unused:
        log.warning(
            f"{place}: no effect of {', '.join(unused)}. The optimizer and the loss scale are the same under every "
            "engine, and train.gradient_checkpointing recomputes activations."
        )
    if theirs.get(f"{ZERO}offload_optimizer.device") == "cpu":  # a file that offloads only the optimizer means that
        kept.setdefault(f"{ZERO}offload_param.device", "none")
    return kept


def _claims(theirs: dict[str, Any], ours: dict[str, Any], ranks: int, place: str) -> list[tuple[str, str, Any]]:
    """(their key, our key, the value that follows for ours)"""
    claims = [(name, key, theirs[name]) for name, key in SAME.items() if name in theirs]
    for name in ("train_batch_size", MICRO, ACCUMULATION):
        if name in theirs and not (type(theirs[name]) is int and theirs[name] > 0):
            raise InputError(f"{place}: {name} is {json.dumps(theirs[name])}. Use a whole number above 0.")
    size = theirs.get("train_batch_size", ours.get("train.batch_size"))
    micro = theirs.get(MICRO, ours.get("train.micro_batch_size"))
    if MICRO in theirs or ACCUMULATION in theirs:
        keys = batch_keys(size, micro, theirs.get(ACCUMULATION), ranks)
        claims += [(f"{MICRO} x {ACCUMULATION} x {ranks} ranks", key, value) for key, value in keys.items()]
    if "scheduler.type" in theirs:
        claims.append(("scheduler.type", "optim.schedule", SCHEDULES[theirs["scheduler.type"]]))
    claims += [(f"{h}.enabled", "engine.precision", h) for h in ("fp16", "bf16") if theirs.get(f"{h}.enabled")]
    for name in (f"{ZERO}offload_optimizer.device", f"{ZERO}cpu_offload"):
        claims += [(name, "engine.offload", theirs[name] in ("cpu", True))] if name in theirs else []
    return claims


def batch_keys(size: int | None, micro: int | None, accumulation: int | None, ranks: int) -> dict[str, int]:
    """DeepSpeed's rule, size = micro x accumulation x ranks, solved for what is missing."""
    if size and micro and not accumulation:
        return {}
    accumulation = accumulation or 1
    if size and not micro and size % (accumulation * ranks):
        raise InputError(
            f"A batch of {size} does not divide into {accumulation} {ACCUMULATION} x {ranks} ranks. Change either."
        )
    micro = micro or (size // (accumulation * ranks) if size else PER_DEVICE)
    return {"train.micro_batch_size": micro, "train.batch_size": micro * accumulation * ranks}


def halves_weights(recipe: Recipe) -> bool:
    """From stage 2 on, DeepSpeed holds 16-bit weights beside its fp32 masters. Below, matmuls are autocast."""
    return recipe.engine.precision != "fp32" and recipe.engine.stage >= 2


def deepspeed_config(recipe: Recipe) -> dict[str, Any]:
    """For a recipe that has been through `merge_deepspeed`."""
    engine = recipe.engine
    # DeepSpeed's own sizes take 2 GB for a bucket, and keep a model of under 1e9 weights gathered.
    defaults: dict[str, Any] = {f"{ZERO}reduce_bucket_size": 2**24, "communication_data_type": "fp32"}
    if engine.stage == 3:
        sizes = {"max_reuse_distance": 0, "param_persistence_threshold": 0, "prefetch_bucket_size": 2**24}
        defaults |= {f"{ZERO}stage3_{name}": size for name, size in sizes.items()}
        defaults[f"{ZERO}sub_group_size"] = 2**26
    # The loader cuts the micro-batches and says which is the last, so DeepSpeed's batch sizes are never read.
    fixed: dict[str, Any] = {MICRO: 1, ACCUMULATION: 1, f"{ZERO}stage": engine.stage}
    fixed["gradient_clipping"] = recipe.optim.clip if engine.stage else 0.0
    fixed[f"{ZERO}leaf_module.classes"] = []  # blocks take their place
    if engine.offload:
        # torch's fused AdamW runs on the host too, and needs no compiler.
        fixed |= {f"{ZERO}offload_optimizer.device": "cpu", "zero_force_ds_cpu_optimizer": False}
        defaults |= {f"{ZERO}offload_param.device": "cpu"} if engine.stage == 3 else {}
    if halves_weights(recipe):
        defaults["data_types.grad_accum_dtype"] = "fp32"
        fixed[f"{engine.precision}.enabled"] = True
        fixed |= {"bf16.check_grad_overflow": True} if engine.precision == "bf16" else {"fp16.loss_scale": 1}
    return _nested(defaults | flatten(read_config(engine.deepspeed_config)) | fixed)


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        assign(tree, key, value)
    return tree
