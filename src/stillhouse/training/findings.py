"""What the report needs beyond the metrics: each model's size, speed and samples, and the teacher's own scores.

They are found after training, by one rank, on models loaded one at a time as `predict` loads them. So no engine is
involved, nothing here can change the run, and the three speeds are taken alike.
"""

import copy
import gc
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from stillhouse.caching.store import digest
from stillhouse.config.schema import Model
from stillhouse.data.example import Example
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.engines import World
from stillhouse.engines.single import DTYPES
from stillhouse.errors import StillhouseError, first_line
from stillhouse.models.files import weight_files
from stillhouse.models.loading import ModelSource, find_model, weights_digest
from stillhouse.models.quantized import count_weights
from stillhouse.reporting.record import TRAINING_ROWS, VERSION
from stillhouse.reporting.samples import choose, view_of
from stillhouse.reporting.speed import hardware, measure_speed
from stillhouse.run.files import write_text
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.protocols import Scoring
from stillhouse.terminal import progress
from stillhouse.training.build import RunSpec
from stillhouse.training.loader import BatchLoader
from stillhouse.training.trainer import seed_torch
from stillhouse.training.validation import ROUND

log = logging.getLogger(__name__)

SMALL = 10**7  # bytes of weights that are not worth the time that it takes to collect garbage
NAMES = {"after": "trained model", "before": "model before training", "teacher": "teacher"}


def plain_facts(run: RunSpec, splits: Splits, steps: int) -> dict[str, Any]:
    """Those that are known before the first step."""
    digests = {name: digest(_content(examples)) for name, examples in splits.validation.items()}
    facts = {"modality": run.task.name, "steps": steps, "scores": run.task.scores, "sets": digests}
    return facts | ({"medium": run.task.medium} if isinstance(run.task, HeadTask) else {})


