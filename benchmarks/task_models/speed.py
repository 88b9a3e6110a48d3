"""Training speed against transformers' Trainer for a classifier, and sentence-transformers for an embedding student.

    python -m benchmarks.task_models.speed DATA classifier
    python -m benchmarks.task_models.speed DATA embedding

DATA holds banking77/ and stsb/. Every trainer makes the same number of updates on the same rows, with all weights,
dropout, clipping and fused AdamW. They take turns, twice. Each turn's first updates are not timed. `by length` is the
peer with its batches drawn from rows of like length, which is not its default and changes what a batch holds.
"""

import csv
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from datasets import Dataset

import stillhouse
from stillhouse.training import loop

SMALL, LARGE = (f"sentence-transformers/all-MiniLM-L{layers}-v2" for layers in (6, 12))
BATCH, UNTIMED, TURNS = 32, 2, 2
STEPS = 100 if torch.cuda.is_available() else 12
LR = 1e-4


class Clock(transformers.TrainerCallback):
    """The wall-clock and CPU time at the end of each update."""

    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def on_step_end(self, *_, **__) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append((time.perf_counter(), time.process_time()))

    def per_update(self) -> torch.Tensor:
        assert len(self.times) == STEPS
        first, last = (torch.tensor(self.times[n], dtype=torch.float64) for n in (UNTIMED - 1, -1))
        return (last - first) / (STEPS - UNTIMED)


class Timed(Exception):
    """Ends a run before it saves anything."""


def ours(recipe: dict, clock: Clock) -> None:
    update = loop.update

    def timed(*arguments):
        metrics = update(*arguments)
        clock.on_step_end()
        if len(clock.times) == STEPS:
            raise Timed
        return metrics

    with tempfile.TemporaryDirectory() as output, patch.object(loop, "update", timed):
        try:
            stillhouse.train(recipe | {"output": output})
        except Timed:
            return


def arguments(folder: Path) -> dict:
    mixed = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    timing = {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "learning_rate": LR, "bf16": mixed}
    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    return timing | quiet | {"output_dir": str(folder / "peer"), "optim": "adamw_torch_fused"}


def recipe_of(rows: Path) -> dict:
    settings = {"train.batch_size": BATCH, "train.max_steps": STEPS, "optim.lr": LR, "data.validation_share": 0}
    return settings | {"model.name": SMALL, "data.train": rows, "cache.dir": rows.with_name("cache")}


def sample(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return random.Random(0).sample(list(csv.DictReader(file)), BATCH * STEPS)


def classifier(data: Path, folder: Path) -> dict[str, Callable[[Clock], None]]:
    """Ours is the model that it makes by default, which has one more layer than the peer's."""
    rows = Dataset.from_list(sample(data / "banking77/train.csv"))
    rows.to_json(folder / "rows.jsonl")
    names, tokenizer = sorted({*rows["category"]}), transformers.AutoTokenizer.from_pretrained(SMALL)
    encoded = Dataset.from_list([{**tokenizer(row["text"]), "label": names.index(row["category"])} for row in rows])

    def trainer(clock: Clock, **more) -> None:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SMALL, num_labels=len(names))
        settings = transformers.TrainingArguments(**arguments(folder), **more)
        transformers.Trainer(model, settings, None, encoded, processing_class=tokenizer, callbacks=[clock]).train()

    return {
        "stillhouse": lambda clock: ours(recipe_of(folder / "rows.jsonl"), clock),
        "Trainer": trainer,
        "Trainer by length": lambda clock: trainer(clock, train_sampling_strategy="group_by_length"),
    }


def embedding(data: Path, folder: Path) -> dict[str, Callable[[Clock], None]]:
    """Both match the teacher's vectors, which both have computed beforehand."""
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MSELoss

    texts = [row["sentence1"] for row in sample(data / "stsb/train.csv")]
    Dataset.from_dict({"text": texts}).to_json(folder / "rows.jsonl")
    recipe = recipe_of(folder / "rows.jsonl") | {"teacher.name": LARGE}
    stillhouse.cache(recipe | {"output": folder / "cached"})
    rows = Dataset.from_dict({"text": texts, "label": library.SentenceTransformer(LARGE).encode(texts).tolist()})

    def trainer(clock: Clock) -> None:
        model = library.SentenceTransformer(SMALL)
        settings = library.SentenceTransformerTrainingArguments(**arguments(folder))
        library.SentenceTransformerTrainer(model, settings, rows, loss=MSELoss(model), callbacks=[clock]).train()

    return {"stillhouse": lambda clock: ours(recipe, clock), "sentence-transformers": trainer}


def main(data: Path, name: str) -> None:
    transformers.logging.set_verbosity_error()
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        trainers = {"classifier": classifier, "embedding": embedding}[name](data, Path(folder))
        for _ in range(TURNS):
            for title, run in trainers.items():
                run(clock := Clock())
                times[title].append(clock.per_update())
    print(f"{name}: {STEPS} updates of {BATCH}, {torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}")
    means = {title: torch.stack(turns).mean(0) for title, turns in times.items()}
    for title, mean in means.items():
        (wall, cpu), (by_wall, by_cpu) = mean.tolist(), (mean / means["stillhouse"]).tolist()
        print(f"  {title:<22} {wall:.3f} s an update ({by_wall:.2f} x), {cpu:.3f} s of CPU time ({by_cpu:.2f} x)")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
