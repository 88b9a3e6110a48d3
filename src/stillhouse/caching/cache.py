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
from stillhouse.losses.teacher import Teacher, TeacherOutput
from stillhouse.models.loading import ModelSource
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task
from stillhouse.tasks.base import same_but_for_rounding
from stillhouse.tasks.frozen_encoder import FrozenEncoder

log = logging.getLogger(__name__)


def home(settings: schema.Cache) -> Path:
    return Path(settings.dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse").expanduser()


class Cache:
    def __init__(self, task: Task, world: World, store: Store | None) -> None:
        self.task, self.world, self.recipe = task, world, task.recipe
        self.store, self.dtype = store, DTYPES[self.recipe.engine.precision]
        self.lessons: Lessons | None = None
        self.features: Features | None = None
        self.held: list[str] = []  # what is cached, in words
        self.reasons: list[str] = []  # what is not, and why
        self._encoders: dict[str, str] = {}  # the digest of each model's tower
        self._piece_bytes = 0

    def open_teacher(self, source: ModelSource, match: Match, load: Callable[[], Teacher]) -> Lessons:
        task, encoder, loss, shelf = self.task, self.task.frozen_encoder, self.recipe.loss, None
        folder, encoders, dtype = home(self.recipe.cache), self._encoders, self.dtype
        files = files_digest(source, folder) if self.store and not task.not_cacheable else None

        def loaded() -> Teacher:
            """This may run hours later. It holds no reference to `self`, so that a finished run is freed at once."""
            teacher = load()
            if files and files_digest(source, folder) != files:
                raise InputError(f"teacher.name: {source.base} changed during the run. Put it back, and run again.")
            if encoder and not encoder.not_cacheable:
                encoders["teacher"] = _encoder_digest(encoder, source, teacher.model, dtype)
            return teacher

        if self.store and files:
            layers = [layer for _, layer in loss.hidden_layers] if loss.hidden else None
            inputs = [task.name, match.digest(), encoder and encoder.settings(source)]
            shelf = self.store.shelf(["teacher", [files, source.quantize, source.attention, dtype], inputs, layers])
            self.held.append("the teacher's rows")
            if loss.on_policy:
                self.reasons.append("The teacher is not cached on the student's own samples, which are new each time.")
        else:
            why = task.not_cacheable or "its folder has no safetensors files to know it by"
            self.reasons.append(f"The teacher is not cached: {why}.")
        student = [task.student.config.model_type, task.student.attention]
        packing = digest([task.tested, student, self.recipe.data.max_length, self.world.device.type])
        self.lessons = Lessons(task, self.world, loaded, shelf, packing, encoders)
        return self.lessons

    def see_student(self, model: Any) -> None:
        """Before an engine shards it."""
        if self.store:  # the checkpoints that are kept and one being written, and the model twice
            trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
            self.store.spare((12 * (self.recipe.train.keep + 1) + 8) * trained, Path(self.recipe.output or ""))
        if (encoder := self.task.frozen_encoder) and (self.store or self.lessons):
            if reason := encoder.not_cacheable or why_not_frozen(encoder.module(model)):
                self.reasons.append(f"The {encoder.name} is not cached: {reason}.")
            else:
                self._encoders["model"] = _encoder_digest(encoder, self.task.student, model, self.dtype)

    def start(self, engine: Engine, model: Any, example: Example, read: Callable[[Batch], torch.Tensor]) -> None:
        """Once the models have passed their tests. `read` gives the student's rows."""
        encoder, own = self.task.frozen_encoder, self._encoders.get("model")
        if encoder and own and (self.store or own == self._encoders.get("teacher")):
            features = Features(encoder, model, engine, None)
            if not self._same_as_plain(features, example, read):
                self.reasons.append(f"The {encoder.name} is not cached: this model does not take its features back.")
                del self._encoders["model"]
            else:
                self.features = features
                if self.store:
                    features.shelf = self.store.shelf(["tower", own])
                    self.held.append(f"the {encoder.name}'s output")
        if encoder and self.lessons and self.lessons.shares_encoder:
            log.info("The teacher has the student's %s, so that runs once for both.", encoder.name)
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
            if self.lessons and not self.lessons.shares_encoder and self.lessons.lacks(batch.examples, training):
                batch.decoded["teacher"] = self.task.collate(batch.examples, None)

    def complete(self, batch: Batch, training: bool) -> tuple[Batch, TeacherOutput | None]:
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
        encoder = self.features.encoder
        before, encoder.known = encoder.known, self.features.known
        try:
            yield
        finally:
            encoder.known = before

    def bytes_for(self, examples: Sequence[Example], training: bool = True) -> int:
        """About what the examples' entries take. The teacher's head, `head_bytes`, comes on top."""
        total, encoder, k = 0, self.task.frozen_encoder, self.recipe.loss.top_k
        if self.features and self.features.shelf:
            total += len({key for example in examples for key in self.features.keys(example)}) * self._piece_bytes
        if self.lessons and self.lessons.shelf and self.lessons.head:
            size = self.dtype.itemsize
            row = 8 * k + 4 if k and training else self.lessons.head.weight.shape[1] * size
            for example in examples:
                rows, extent = (
                    encoder.collate_without_media([example]) if encoder else self.task.collate([example], None)
                ).lengths[0]
                total += HEADER_BYTES + rows * row + extent * sum(self.lessons.widths) * size
        return total

    @property
    def head_bytes(self) -> int:
        return self.lessons.head.weight.nbytes if self.lessons and self.lessons.shelf and self.lessons.head else 0

    def _same_as_plain(self, features: Features, example: Example, read: Callable[[Batch], torch.Tensor]) -> bool:
        """A model ignores arguments that it does not know, and would train on without hearing or seeing."""
        encoder, device = features.encoder, self.world.device
        decoded = [moved(one, device) for one in encoder.decode(example, range(len(encoder.pieces(example))))]
        plain, bare = (
            read(self.task.collate([example], None).to(device)),
            encoder.collate_without_media([example]).to(device),
        )
        try:
            made = features.engine.infer(encoder.run, features.model, decoded)
            blank = [one | {"states": torch.zeros_like(one["states"])} for one in made]
            ours, control = (read(replace(bare, inputs=bare.inputs | encoder.inputs(one))) for one in (made, blank))
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # it lays its features out otherwise
            return False
        self._piece_bytes = HEADER_BYTES + sum(tensor.nbytes for tensor in made[0].values()) if made else 0
        return all(self.world.gather(same_but_for_rounding(ours, plain, control, self.recipe.engine.precision)))


def _encoder_digest(encoder: FrozenEncoder, source: ModelSource, model: Any, dtype: torch.dtype) -> str:
    return digest([module_digest(encoder.module(model), dtype), encoder.settings(source), dtype])
