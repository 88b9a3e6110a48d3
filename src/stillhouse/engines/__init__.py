"""Engines own devices, precision, the backward pass and the update. They never know what the loss means."""

from importlib.util import find_spec

from stillhouse.config.schema import Recipe
from stillhouse.engines.optimizers import check_optimizer
from stillhouse.engines.single import Engine
from stillhouse.engines.world import World, join_world
from stillhouse.errors import InputError

__all__ = ["Engine", "World", "engine_for", "join_world"]


def engine_for(recipe: Recipe, world: World, training: bool) -> type[Engine]:
    """Each is imported only when it is chosen: FSDP2 and DeepSpeed take seconds."""
    check_optimizer(recipe)
    kind = recipe.engine.kind
    if not training and kind != "fsdp":  # scoring: only sharded weights make a difference
        kind = "fsdp" if kind == "deepspeed" and recipe.engine.stage == 3 else "single"
    if kind == "fsdp":
        from stillhouse.engines.fsdp import Fsdp

        return Fsdp
    if kind == "deepspeed":
        if find_spec("deepspeed") is None:
            raise InputError("The engine keys ask for DeepSpeed. Install it: pip install 'stillhouse[deepspeed]'")
        from stillhouse.engines.zero_import import import_deepspeed

        import_deepspeed(world.device)
        from stillhouse.engines.zero import Zero, Zero0
        from stillhouse.engines.zero3 import Zero3

        return (Zero0, Zero, Zero, Zero3)[recipe.engine.stage]
    if kind == "ddp" and world.size > 1:
        from stillhouse.engines.ddp import Ddp

        return Ddp
    return Engine
