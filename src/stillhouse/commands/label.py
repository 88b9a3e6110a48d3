"""`label`: a model's answers or transcripts for unlabelled inputs, as a file that `train` reads."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from stillhouse.commands.surroundings import command
from stillhouse.commands.use import RUNNING, recipe_for
from stillhouse.config.loading import Overrides, flatten
from stillhouse.data.records import Problem
from stillhouse.engines import join_world
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError, StillhouseError
from stillhouse.labelling.inputs import Inputs
from stillhouse.labelling.journal import Journal
from stillhouse.labelling.output import Filters, Output
from stillhouse.models.loading import weights_digest
from stillhouse.tasks.labeller import Labeller, Question, labeller_for
from stillhouse.terminal import progress
from stillhouse.training.build import frozen_model, resolve_run

log = logging.getLogger(__name__)

SORTED_BATCHES = 16  # the batches that are read ahead, so that questions of like size go together
READ = (
    *RUNNING,
    *("engine.device", "engine.precision", "data.columns.*", "data.task", "data.tasks.*.prompt"),
    *("data.language", "data.max_length", "data.max_unusable", "speech.task", "speech.normalizer"),
    *("vision.max_pixels", "vision.tiling", "vision.max_frames", "vision.fps", "vision.folders", "vision.horizon"),
)
# Keys that change no answer, or only by rounding. They may differ when the work resumes.
FREE = ("model.name", "model.attention", "model.trust_", "engine.", "train.", "data.max_unusable", "speech.normalizer")


def label(
    model: str | Path,
    data: str | Path,
    overrides: Overrides = (),
    *,
    output: str | Path,
    prompt: str = "",
    max_new_tokens: int = 512,
    max_repetition: float = 0.5,
    min_confidence: float = 0.0,
    max_wer: float | None = None,
) -> dict[str, Any]:
    """Writes the model's greedy answers to `output`, and returns their counts. Called again, it resumes."""
    filters, path = Filters(max_repetition, min_confidence, max_wer), Path(os.path.expanduser(output)).absolute()  # noqa: PTH111
    if max_new_tokens < 1:
        raise InputError(f"--max-new-tokens is {max_new_tokens}. Give at least 1.")
    if path.suffix != ".jsonl":
        raise InputError(f"--output: the rows are JSON Lines, so end the name '{output}' with .jsonl.")
    with command("label"):
        recipe = recipe_for("label", model, overrides, READ)
        if recipe.engine.world_size() > 1:
            raise InputError("label runs in one process. For several GPUs, give each its own DATA and --output.")
        keys = flatten(recipe.model_dump(mode="json", exclude_defaults=True))
        settings = {key: value for key, value in keys.items() if not key.startswith(FREE)}
        settings |= {"--prompt": prompt.strip(), "--max-new-tokens": max_new_tokens}
        task = resolve_run(recipe).task
        labeller = labeller_for(task, prompt.strip(), max_new_tokens)
        inputs, journal = Inputs(str(data), labeller), Journal(path)
        with journal.claimed(), join_world(recipe) as world, torch.no_grad():
            journal.check_same(settings=settings)
            done, total = _survey(inputs, journal, filters, recipe.data.max_unusable)
            loaded = frozen_model(task, task.student, DTYPES[recipe.engine.precision]).to(world.device)
            weights = weights_digest(task.student)
            processor = hashlib.sha256(json.dumps(task.fingerprint(), sort_keys=True).encode()).hexdigest()[:16]
            journal.begin(settings, {"weights": weights, "processor": processor})
            if done:
                log.info(f"{done:,} of {total:,} inputs are labelled already.")
            size = recipe.train.batch_size if "batch_size" in recipe.train.model_fields_set else labeller.batch_size
            with progress("Labelling", total, done) as advance:
                for count in _answer(loaded, inputs, journal, size):
                    advance(done := done + count, "")
            files = Output(inputs, journal, filters)
            metrics = files.write({"model": str(model), "weights": weights})
    counts = ", ".join(f"{name} {count:,}" for name, count in metrics["rejected"].items())
    if not metrics["kept"]:
        raise StillhouseError(f"Every row was rejected ({counts}). {files.rejected} has the answers and the reasons.")
    if counts:
        log.warning(f"Rejected rows ({counts}) are listed in {files.rejected}.")
    return metrics


def _survey(inputs: Inputs, journal: Journal, filters: Filters, max_unusable: float) -> tuple[int, int]:
    """Finds mistakes before the weights load. Returns how many different questions are answered, and of how many."""
    keys, rows, unusable, references, first = set(), 0, 0, 0, ""
    for item in inputs:
        rows += 1
        if Path(item.file if isinstance(item, Problem) else item[1].record.file) == journal.output:
            raise InputError(f"--output: {journal.output} is among the files of DATA. Put it in another folder.")
        if isinstance(item, Problem):
            unusable, first = unusable + 1, first or f"{item.file}, line {item.line}: {item.reason}."
        else:
            keys.add(item[0])
            references += bool(item[1].reference)
    if not rows:
        raise InputError("DATA has no rows. Check the file.")
    if not keys or unusable > max_unusable * rows:
        remedy = "Fix them, or raise data.max_unusable." if keys else "Fix them."
        raise InputError(f"DATA: {unusable:,} of {rows:,} rows are unusable, such as {first}\n{remedy}")
    if filters.max_wer is not None and not references:
        raise InputError("--max-wer: no row of DATA has a reference. Name their field in data.columns, or remove it.")
    if filters.max_wer is not None and (lacking := rows - unusable - references):
        log.warning(f"{lacking:,} rows have no reference, so they pass --max-wer.")
    done = len(keys & journal.places.keys())
    if 2 * done < len(journal.places):  # rows may be added or mended, but other data must not replace these
        raise InputError(f"--output: {journal.output} was begun with other data. {journal.remedy}")
    return done, len(keys)


def _answer(model: Any, inputs: Inputs, journal: Journal, size: int) -> Iterator[int]:
    """Answers what the journal lacks, and yields each batch's size."""
    labeller: Labeller = inputs.labeller
    waiting = (item for item in inputs if not isinstance(item, Problem) and item[0] not in journal.places)
    told: set[str] = set()
    while ahead := dict[str, Question](islice(waiting, SORTED_BATCHES * size)):
        order = sorted(ahead, key=lambda key: -ahead[key].size)
        for start in range(0, len(order), size):
            keys = order[start : start + size]
            answers = labeller.answer(model, [ahead[key] for key in keys], size)
            if not all(math.isfinite(one.confidence) for labels in answers for one in labels):
                raise StillhouseError("The model's output is not finite. In fp16, try engine.precision=bf16 or fp32.")
            journal.add(zip(keys, answers, strict=True))
            for notice in sorted(labeller.notices - told):
                log.warning(notice)
            told |= labeller.notices
            yield len(keys)
