"""Engines own devices, precision, the backward pass and the update. They never know what the loss means."""

from stillhouse.engines.single import Engine
from stillhouse.engines.world import World, join_world
from stillhouse.recipe.schema import Recipe

__all__ = ["Engine", "World", "engine_for", "join_world"]


def engine_for(recipe: Recipe, world: World) -> type[Engine]:
    return Engine
