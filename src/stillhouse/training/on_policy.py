"""On-policy distillation (Agarwal et al. 2024): in a share of each update's examples, the student writes the reply.

Sampled tokens get no cross-entropy. The metric `ce` counts them as 0, so that the terms still add up to `loss`.
"""

from collections.abc import Sequence

import numpy as np

from stillhouse.data.example import Example
from stillhouse.tasks.protocols import Sampling
from stillhouse.training.trainer import Trainer


def with_samples(trainer: Trainer, examples: Sequence[Example], position: int) -> list[Example]:
    """Which examples, and what is drawn for them, follows from the seed and the position, on any number of ranks."""
    recipe, world, task, examples = trainer.recipe, trainer.world, trainer.task, list(examples)
    assert isinstance(task, Sampling)
    share = recipe.loss.on_policy * len(examples)
    if not (count := int(share * (position + 1) + 1e-9) - int(share * position + 1e-9)):  # fractions carry over
        return examples
    chosen = np.random.default_rng([recipe.train.seed, position]).permutation(len(examples))[:count].tolist()
    mine = chosen[world.rank :: world.size]
    seeds = [[recipe.train.seed, position, number] for number in mine]
    prompts = [examples[number] for number in mine]
    with trainer.evaluating():
        sampled = trainer.engine.infer(task.sample, trainer.objective.model, prompts, seeds, alone=True)
    for found in world.gather(dict(zip(mine, sampled, strict=True))):
        for number, example in found.items():
            examples[number] = example
    return examples
