"""`teachers`: on each row, the target is the weighted mean of the distributions of those that teach its task.

Hidden states come from one of them: the one without a token head or, with `loss.hidden`, the first.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.caching.cache import Cache
from stillhouse.caching.features import Features
from stillhouse.config.schema import Recipe, WeightedTeacher
from stillhouse.engines import Engine, World
from stillhouse.errors import InputError
from stillhouse.losses.chunked import LazyLogits
from stillhouse.models.head import widened
from stillhouse.models.loading import find_model
from stillhouse.models.rna import mrna2vec
from stillhouse.models.vocabulary import Match
from stillhouse.tasks import Task, task_for
from stillhouse.tasks.base import vocabulary_size
from stillhouse.tasks.masked.task import Masked
from stillhouse.teachers.base import Teacher, TeacherOutput
from stillhouse.teachers.cached import with_cache
from stillhouse.teachers.model import ModelTeacher

IMPOSSIBLE = -1e4  # a log-probability; minus infinity would make 0 * log 0 of a row that nobody teaches


@dataclass
class Part:
    """One teacher's logits for some of a batch's rows."""

    logits: LazyLogits
    columns: Tensor  # [shared] its own columns of the tokens that all have
    before: list[int]  # [rows + 1] how many of its rows come before each of the batch's
    kd_mask: Tensor  # [rows] bool
    weight: float


@dataclass
class MixedLogits:
    """In the student's columns. Divided by the temperature, they are the mixture of the tempered distributions."""

    parts: list[Part]
    columns: Tensor  # [shared]
    width: int
    temperature: float

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self.parts[0].kd_mask))
        mixed = torch.full((stop - start, len(self.columns)), IMPOSSIBLE, device=self.columns.device)
        for part in self.parts:
            if (first := part.before[start]) < (last := part.before[stop]):
                logits = widened(part.logits[first:last])[:, part.columns] / self.temperature
                kd_mask = part.kd_mask[start:stop]
                mixed = mixed.to(logits.dtype)
                mixed[kd_mask] = torch.logaddexp(mixed[kd_mask], logits.log_softmax(-1) + math.log(part.weight))
        everything = mixed.new_full((len(mixed), self.width), IMPOSSIBLE)
        return everything.index_copy_(1, self.columns, self.temperature * mixed.log_softmax(-1))


class Mixture(Teacher):
    engine: Engine

    def __init__(self, task: Task, world: World, cache: Cache) -> None:
        super().__init__(task)
        self.settings, self.lead = task.recipe.teachers, _states_teacher(task.recipe)
        # All are found and matched before any loads.
        tasks = [task if number == self.lead else _own_task(task, number) for number in range(len(self.settings))]
        models = [ModelTeacher(own, world, recollate=own is not task) for own in tasks]
        self.sources = [model.source for model in models]
        self.match, columns = _shared(task, [model.match for model in models])
        self.columns = [own.to(world.device) for own in columns]
        self.student_columns = self.match.student.to(world.device)
        self.members = [with_cache(model, cache) for model in models]
        if self.lead is not None:
            lead = self.members[self.lead]
            self.state_widths, self.encoder_digest = lead.state_widths, lead.encoder_digest

    @classmethod
    def accepts(cls, recipe: Recipe) -> bool:
        return bool(recipe.teachers)

    @classmethod
    def collated_for(cls, recipe: Recipe) -> WeightedTeacher | None:
        headless = [one for one in recipe.teachers if _is_headless(one)]
        if len(headless) > 1 or len(headless) == len(recipe.teachers):
            raise InputError("teachers: all but one must have a token head. For mRNA2vec alone, use teacher.name.")
        if (lead := _states_teacher(recipe)) is None:
            return None
        if recipe.teachers[lead].tasks:
            raise InputError(f"teachers.{lead}.tasks: hidden states are matched on all rows. Remove the key.")
        return recipe.teachers[lead]

    @classmethod
    def build(cls, task: Task, world: World, cache: Cache) -> Teacher:
        return cls(task, world, cache)

    def start(self, engine: Engine, batch: Batch) -> None:
        self.engine = engine
        for member in self.members:
            member.start(engine, batch)

    def share(self, features: Features) -> None:
        if self.lead is not None:
            self.members[self.lead].share(features)

    def prefetch(self, batch: Batch, training: bool) -> None:
        if self.lead is not None:
            self.members[self.lead].prefetch(batch, training)

    def __call__(self, batch: Batch, training: bool) -> TeacherOutput:
        parts, states = [], []
        for number, (member, settings) in enumerate(zip(self.members, self.settings, strict=True)):
            wanted = [not settings.tasks or example.task in settings.tasks for example in batch.examples]
            kd_mask = torch.tensor(wanted, device=batch.example_ids.device)[batch.example_ids]
            if number == self.lead:
                output = member(batch, training)
                states = output.states
            elif self.engine.any_rank(bool(kd_mask.any())):
                output = member(_of_examples(batch, wanted), training)
            else:
                continue
            if isinstance(output.logits, LazyLogits):
                before = [0, *kd_mask.cumsum(0).tolist()]
                parts.append(Part(output.logits, self.columns[number], before, kd_mask, settings.weight))
        if not parts:
            return TeacherOutput(None, states)
        temperature = self.task.recipe.loss.temperature if training else 1.0
        logits = MixedLogits(parts, self.student_columns, len(self.match.table), temperature)
        return TeacherOutput(logits, states, torch.stack([part.kd_mask for part in parts]).any(0).float())


