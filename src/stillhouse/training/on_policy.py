"""On-policy distillation (Agarwal et al. 2024): in a share of each update's examples, the student writes the reply."""

from collections.abc import Sequence

import numpy as np

from stillhouse.data.example import Example
from stillhouse.training.parts import Parts


def with_samples(parts: Parts, examples: Sequence[Example], position: int) -> list[Example]:
    """Which examples, and what is drawn for them, follows from the seed and the position, on any number of ranks."""
    recipe, world, examples = parts.recipe, parts.world, list(examples)
    share = recipe.loss.on_policy * len(examples)
    if not (count := int(share * (position + 1) + 1e-9) - int(share * position + 1e-9)):  # fractions carry over
        return examples
    chosen = np.random.default_rng([recipe.train.seed, position]).permutation(len(examples))[:count].tolist()
    mine = chosen[world.rank :: world.size]
    seeds = [[recipe.train.seed, position, number] for number in mine]
    with parts.evaluating():
        sampled = parts.engine.infer(
            parts.modality.sample, parts.objective.model, [examples[number] for number in mine], seeds, alone=True
        )
    for found in world.gather(dict(zip(mine, sampled, strict=True))):
        for number, example in found.items():
            examples[number] = example
    return examples
