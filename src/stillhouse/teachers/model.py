"""A frozen model as the teacher. It hands over hidden rows and its head, so its logits are made a chunk at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.features import Features, encoder_digest
from stillhouse.engines import Engine, engine_for
from stillhouse.engines.single import DTYPES
from stillhouse.engines.world import World
from stillhouse.losses.chunked import LazyLogits
from stillhouse.losses.outcomes import TEACHER, Outcomes
from stillhouse.losses.top_k import top_of
from stillhouse.losses.wrapper import ModelWrapper
from stillhouse.models.head import Hook
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task
from stillhouse.teachers.base import Teacher, TeacherOutput


class TeacherModel(ModelWrapper):
    """The module that the engine places."""

    table: Tensor

    def __init__(self, model: Any, hook: Hook, layers: list[int] | None, match: Match) -> None:
        super().__init__(model.requires_grad_(False), hook, layers)
        # Rows with a token that the teacher lacks were listed as unusable, so only padding maps to -1.
        self.register_buffer("table", match.table.clamp(min=0), persistent=False)
        self.outcomes = Outcomes(match, TEACHER)
        self.eval()

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """The batch's inputs in the teacher's own token ids."""
        own = batch.teacher_inputs or {}
        inputs = {name: value for name, value in own.items() if value is not None}
        for name, value in batch.inputs.items():
            if name not in own:
                inputs[name] = self.table[value] if "input_ids" in name else value
        return inputs

    def matched(self, states: Tensor, batch: Batch) -> Tensor:
        own = batch.teacher_state_positions
        return states[batch.state_positions if own is None else own]

    def teach(self, batch: Batch, top_k: int | None = None, temperature: float = 1.0) -> TeacherOutput:
        """All in the head's dtype, as the cache holds it."""
        head = self.hook.head()
        if head is None:
            batch = replace(batch, positions=batch.positions[:0])
        elif batch.teacher_positions is not None:
            batch = replace(batch, positions=batch.teacher_positions)
        hidden, states, _ = self.read(batch, self.inputs(batch))
        if head is None:
            return TeacherOutput(None, states)
        logits = LazyLogits(hidden.to(head.weight.dtype), head)
        states = [state.to(head.weight.dtype) for state in states]
        return TeacherOutput(top_of(logits, self.outcomes, top_k, temperature) if top_k else logits, states)


class ModelTeacher(Teacher):
    """Runs `task.teacher`. Its weights load only when they are needed, which with a full cache is never."""

    engine: Engine

    def __init__(self, task: Task, world: World, recollate: bool = False) -> None:
        """With `recollate`, the student's batches come from another task, and this one collates the examples anew."""
        super().__init__(task)
        assert task.teacher and task.teacher_match
        self.source, self.match, self.world, self.recollate = task.teacher, task.teacher_match, world, recollate
        pairs = task.state_layers()
        self.layers = None if pairs is None else [layer for _, layer in pairs]
        self.model: TeacherModel | None = None
        self.features: Features | None = None

    def load(self) -> None:
        task, recipe = self.task, self.task.recipe
        dtype = engine_for(recipe, self.world, task.training).load_dtype(recipe, trains=False)
        with torch.random.fork_rng(devices=[]):  # this may be in the middle of an update
            model = task.load_frozen(self.source, dtype)
        self.model = TeacherModel(model, task.hook(model), self.layers, self.match)
        self.state_widths = self.model.widths()
        if (encoder := task.frozen_encoder) and not encoder.not_cacheable:
            self.encoder_digest = encoder_digest(encoder, self.source, model, DTYPES[recipe.engine.precision])

    def start(self, engine: Engine, batch: Batch) -> None:
        """Hands the model to the engine, and runs the task's start-up tests on it."""
        self.engine = engine
        if self.model is not None:
            self.place(batch)
            if len(self.match.teacher):
                self.task.check(self._hidden_rows, batch.examples[0])

    def place(self, batch: Batch) -> None:
        """Also measures the model's head, on the batch's first example."""
        assert self.model is not None
        self.engine.add_teacher(self.model)
        first = self.task.collate(batch.examples[:1], None).to(self.world.device)
        self.infer(self.model.hook.calibrate, self.model.inputs(first))

    def infer(self, work: Any, *arguments: Any) -> Any:
        return self.engine.infer(work, *arguments, teacher=self.model)

    def share(self, features: Features) -> None:
        self.features = features

    @property
    def shares_encoder(self) -> bool:
        """Whether it takes the student's features for its own."""
        return not self.recollate and self.features is not None and self.features.digest == self.encoder_digest

    def prefetch(self, batch: Batch, training: bool) -> None:
        if batch.without_media and not (self.shares_encoder or self.recollate):
            batch.decoded["teacher"] = self.task.collate(batch.examples, batch.epoch)

    def __call__(self, batch: Batch, training: bool) -> TeacherOutput:
        return self.on_examples(batch, range(len(batch.examples)), training)

    def on_examples(self, batch: Batch, numbers: Sequence[int], training: bool) -> TeacherOutput:
        """Its output for some of the batch's examples."""
        assert self.model is not None
        loss = self.task.recipe.loss
        top_k = loss.top_k if training else None
        return self.infer(self.model.teach, self._own_batch(batch, numbers), top_k, loss.temperature)

    def _own_batch(self, batch: Batch, numbers: Sequence[int]) -> Batch:
        examples = [batch.examples[number] for number in numbers]
        whole = len(examples) == len(batch.examples)
        if self.features and self.shares_encoder:
            if not self.engine.any_rank(not whole):  # where the encoder is sharded, every rank must attach or none
                return batch
            part = self.features.encoder.collate_without_media(examples)
            return self.features.attach(replace(part, examples=examples))
        if whole and not batch.without_media and not self.recollate:
            return batch
        own = None if self.recollate else batch.decoded.pop("teacher", None)
        if own is None or not whole:
            own = self.task.collate(examples, batch.epoch)
        return (own if len(batch.targets) else own.without_targets()).to(self.world.device)

    def _hidden_rows(self, batch: Batch) -> Tensor:
        assert self.model is not None
        return self.infer(self.model.teach, batch.to(self.world.device)).logits.hidden