def _is_headless(settings: WeightedTeacher) -> bool:
    return settings.name.endswith(mrna2vec.SUFFIXES)


def _states_teacher(recipe: Recipe) -> int | None:
    headless = [number for number, one in enumerate(recipe.teachers) if _is_headless(one)]
    return headless[0] if headless else 0 if recipe.loss.hidden else None


def _own_task(task: Task, number: int) -> Task:
    """The run's task, as it would be with this teacher alone."""
    settings = task.recipe.teachers[number]
    recipe = task.recipe.updated({"teacher": settings, "teachers": [], "loss.hidden": 0.0, "loss.hidden_layers": []})
    own = task_for(recipe, task.student, find_model(settings, f"teachers.{number}"))
    if isinstance(own, Masked) and isinstance(task, Masked):
        own.masker = task.masker  # every teacher is shown the student's own masks
    return own


def _shared(task: Task, matches: list[Match]) -> tuple[Match, list[Tensor]]:
    """The tokens that all the teachers with a head have, and each teacher's columns of those."""
    width = vocabulary_size(task.student)
    shared = torch.ones(width, dtype=torch.bool)
    special = torch.tensor(task.tokenizer.all_special_ids, dtype=torch.long)
    for number, match in enumerate(matches):
        if len(match.student):
            lacking = (match.table[: len(task.tokenizer)] < 0).nonzero()[:, 0]
            if match.classes or not torch.isin(lacking, special).all():
                raise InputError(
                    f"teachers.{number}.name: it has another tokenizer than the student. Use it alone as "
                    "teacher.name, or write its answers with `stillhouse label` and add them to data.train."
                )
            shared &= torch.zeros_like(shared).index_fill_(0, match.student, True)
    columns = shared.nonzero()[:, 0]
    return Match(columns, columns, torch.arange(width)), [match.table[columns] for match in matches]


def _of_examples(batch: Batch, wanted: list[bool]) -> Batch:
    """For a teacher that collates its examples anew, and so reads no more of a batch than these fields."""
    numbers = [number for number, is_wanted in enumerate(wanted) if is_wanted]
    if not numbers:  # it only keeps pace with the other ranks
        batch, numbers = batch.without_targets(), [0]
    lengths = [batch.lengths[number] for number in numbers] if batch.lengths else ()
    return replace(batch, examples=[batch.examples[number] for number in numbers], lengths=lengths)