@dataclass
class Finder:
    run: RunSpec
    splits: Splits
    device: torch.device
    stopping: Callable[[], bool] = lambda: False

    def __post_init__(self) -> None:
        self.recipe, self.dtype = self.run.recipe, DTYPES[self.run.recipe.engine.precision]
        self.shown = self.splits.validation or {TRAINING_ROWS: self.splits.train}
        self.chosen = {name: choose(examples, self.recipe.track.samples) for name, examples in self.shown.items()}

    def find(self, folder: Path, step: int, earlier: dict[str, Any]) -> dict[str, Any]:
        """`folder` holds the model of `step`. What `earlier` has of a model is kept, if nothing about it changed."""
        view, settings = view_of(self.run.task), self.recipe.model
        saved = Model(name=str(folder), **settings.model_dump(include={"attention", "quantize", "trust_remote_code"}))
        samples = {name: list(map(view.sample, examples)) for name, examples in self.chosen.items()}
        models, notes = {}, []
        sources = {"after": find_model(saved, "model"), "before": self.run.task.student}
        if isinstance(self.run.task, HeadTask) and not self.run.task.keeps_head:
            del sources["before"]  # it has no head yet
        elif self.run.recipe.train.branch_from:
            del sources["before"]  # those are not the weights that this run started from
        for role, source in (sources | {"teacher": self.run.task.teacher}).items():
            if source is None:
                continue
            try:
                key = self._key(source, step if role == "after" else 0)
                if earlier.get(role, {}).get("key") == key:
                    models[role] = earlier[role]
                else:
                    models[role] = self.of_teacher() if role == "teacher" else self._of_student(source, role)
                    models[role] |= {"key": key} | ({"step": step} if role == "after" else {})
            except Exception as error:  # noqa: BLE001  the run is saved, and the other models may still work
                notes.append(f"The report lacks the {NAMES[role]}'s samples and speed: {first_line(error)}")
                log.warning("%s", notes[-1])
        return {"samples": samples, "models": models, "notes": notes}

    def of_teacher(self) -> dict[str, Any]:
        """Remembered in the cache's folder, so that only the first run with this teacher and these sets loads it."""
        source = self.run.task.teacher
        assert source
        file = self.splits.train.stores[0].folder.parents[1] / "reports" / f"{self._key(source, 0)}.json"
        with suppress(OSError, ValueError):
            return json.loads(file.read_bytes())
        found = self._try_teacher(source)
        with suppress(OSError, StillhouseError):  # a full or read-only cache costs the next run time, and no more
            file.parent.mkdir(exist_ok=True)
            write_text(file, json.dumps(found))
        return found

    def _of_student(self, source: ModelSource, role: str) -> dict[str, Any]:
        if isinstance(self.run.task, HeadTask):
            task: Task = self.run.task.for_model(source)
        else:
            task = copy.copy(self.run.task)
            task.student = source
        with self._loaded(task, source, role) as (model, found):
            return found | self._try(task, model, self.chosen)

    def _try_teacher(self, source: ModelSource) -> dict[str, Any]:
        match = self.run.match
        if isinstance(self.run.task, HeadTask):  # its examples hold the inputs, which any model reads in its own way
            return self._try_as_student(self.run.task.for_model(source), lambda example: example)
        if match is None or not len(match.teacher):  # it has no head, and so no output
            with self._loaded(self.run.task, source, "teacher") as (_, found):
                return found
        # The same task with the teacher in the student's place: its own tokenizer, processor and stop tokens.
        recipe = self.recipe.updated({"teacher": None, "model.config": {}, "loss.balance": 0.0})
        task = type(self.run.task)(recipe, source, None)
        return self._try_as_student(task, lambda example: self.run.task.as_teachers(example, match))

    def _try_as_student(self, task: Task, translated: Callable[[Example], Example]) -> dict[str, Any]:
        with self._loaded(task, task.student, "teacher") as (model, found):
            found |= self._try(task, model, {name: list(map(translated, rows)) for name, rows in self.chosen.items()})
            if task.scores:
                splits = self.splits.validation.items()
                rows = {name: list(map(translated, examples)) for name, examples in splits}
                found["scores"] = {name: self._score(task, model, name, rows[name]) for name in rows}
            return found

    def _try(self, task: Task, model: Any, chosen: dict[str, list[Example]]) -> dict[str, Any]:
        view = view_of(task)
        outputs: dict[str, list[Any]] = {name: [] for name in chosen}
        for name, examples in chosen.items():
            size = self.recipe.train.micro_batch_size or self.recipe.train.batch_size
            for start in range(0, len(examples), size):
                self._heed()
                outputs[name] += view.outputs(model, examples[start : start + size])
        speed = measure_speed(model, lambda example: view.outputs(model, [example]), next(iter(chosen.values())))
        return {"outputs": outputs} | speed

    def _score(self, task: Task, model: Any, name: str, examples: list[Example]) -> dict[str, Any]:
        assert isinstance(task, Scoring)
        loader = BatchLoader(self.recipe, World(self.device), task, [])
        answers: dict[int, Any] = {}
        order = sorted(range(len(examples)), key=lambda number: examples[number].size)
        with progress(f"Scoring the teacher on {name}", len(order)) as advance:
            for start in range(0, len(order), ROUND):
                some = order[start : start + ROUND]
                for places in loader.split([examples[number].size for number in some])[0]:
                    self._heed()
                    numbers = [some[place] for place in places]
                    answers.update(zip(numbers, task.generate(model, [examples[n] for n in numbers]), strict=True))
                    advance(len(answers), "")
        scores = task.score(examples, [answers[number] for number in range(len(examples))])
        return {key: value for key, value in scores.items() if not isinstance(value, list)}

    @contextmanager
    def _loaded(self, task: Task, source: ModelSource, role: str) -> Iterator[tuple[Any, dict[str, Any]]]:
        self._heed()
        self._check_room(source)
        log.info("Trying the %s, for the report", NAMES[role])
        seed_torch(self.recipe.train.seed)  # random weights are those that the run began with
        model = task.load_frozen(source, self.dtype)
        for weight in model.parameters() if source.random else ():
            weight.data = weight.data.to(self.dtype)
        model.to(self.device)
        packed = [layer for layer in model.modules() if hasattr(layer, "codes")]  # quantised: its weight is in buffers
        held = [*model.parameters(), *(buffer for layer in packed for buffer in layer.buffers())]
        found = {
            "parameters": count_weights(model),
            "bytes": sum(tensor.nbytes for tensor in held),
            "adapter": bool(source.adapter),
            "hardware": hardware(self.device, self.recipe.engine.precision),
        }
        with torch.no_grad(), torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            yield model, found

    def _check_room(self, source: ModelSource) -> None:
        """A model that was sharded to train may not fit in one place, and the system would kill us for trying."""
        if source.random or Path(source.base).is_file():
            gc.collect()
            return
        files = weight_files(source.base)
        stored = getattr(source.config, "dtype", None)
        width = stored.itemsize if isinstance(stored, torch.dtype) else 4
        needed = (
            sum(file.stat().st_size for file in files) * ((source.quantize or 0) / 8 or self.dtype.itemsize) / width
        )
        if needed > SMALL:
            gc.collect()  # the models before this one
        if needed > (free := psutil.virtual_memory().available):
            raise StillhouseError(f"it needs {needed / 1e9:.1f} GB of memory in one process; {free / 1e9:.1f} is free.")

    def _heed(self) -> None:
        if self.stopping():
            raise StillhouseError("a signal stopped that. Run the same command to add them.")

    def _key(self, source: ModelSource, step: int) -> str:
        """Of all that a model's findings depend on."""
        recipe = self.recipe
        settings = recipe.model_dump(mode="json", include={"text", "speech", "vision", "masked"})
        settings |= recipe.model_dump(mode="json", include={"head"}, exclude_defaults=True)
        settings |= {"scores": {name: task.score for name, task in recipe.data.tasks.items()}}
        settings |= {"samples": recipe.track.samples, "encoding": self.run.task.fingerprint()}
        model = [weights_digest(source), source.config.to_json_string(), source.attention, step]
        splits = {
            name: [_content(rows), [store.folder.name for store in rows.stores]] for name, rows in self.shown.items()
        }
        return digest([VERSION, model, settings, splits, hardware(self.device, recipe.engine.precision)])


def _content(examples: Examples) -> list[Any]:
    return [
        [store.facts["digest"] for store in examples.stores],
        hashlib.blake2b(examples.numbers.tobytes()).hexdigest(),
    ]
