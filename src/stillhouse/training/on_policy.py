"""On-policy distillation (Agarwal et al. 2024): in a share of each update's examples, the student writes the reply."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.engines import Engine
from stillhouse.tasks import Task


def with_samples(task: Task, engine: Engine, model: Any, examples: Sequence[Example], position: int) -> list[Example]:
    """Which examples, and what is drawn for them, follows from the seed and the position, on any number of ranks."""
    recipe, world, examples = engine.recipe, engine.world, list(examples)
    share = recipe.loss.on_policy * len(examples)
    if not (count := int(share * (position + 1) + 1e-9) - int(share * position + 1e-9)):  # fractions carry over
        return examples
    chosen = np.random.default_rng([recipe.train.seed, position]).permutation(len(examples))[:count].tolist()
    mine = chosen[world.rank :: world.size]
    seeds = [[recipe.train.seed, position, number] for number in mine]
    sampled = engine.infer(task.sample, model, [examples[number] for number in mine], seeds, alone=True)
    for found in world.gather(dict(zip(mine, sampled, strict=True))):
        for number, example in found.items():
            examples[number] = example
    return examples
