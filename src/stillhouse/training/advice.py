"""Remedies that suit the run at hand: none names a setting that it has already, or that its device lacks."""

from contextvars import ContextVar

import torch

from stillhouse.config.schema import Recipe
from stillhouse.engines.world import choose_device

RUNNING: ContextVar[Recipe | None] = ContextVar("recipe", default=None)  # the last that this command has resolved
SAVED = {
    "train": " Saved checkpoints are intact.",
    "label": " The answers so far are saved.",
    "distill": " The stages that have finished are saved.",
}
LOWER = {
    "train": "train.micro_batch_tokens or data.max_length",
    "check": "train.micro_batch_tokens or data.max_length",
    "eval": "train.micro_batch_tokens or data.max_length",
    "predict": "train.batch_size or --max-new-tokens",
    "label": "train.batch_size or --max-new-tokens",
    "shrink": "--examples or data.max_length",
    "distill": "data.max_length",
}


def for_memory(command: str) -> str:
    if command == "export":
        return "It holds the model in fp32, at 4 bytes a parameter. Close other programs, or use a larger machine."
    settings = _leaner(command, recipe) if (recipe := RUNNING.get()) else []
    setting = f", or set {' or '.join(settings)}" if settings else ""
    return f"Lower {LOWER[command]}{setting}.{SAVED.get(command, '')}"


def for_overflow(recipe: Recipe) -> str:
    """A sentence with a space before it, or nothing: bf16 and fp32 have the same range."""
    if recipe.engine.precision != "fp16":
        return ""
    return f" fp16 overflows easily: try engine.precision={'bf16 or ' * _has_bf16(recipe)}fp32."


def _leaner(command: str, recipe: Recipe) -> list[str]:
    engine, trains = recipe.engine, command in ("train", "check", "distill")
    is_sharded = engine.kind == "fsdp" or (engine.kind == "deepspeed" and engine.stage == 3)
    adapts = bool(recipe.lora or recipe.model.adapter)
    can_quantize = not is_sharded and command != "shrink"
    helps = {
        "train.gradient_checkpointing=true": trains and not recipe.train.gradient_checkpointing,
        "lora.rank=16": trains and not adapts and recipe.model.init != "random",
        f"engine.precision={'bf16' if _has_bf16(recipe) else 'fp16'}": engine.precision == "fp32",
        "model.quantize=4": can_quantize and not recipe.model.quantize and (adapts or not trains),
        "teacher.quantize=4": can_quantize and bool(recipe.teacher and not recipe.teacher.quantize),
        "engine.name=fsdp": trains and engine.kind == "ddp" and engine.world_size() > 1,
        "engine.offload=true": trains and is_sharded and not engine.offload,
        "engine.device=cpu": command == "shrink" and choose_device(engine.device).type != "cpu",
    }
    return [setting for setting, is_left in helps.items() if is_left]


def _has_bf16(recipe: Recipe) -> bool:
    return choose_device(recipe.engine.device).type != "cuda" or torch.cuda.is_bf16_supported(False)
