"""The loss of a trivial model on a text run's validation sets: the add-one frequencies of its training targets.

python benchmarks/text_baseline.py runs/pretrain-shakespeare
"""

import sys
from pathlib import Path

import numpy as np

from stillhouse.config.loading import load_recipe
from stillhouse.data.store import Examples
from stillhouse.training.build import indexed, resolve_run


def target_counts(examples: Examples, vocabulary: int) -> np.ndarray:
    rows = (examples[number] for number in range(len(examples)))
    return np.bincount(np.concatenate([row.tokens[row.supervised] for row in rows]), minlength=vocabulary)


def main(folder: Path) -> None:
    run = resolve_run(load_recipe(folder / "recipe.yaml"))
    vocabulary = len(run.task.tokenizer)
    with indexed(run) as splits:
        splits.hold_out(run.recipe.data.validation_share or 0)
        seen = target_counts(splits.train, vocabulary) + 1
        for name, examples in splits.validation.items():
            print(f"{name}: {np.average(-np.log(seen / seen.sum()), weights=target_counts(examples, vocabulary)):.3f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
