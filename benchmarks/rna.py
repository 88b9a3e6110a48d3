"""The RNA tables of docs/results.md.

    python -m benchmarks.rna DATA RUNS PART...

DATA holds archiveii/ and rfam/. Finished runs in RUNS are scored again, not trained again. The parts, in this order:

    settings   short runs, scored on clans that are held out from Rfam's training file
    archiveii  rna-archiveii.yaml, and shrink-rna.yaml on it
    rfam       rna-rfam.yaml
    unseen     that model on Rfam's validation file
    pairs      rna-pairs.yaml on ArchiveII's random split
    family     the same without one family, scored on that family

The last two need ViennaRNA: pip install ViennaRNA
"""

import csv
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.data.readers import fasta
from stillhouse.data.records import Record
from stillhouse.tasks.heads.dot_brackets import read_pairs
from stillhouse.tasks.heads.pairs import one_hairpin, pair_scores
from stillhouse.tasks.heads.scores import interval
from stillhouse.training.build import resolve_run

RECIPES = Path(__file__).parents[1] / "recipes"
HELD_OUT_FAMILY = "5s"


def rfam_rows(file: Path) -> list[dict]:
    records = [record.fields for record in fasta.read(file)]
    return [{"family": one["description"].split(";")[0], "sequence": one["sequence"]} for one in records]


def csv_rows(file: Path) -> list[dict]:
    return list(csv.DictReader(file.read_text().splitlines()))


