"""stillhouse's side of each suite, through `stillhouse.train`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import stillhouse
from benchmarks.speed.flops import needed
from benchmarks.speed.workloads import LR, read_rows, write_rows
from stillhouse.config.loading import load_recipe
from stillhouse.data.sampler import Sampler
from stillhouse.training.build import indexed, resolve_run


def train(settings: dict[str, Any], changes: dict[str, Any] | None = None) -> dict[str, Any]:
    """Two runs with the same `cache` setting share a cache: the first fills it, and the second reads it."""
    folder, suite = Path(settings["folder"]), settings["suite"]
    recipe = {
        "model.name": settings["student"],
        "data": {"train": str(folder / "rows.jsonl"), "validation_share": 0},
        "train": {"batch_size": settings["batch"], "epochs": settings["epochs"]},
        "optim": {"lr": LR, "schedule": "constant", "warmup": 0},
        "engine.precision": settings.get("precision", "fp32"),
        "cache.dir": str(folder / f"cache{settings.get('cache', '')}"),
        "track.samples": 0,
        "output": tempfile.mkdtemp(dir=folder),
    }
    recipe |= {"teacher.name": settings["teacher"], "loss.ce": 0} if settings["teacher"] else {}
    recipe |= {"model.adapter": settings["adapter"]} if settings["adapter"] else {}
    recipe |= ({"data.language": "en"} if suite == "whisper" else {}) | (changes or {})
    with (stillhouse.train(recipe).output / "metrics.jsonl").open() as lines:
        rows = list(map(json.loads, lines))

    resolved = load_recipe(recipe)
    with indexed(resolve_run(resolved)) as splits:
        sampler = Sampler(splits.train, resolved.data, resolved.train)
        updates = [[splits.train[number] for number in sampler[step]] for step in range(sampler.steps)]
    (folder / "order.json").write_text(json.dumps([[one.line - 1 for one in update] for update in updates]))
    flops = needed(suite, settings["student"], settings["teacher"], updates)
    return {"seconds": [row["seconds"] for row in rows], "losses": [row["loss"] for row in rows], "flops": flops}


def scale(settings: dict[str, Any]) -> dict[str, Any]:
    """Rows of one length that differ in a serial number, so that every step is the same work and misses the cache."""
    folder = Path(settings["folder"])
    row = read_rows(folder / "rows.jsonl")[0]
    rows = (row | {"question": f"{' '.join(f'{n:06d}')} {row['question']}"} for n in range(settings["rows"]))
    write_rows(folder / "many.jsonl", rows)
    changes = {"data.train": str(folder / "many.jsonl"), "train.max_steps": settings["steps"]}
    return train(settings, changes)
