"""The teacher's cache: a wrapper that keeps each example's output on disk, and runs the model only for the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stillhouse.batch import Batch, moved
from stillhouse.caching.cache import Cache, home
from stillhouse.caching.digests import files_digest
from stillhouse.caching.features import Features
from stillhouse.caching.store import HEADER_BYTES, Entry, Store, digest
from stillhouse.data.example import Example
from stillhouse.engines import Engine
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.losses.chunked import LazyLogits
from stillhouse.losses.top_k import TopK
from stillhouse.models.head import Head
from stillhouse.teachers.base import Teacher, TeacherOutput
from stillhouse.teachers.model import ModelTeacher


def with_cache(teacher: ModelTeacher, cache: Cache) -> Teacher:
    """The teacher behind the cache or, where that cannot hold it, the teacher itself, loaded."""
    task = teacher.task
    if cache.store and not task.not_cacheable and (files := files_digest(teacher.source, home(task.recipe.cache))):
        cached = CachedTeacher(teacher, cache.store, files)
        cache.add(cached, "the teacher's rows")
        if task.recipe.loss.on_policy:
            cache.reasons.append("The teacher is not cached on the student's own samples, which are new each time.")
        return cached
    why = task.not_cacheable or "its folder has no safetensors files to know it by"
    cache.reasons.append(f"The teacher is not cached: {why}.")
    teacher.load()
    return teacher


class CachedTeacher(Teacher):
    """Besides an entry for each example, it stores the model's head and the outcome of the task's start-up tests."""

    def __init__(self, teacher: ModelTeacher, store: Store, files: str) -> None:
        """`files` is the digest of the model's files."""
        super().__init__(task := teacher.task)
        self.teacher, self.match, self.files = teacher, teacher.match, files
        self.dtype, device = DTYPES[task.recipe.engine.precision], teacher.world.device
        source, encoder = teacher.source, task.frozen_encoder
        model = [files, source.quantize, source.attention, self.dtype]
        inputs = [task.name, self.match.digest(), encoder and encoder.settings(source)]
        self.shelf = store.shelf(
            ["teacher", model, inputs, teacher.layers], f"the teacher {source.adapter or source.base}"
        )
        student = [task.student.config.model_type, task.student.attention]
        self.tests_key = digest([task.tested, student, task.recipe.data.max_length, device.type])

        self.head: Head | None = None
        head, tests = self.shelf.get("head"), self.shelf.get(self.tests_key)
        if all(teacher.world.gather(bool(head and tests))) and head and tests:
            self.state_widths = head["widths"].tolist()
            if "weight" in head:
                scale, cap = head["finish"].tolist()
                self.head = Head(moved(head["weight"], device), moved(head.get("bias"), device), scale, cap or None)
            for name, passed in zip(task.tested, tests["passed"].tolist(), strict=True):
                setattr(task, name, getattr(task, name) and passed)
        else:
            self._load()

    def start(self, engine: Engine, batch: Batch) -> None:
        self.teacher.start(engine, batch)
        if self.teacher.model is None:
            return
        self.head = self.teacher.infer(self.teacher.model.hook.head)
        head = {"widths": torch.tensor(self.state_widths, dtype=torch.long)}
        if self.head:
            head["weight"] = self.head.weight
            head["finish"] = torch.tensor([self.head.scale, self.head.cap or 0], dtype=torch.float64)
            if self.head.bias is not None:
                head["bias"] = self.head.bias
        tests = {"passed": torch.tensor([getattr(self.task, name) for name in self.task.tested]).bool()}
        for key, entry in (("head", head), (self.tests_key, tests)):
            if not self.shelf.has(key):
                self.shelf.put({key: entry})

    def share(self, features: Features) -> None:
        self.teacher.share(features)

    def prefetch(self, batch: Batch, training: bool) -> None:
        if batch.without_media and not all(self.has(example, training) for example in batch.examples):
            self.teacher.prefetch(batch, training)

    def __call__(self, batch: Batch, training: bool) -> TeacherOutput:
        keys = [self.key(example, training) for example in batch.examples] if len(batch.targets) else []
        entries = [self.shelf.get(key) if key else None for key in keys]
        missing = [number for number, entry in enumerate(entries) if entry is None]
        groups = [[number for number in missing if keys[number]]]
        if self.task.recipe.loss.on_policy:
            # Samples run apart, so that they round alike whether or not the other rows were cached.
            groups.append([number for number in missing if not keys[number]])
        for numbers in groups:
            if self.teacher.engine.any_rank(bool(numbers)):
                computed = self._compute(batch, numbers, training)
                self.shelf.put({key: entry for number, entry in computed.items() if (key := keys[number])})
                for number, entry in computed.items():
                    entries[number] = entry
        return self._joined([moved(entry, self.teacher.world.device) for entry in entries])

    def key(self, example: Example, training: bool) -> str | None:
        """None for what the student has just sampled, which will not come again."""
        if "sampled" in example.details:
            return None
        loss = self.task.recipe.loss
        form = [loss.top_k, loss.temperature] if training and loss.top_k else None
        return digest([example.tokens.tobytes().hex(), example.supervised.tobytes().hex(), example.details, form])

    def has(self, example: Example, training: bool) -> bool:
        key = self.key(example, training)
        return key is not None and self.shelf.has(key)

    @property
    def fixed_bytes(self) -> int:
        return self.head.weight.nbytes if self.head else 0

    def bytes_for(self, examples: Sequence[Example], training: bool) -> int:
        top_k, encoder = self.task.recipe.loss.top_k, self.task.frozen_encoder
        row_bytes = self.head.weight.shape[1] * self.dtype.itemsize if self.head else 0
        if top_k and training:
            row_bytes = 8 * top_k + 4
        state_bytes, total = sum(self.state_widths) * self.dtype.itemsize, 0
        for example in examples:
            batch = encoder.collate_without_media([example]) if encoder else self.task.collate([example], None)
            rows, states = batch.lengths[0]
            total += HEADER_BYTES + rows * row_bytes + states * state_bytes
        return total

    def _load(self) -> None:
        """This may run hours after the files' digest was taken."""
        source = self.teacher.source
        self.teacher.load()
        if files_digest(source, home(self.task.recipe.cache)) != self.files:
            raise InputError(f"{source.key}.name: {source.base} changed during the run. Put it back, and run again.")
        self.state_widths, self.encoder_digest = self.teacher.state_widths, self.teacher.encoder_digest

    def _compute(self, batch: Batch, numbers: list[int], training: bool) -> dict[int, Entry]:
        """The entries of these examples. With none, the model still runs, to keep pace with the other ranks."""
        if self.teacher.model is None:
            self._load()
            self.teacher.place(batch)
        output = self.teacher.on_examples(batch, numbers or [0], training)
        if not numbers:
            return {}
        rows, states = zip(*(batch.lengths[number] for number in numbers), strict=True)
        pieces = {f"states.{layer}": state.split(states) for layer, state in enumerate(output.states)}
        if isinstance(output.logits, LazyLogits):
            pieces["hidden"] = output.logits.hidden.split(rows)
        elif isinstance(output.logits, TopK):
            pieces |= {"columns": output.logits.columns.split(rows), "log_p": output.logits.log_p.split(rows)}
        return {number: {name: pieces[name][place] for name in pieces} for place, number in enumerate(numbers)}

    def _joined(self, entries: list[Entry]) -> TeacherOutput:
        def joined(name: str, width: int = 0) -> Tensor:
            if not entries:
                return torch.zeros(0, width, dtype=self.dtype, device=self.teacher.world.device)
            return torch.cat([entry[name] for entry in entries])

        states = [joined(f"states.{layer}", width) for layer, width in enumerate(self.state_widths)]
        if self.head is None:
            return TeacherOutput(None, states)
        if entries and "columns" in entries[0]:
            return TeacherOutput(TopK(joined("columns"), joined("log_p")), states)
        return TeacherOutput(LazyLogits(joined("hidden", self.head.weight.shape[1]), self.head), states)
