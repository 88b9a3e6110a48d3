"""A model's size, and its time for the first test rows, answered as the job has it answer them."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.engines.single import DTYPES
from stillhouse.engines.world import choose_device
from stillhouse.labelling.given import read_examples
from stillhouse.labelling.inputs import Inputs
from stillhouse.models.quantized import count_weights
from stillhouse.reporting.samples import view_of
from stillhouse.tasks import Task
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import labeller_for
from stillhouse.training.build import resolve_run

REPEATS, SECONDS = 7, 3.0  # it stops at whichever comes first, and the fastest counts


def measure(recipe: Recipe, data: str, rows: int, options: LabelOptions, examples: str | None) -> dict[str, Any]:
    task = resolve_run(recipe).task
    engine = task.recipe.engine
    model = task.load_frozen(task.student, DTYPES[engine.precision]).to(choose_device(engine.device))
    model = model.merge_and_unload() if task.student.adapter and not task.student.quantize else model
    answer, times = _answering(task, model, data, rows, options, examples), list[float]()
    with torch.no_grad():
        while len(times) < REPEATS and sum(times) < SECONDS:
            began = time.perf_counter()
            answer()
            times.append(time.perf_counter() - began)
    return {"parameters": count_weights(model), "seconds": min(times)}


def _answering(
    task: Task, model: Any, data: str, rows: int, options: LabelOptions, examples: str | None
) -> Callable[[], Any]:
    if task.name in ("embed", "masked") or task.recipe.data.mode == "pretrain":
        records = islice((one for one in task.open(data, "DATA", "test").records() if isinstance(one, Record)), rows)
        encoded = [one for one in task.encode(records, "") if isinstance(one, Example)]
        return lambda: view_of(task).outputs(model, encoded)
    labeller = labeller_for(task, options)
    if examples:
        labeller.take(replace(options, examples=read_examples(examples, labeller)))
    questions = [item[1] for item in islice(Inputs(data, labeller), rows) if not isinstance(item, Problem)]
    return lambda: labeller.answer(model, questions, labeller.batch_size)