def written(file: Path, rows: list[dict]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def first_of_each(rows: list[dict], count: int) -> list[dict]:
    seen = Counter()
    return [row for row in rows if seen.update([row["family"]]) or seen[row["family"]] <= count]


def split_by_clan(data: Path) -> tuple[list[dict], list[dict]]:
    """Rfam's training file, less a twentieth of its clans; and five sequences of each family in those."""
    clans = {row["accession"]: row["clan"] or row["accession"] for row in csv_rows(data / "rfam/families.csv")}
    rows = rfam_rows(data / "rfam/train.fasta")
    names = sorted({clans[row["family"]] for row in rows})
    held = set(np.random.default_rng(0).permutation(names)[: len(names) // 20])
    parts = [[row for row in rows if (clans[row["family"]] in held) == side] for side in (False, True)]
    return parts[0], first_of_each(parts[1], 5)


@torch.no_grad()
def masked_losses(name: str, folder: Path, rows: list[dict]) -> None:
    """With `eval`'s own masks and windows. The interval is a bootstrap over families."""
    task = resolve_run(load_recipe({"model.name": str(folder), "data.max_length": 132})).task
    model = task.load_frozen(task.student, torch.float32)
    examples = list(task.encode([Record("", line, row) for line, row in enumerate(rows)], ""))
    examples.sort(key=lambda example: example.size)
    sums = defaultdict(lambda: np.zeros(4))  # by family: the loss and its count, for all targets and for <mask> alone
    for start in range(0, len(examples), 16):
        some = examples[start : start + 16]
        batch = task.collate(some, None)
        logits = model(**batch.inputs).logits.flatten(0, 1)[batch.positions]
        losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
        hidden = batch.inputs["input_ids"].flatten()[batch.positions] == task.alphabet.mask
        table = torch.stack([losses, torch.ones_like(losses), losses * hidden, hidden.float()], 1)
        for number, example in enumerate(some):
            sums[rows[example.line]["family"]] += table[batch.example_ids == number].sum(0).numpy()
    table = np.array(list(sums.values()))
    low, high = interval(len(table), lambda drawn: table[drawn, 0].sum() / table[drawn, 1].sum())
    loss, count, at_masks, masks = table.sum(0)
    print(
        f"{name}: loss {loss / count:.3f} ({low:.3f}-{high:.3f}), at <mask> {at_masks / masks:.3f}, base frequencies "
        f"{task.baselines(examples)['baseline_loss']:.3f}; {len(rows):,} sequences of {len(table)} families",
        flush=True,
    )


def settings(data: Path, runs: Path) -> None:
    train, held_out = split_by_clan(data)
    largest = [family for family, _ in Counter(row["family"] for row in train).most_common(20)]
    variants = {
        "recipe": (train, {}),
        "no-helix-prior": (train, {"model.config.helix_flank": 0}),
        "preset": (train, {"model.config": {"helix_flank": 0, "local_init": False, "pairing_bias": True}}),
        "balanced": (first_of_each(train, 4), {}),
        "20-families": ([row for row in train if row["family"] in largest], {}),
    }
    for name, (rows, changes) in variants.items():
        keys = {"output": runs / name, "data.train": written(runs / f"{name}.jsonl", rows), "data.group_by": []}
        keys |= {"data.validation_share": 0, "train.max_steps": 300}
        masked_losses(name, stillhouse.train(RECIPES / "rna-rfam.yaml", keys | changes).model, held_out)


def archiveii(data: Path, runs: Path) -> None:
    """The second validation set shows when to stop for other families. It does not choose the model."""
    short = [row for row in first_of_each(split_by_clan(data)[1], 2) if len(row["sequence"]) <= 130]
    sets = {"validation": data / "archiveii/validation.csv", "clans": written(runs / "clans.jsonl", short)}
    keys = {"data.train": data / "archiveii/train.csv", "data.validation": sets["validation"]}
    own = {"output": runs / "rna-archiveii", "data.validation": sets}
    models = {"whole": stillhouse.train(RECIPES / "rna-archiveii.yaml", keys | own).model, "pruned": runs / "pruned"}
    if not models["pruned"].exists():
        stillhouse.shrink(models["whole"], data=keys["data.train"], size=0.5, examples=64, output=models["pruned"])
    own = {"output": runs / "shrink-rna", "model.name": models["pruned"], "teacher.name": models["whole"]}
    models["trained"] = stillhouse.train(RECIPES / "shrink-rna.yaml", keys | own).model
    test = [row | {"family": row["id"]} for row in csv_rows(data / "archiveii/test.csv") if len(row["sequence"]) <= 130]
    for name, model in models.items():
        masked_losses(name, model, test)
    masked_losses("whole, on unseen families", models["whole"], rfam_rows(data / "rfam/validation.fasta"))


def rfam(data: Path, runs: Path) -> None:
    stillhouse.train(RECIPES / "rna-rfam.yaml", {"output": runs / "rna-rfam", "data.train": data / "rfam/train.fasta"})


def unseen(data: Path, runs: Path) -> None:
    rows, random = rfam_rows(data / "rfam/validation.fasta"), np.random.default_rng(0)
    shuffled = [row | {"sequence": "".join(random.permutation(list(row["sequence"])))} for row in rows]
    masked_losses("rna-rfam", runs / "rna-rfam", rows)
    masked_losses("rna-rfam, bases shuffled", runs / "rna-rfam", shuffled)


def folded(data: Path, runs: Path, name: str, splits: dict[str, list[dict]]) -> None:
    import RNA

    keys = {
        f"data.{split}": written(runs / f"{name}-{split}.jsonl", splits[split]) for split in ("train", "validation")
    }
    model = stillhouse.train(
        RECIPES / "rna-pairs.yaml", keys | {"output": runs / name, "model.name": runs / "rna-rfam"}
    )
    sequences = [row["sequence"] for row in splits["test"]]
    guesses = {
        "one hairpin": map(one_hairpin, sequences),
        "ViennaRNA": (read_pairs(RNA.fold(sequence)[0]) for sequence in sequences),
    }
    for weight in (1.0, 0.0):
        answers = stillhouse.predict(model.model, sequences, {"model.config.context_weight": weight})
        guesses[f"context_weight={weight}"] = map(read_pairs, answers)
    truths = [read_pairs(row["structure"]) for row in splits["test"]]
    families = np.array([row["family"] for row in splits["test"]])
    for method, pairs in guesses.items():
        f1 = np.array(list(map(pair_scores, truths, pairs)))[:, 2]
        low, high = interval(len(f1), lambda drawn, f1=f1: f1[drawn].mean())
        by_family = ", ".join(f"{family} {f1[families == family].mean():.2f}" for family in np.unique(families))
        print(f"{name}, {method}: F1 {f1.mean():.3f} ({low:.3f}-{high:.3f}) on {len(f1)}; {by_family}", flush=True)


def archiveii_splits(data: Path) -> dict[str, list[dict]]:
    return {split: csv_rows(data / f"archiveii/{split}.csv") for split in ("train", "validation", "test")}


def pairs(data: Path, runs: Path) -> None:
    folded(data, runs, "rna-pairs", archiveii_splits(data))


def family(data: Path, runs: Path) -> None:
    splits = {
        split: [row for row in rows if (row["family"] == HELD_OUT_FAMILY) == (split == "test")]
        for split, rows in archiveii_splits(data).items()
    }
    folded(data, runs, f"without-{HELD_OUT_FAMILY}", splits)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (settings, archiveii, rfam, unseen, pairs, family)}
    data, runs = (Path(word).absolute() for word in sys.argv[1:3])
    runs.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[3:] or parts:
        parts[name](data, runs)
