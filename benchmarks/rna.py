"""The RNA table of docs/results.md: the recipes, and the prior, the experts and distillation at equal steps.

    python benchmarks/rna.py DATA RUNS

DATA holds archiveii/ and rfam/. Finished runs in RUNS are scored again, not trained again.
"""

import sys
from pathlib import Path

from safetensors.numpy import load_file

import stillhouse

RECIPES = Path(__file__).parents[1] / "recipes"
SHORT = {"data.max_length": 132, "data.overlong": "skip", "data.max_unusable": 0.7}  # at most 130 bases
SETS = ("archiveii/validation.csv", "archiveii/test.csv", "rfam/validation.fasta")
SEEDS = (0, 1)


def main(data: Path, runs: Path) -> None:
    def measure(
        name: str, recipe: str, changes: dict, splits: tuple[str, ...] = SETS, also: dict | None = None
    ) -> None:
        paths = {"output": runs / name, "data.train": data / "archiveii/train.csv", "data.validation": data / SETS[0]}
        result = stillhouse.train(RECIPES / recipe, paths | changes)
        size = sum(tensor.size for tensor in load_file(result.model / "model.safetensors").values())
        print(f"{name}: {size:,} parameters, step {result.best_step} of {result.steps}")
        for file in splits:
            metrics = stillhouse.evaluate(result.model, data / file, SHORT | (also or {} if file == SETS[0] else {}))
            shown = (
                f"{key} {value:.3f}" if isinstance(value, float) else f"{key} {value}" for key, value in metrics.items()
            )
            print(f"  {file}: {', '.join(shown)}", flush=True)

    measure("rna-archiveii", "rna-archiveii.yaml", {})
    teacher = {"teacher.name": runs / "rna-archiveii"}
    variants = {
        "alone": {"teacher": None},
        "no-prior": {"teacher": None, "model.config.pairing_bias": False},
        "experts": {"teacher": None, "model.config.use_experts": True},
        "distilled": teacher,
    }
    for seed in SEEDS:
        for name, changes in variants.items():
            measure(f"{name}-{seed}", "rna-distil.yaml", changes | {"train.seed": seed}, also=teacher)

    seen = "rfam/validation_seen_families.fasta"
    on_rfam = {"data.train": data / "rfam/train.fasta", "data.validation": data / seen}
    measure(
        "rna-rfam", "rna-archiveii.yaml", on_rfam | {"train.max_steps": 800, "train.eval_every": 400}, (seen, *SETS)
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
