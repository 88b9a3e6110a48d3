"""Decides what a run may cache, says so, and gives each pass its features and its lesson."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from stillhouse.batch import Batch, moved
from stillhouse.caching.digests import files_digest, module_digest
from stillhouse.caching.features import Features, why_not_frozen
from stillhouse.caching.lessons import Lessons
from stillhouse.caching.store import HEADER_BYTES, Store, digest
from stillhouse.config import schema
from stillhouse.data.example import Example
from stillhouse.engines import Engine, World
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.losses.teacher import Lesson, Teacher
from stillhouse.models.loading import Origin
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Modality
from stillhouse.tasks.base import same_but_for_rounding
from stillhouse.tasks.tower import Tower

log = logging.getLogger(__name__)


def home(settings: schema.Cache) -> Path:
    return Path(settings.dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse").expanduser()


class Cache:
    def __init__(self, modality: Modality, world: World, store: Store | None) -> None:
        self.modality, self.world, self.recipe = modality, world, modality.recipe
        self.store, self.dtype = store, DTYPES[self.recipe.engine.precision]
        self.lessons: Lessons | None = None
        self.features: Features | None = None
        self.held: list[str] = []  # what is cached, in words
        self.reasons: list[str] = []  # what is not, and why
        self._towers: dict[str, str] = {}  # the digest of each model's tower
        self._piece_bytes = 0

    def open_teacher(self, origin: Origin, match: Match, load: Callable[[], Teacher]) -> Lessons:
        modality, tower, loss, shelf = self.modality, self.modality.tower, self.recipe.loss, None
        folder, towers, dtype = home(self.recipe.cache), self._towers, self.dtype
        files = files_digest(origin, folder) if self.store and not modality.varies else None

        def loaded() -> Teacher:
            """This may run hours later. It holds no reference to `self`, so that a finished run is freed at once."""
            teacher = load()
            if files and files_digest(origin, folder) != files:
                raise InputError(f"teacher.name: {origin.base} changed during the run. Put it back, and run again.")
            if tower and not tower.varies:
                towers["teacher"] = _tower_digest(tower, origin, teacher.model, dtype)
            return teacher

        if self.store and files:
            layers = [layer for _, layer in loss.hidden_layers] if loss.hidden else None
            inputs = [modality.name, match.digest(), tower and tower.settings(origin)]
            shelf = self.store.shelf(["teacher", [files, origin.quantize, origin.attention, dtype], inputs, layers])
            self.held.append("the teacher's rows")
            if loss.on_policy:
                self.reasons.append("The teacher is not cached on the student's own samples, which are new each time.")
        else:
            why = modality.varies or "its folder has no safetensors files to know it by"
            self.reasons.append(f"The teacher is not cached: {why}.")
        student = [modality.student.config.model_type, modality.student.attention]
        packing = digest([modality.tested, student, self.recipe.data.max_length, self.world.device.type])
        self.lessons = Lessons(modality, self.world, loaded, shelf, packing, towers)
        return self.lessons

    def see_student(self, model: Any) -> None:
        """Before an engine shards it."""
        if self.store:  # the checkpoints that are kept and one being written, and the model twice
            trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            self.store.spare((12 * (self.recipe.train.keep + 1) + 8) * trained, Path(self.recipe.output or ""))
        if (tower := self.modality.tower) and (self.store or self.lessons):
            if reason := tower.varies or why_not_frozen(tower.module(model)):
                self.reasons.append(f"The {tower.name} is not cached: {reason}.")
            else:
                self._towers["model"] = _tower_digest(tower, self.modality.student, model, self.dtype)

    def start(self, engine: Engine, model: Any, example: Example, read: Callable[[Batch], torch.Tensor]) -> None:
        """Once the models have passed their tests. `read` gives the student's rows."""
        tower, own = self.modality.tower, self._towers.get("model")
        if tower and own and (self.store or own == self._towers.get("teacher")):
            features = Features(tower, model, engine, None)
            if not self._same_as_plain(features, example, read):
                self.reasons.append(f"The {tower.name} is not cached: this model does not take its features back.")
                del self._towers["model"]
            else:
                self.features = features
                if self.store:
                    features.shelf = self.store.shelf(["tower", own])
                    self.held.append(f"the {tower.name}'s output")
        if tower and self.lessons and self.lessons.shares_tower:
            log.info("The teacher has the student's %s, so that runs once for both.", tower.name)
        if self.store and self.held:
            log.info("Caching %s in %s", " and ".join(self.held), self.store.folder)
        for reason in self.reasons if self.store else ():
            log.log(logging.WARNING if self.recipe.cache.enabled is True else logging.INFO, reason)
        if self.lessons:
            self.lessons.remember()

    def prepare(self, batch: Batch, training: bool) -> None:
        """Reads the media that a bare batch's misses will need. It touches no model, so another thread may do it."""
        if self.features:
            self.features.prepare(batch)
            if self.lessons and not self.lessons.shares_tower and self.lessons.lacks(batch.examples, training):
                batch.decoded["teacher"] = self.modality.collate(batch.examples, None)

    def complete(self, batch: Batch, training: bool) -> tuple[Batch, Lesson | None]:
        """The batch on the device, with all that the frozen parts have to say about it."""
        attach = self.features.attach if self.features else lambda one: one.to(self.world.device)
        batch = attach(batch)
        return batch, self.lessons(batch, training, attach) if self.lessons else None

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Meanwhile, generation takes its features from the cache too."""
        if not self.features:
            yield
            return
        tower = self.features.tower
        before, tower.known = tower.known, self.features.known
        try:
            yield
        finally:
            tower.known = before

    def bytes_for(self, examples: Sequence[Example], training: bool = True) -> int:
        """About what the examples' entries take. The teacher's head, `head_bytes`, comes on top."""
        total, tower, k = 0, self.modality.tower, self.recipe.loss.top_k
        if self.features and self.features.shelf:
            total += len({key for example in examples for key in self.features.keys(example)}) * self._piece_bytes
        if self.lessons and self.lessons.shelf and self.lessons.head:
            size = self.dtype.itemsize
            row = 8 * k + 4 if k and training else self.lessons.head.weight.shape[1] * size
            for example in examples:
                rows, extent = (tower.bare([example]) if tower else self.modality.collate([example], None)).extents[0]
                total += HEADER_BYTES + rows * row + extent * sum(self.lessons.widths) * size
        return total

    @property
    def head_bytes(self) -> int:
        return self.lessons.head.weight.nbytes if self.lessons and self.lessons.shelf and self.lessons.head else 0

    def _same_as_plain(self, features: Features, example: Example, read: Callable[[Batch], torch.Tensor]) -> bool:
        """A model ignores arguments that it does not know, and would train on without hearing or seeing."""
        tower, device = features.tower, self.world.device
        decoded = [moved(one, device) for one in tower.decode(example, range(len(tower.pieces(example))))]
        plain, bare = read(self.modality.collate([example], None).to(device)), tower.bare([example]).to(device)
        try:
            made = features.engine.infer(tower.run, features.model, decoded)
            blank = [one | {"states": torch.zeros_like(one["states"])} for one in made]
            ours, control = (read(replace(bare, inputs=bare.inputs | tower.inputs(one))) for one in (made, blank))
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # it lays its features out otherwise
            return False
        self._piece_bytes = HEADER_BYTES + sum(tensor.nbytes for tensor in made[0].values()) if made else 0
        return all(self.world.gather(same_but_for_rounding(ours, plain, control, self.recipe.engine.precision)))


def _tower_digest(tower: Tower, origin: Origin, model: Any, dtype: torch.dtype) -> str:
    return digest([module_digest(tower.module(model), dtype), tower.settings(origin), dtype])
