"""Optimizers by `optim.name`. To add one, decorate a function that makes it with `@optimizer("name")`.

Checkpoints hold whatever it keeps in `state` for each weight, so it needs no code to be saved or resumed.
"""

from collections.abc import Callable
from typing import Any

import torch

from stillhouse.config.schema import Optim, Recipe
from stillhouse.errors import InputError

# It is given two parameter groups, the matrices and the rest, each with its `weight_decay`. The engine sets their `lr`.
MakeOptimizer = Callable[[list[dict[str, Any]], Optim], torch.optim.Optimizer]

OPTIMIZERS: dict[str, MakeOptimizer] = {}


def optimizer(name: str) -> Callable[[MakeOptimizer], MakeOptimizer]:
    def register(make: MakeOptimizer) -> MakeOptimizer:
        OPTIMIZERS[name] = make
        return make

    return register


@optimizer("adamw")
def adamw(groups: list[dict[str, Any]], settings: Optim) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, lr=0.0, betas=settings.betas, fused=True)


def check_optimizer(recipe: Recipe) -> None:
    name = recipe.optim.name
    if name not in OPTIMIZERS:
        raise InputError(f"optim.name: '{name}' is not one of {', '.join(OPTIMIZERS)}.")
    if name != "adamw" and recipe.engine.kind == "deepspeed":  # ZeRO lays the weights end to end, and loses their shape
        raise InputError(f"optim.name: DeepSpeed runs adamw only, not {name}. Use engine.name=ddp or fsdp.")
