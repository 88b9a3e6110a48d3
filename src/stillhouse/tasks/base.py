"""What a task provides: the model class, records to examples, collation with its shift, and `predict`.

Generating and scoring, sampling and baselines are optional: see protocols.py, frozen_encoder.py and labeller.py.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from inspect import isabstract
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from stillhouse.batch import Batch
from stillhouse.config.loading import flatten
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source, open_source
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models.head import HeadHook, Hook
from stillhouse.models.loading import ModelSource, load_model
from stillhouse.models.lora import with_adapter
from stillhouse.models.matmul import speed_up
from stillhouse.models.vocabulary import PRUNED_FROM, Match, match_vocabularies, with_first_pieces
from stillhouse.tasks.frozen_encoder import FrozenEncoder
from stillhouse.tasks.heads.choice import choose_head

log = logging.getLogger(__name__)


class Task(ABC):
    """Subclass it to add one. Its constructor loads no weights, and may `derive` recipe keys."""

    known: ClassVar[list[type["Task"]]] = []

    name: ClassVar[str]
    head: ClassVar[str] = "language"  # the kind of output that it trains; see `model.head`
    auto_class: ClassVar[Any]
    peft_task: ClassVar[str | None] = None
    fields: ClassVar[tuple[str, ...]] = ()  # the fields that `data.columns` may name; empty: any
    frozen: ClassVar[tuple[str, ...]] = ()  # the default of `model.freeze`
    pruned_defaults: ClassVar[dict[str, Any]] = {}  # recipe keys for distilling into a student that was just refitted
    own_keys: ClassVar[tuple[str, ...]] = ()  # recipe keys that not every task reads; the others refuse them
    kept_keys: ClassVar[tuple[str, ...]] = ()  # recipe keys saved with the model, for `eval` and `predict`
    noted_keys: ClassVar[tuple[str, ...]] = ()  # saved too, for the task itself to read
    scores: ClassVar[
        dict[str, int]
    ] = {}  # metrics of `Scoring.score` that can pick the best model; -1: higher is better

    tokenizer: Any
    teacher_tokenizer: Any
    packs = False  # a micro-batch costs the sum of its examples' sizes, not their number times the largest
    most_tokens: int | None = None  # in a micro-batch by default, however much memory is free
    pads = True  # padding changes no result, so examples of any lengths may share a micro-batch
    schedules_generation = False  # `Scoring.generate` makes its own batches, so it is given more than a micro-batch
    compiles = False  # `engine.compile` takes in the student's blocks too, not only the loss
    tested: ClassVar[tuple[str, ...]] = ()  # attributes that `load` or `check` may turn off; cached with a teacher
    # Why a teacher's rows cannot be cached. None promises that its inputs follow from an example's tokens and details
    # and the frozen encoder's settings, and that batches have `lengths`.
    not_cacheable: ClassVar[str | None] = "this task does not say that an example's inputs are fixed"
    frozen_encoder: FrozenEncoder | None = None
    head_modules: Sequence[str] = ()  # those of the loaded student that train in full under LoRA

    def __init_subclass__(cls) -> None:
        if not isabstract(cls):
            cls.known.insert(0, cls)  # the latest wins, so a user's own can replace ours

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        self.recipe, self.student, self.teacher = recipe, student, teacher

    @classmethod
    @abstractmethod
    def accepts(cls, config: Any) -> bool:
        """Whether this is the task of a model with this transformers configuration."""

    @classmethod
    def takes_teacher(cls, teacher: ModelSource) -> bool:
        return cls.accepts(teacher.config)

    @property
    def training(self) -> bool:
        return self.student.trains

    def derive(self, values: Mapping[str, Any]) -> None:
        """The one way in for keys that follow from the models or the data. `recipe.yaml` records them."""
        self.recipe = self.recipe.updated(values)

    def model_class(self, source: ModelSource) -> Any:
        return self.auto_class

    def load(self, source: ModelSource, dtype: Any) -> Any:
        """The student's or the teacher's model, before any adapter."""
        model = load_model(source, self.model_class(source), dtype)
        speed_up(model)
        return model

    def load_frozen(self, source: ModelSource, dtype: Any) -> Any:
        """With its adapter, for inference."""
        model = self.load(source, dtype)
        if source.adapter:
            model = with_adapter(model, source, trainable=False)
        return model.requires_grad_(False).eval()

    def hook(self, model: Any) -> Hook:
        """How the loss reaches the student's or the teacher's final states and head."""
        return HeadHook(model)

    def loss_weights(self) -> dict[str, float]:
        """The loss terms by name, each with its weight. `loss.terms` adds to them."""
        loss = self.recipe.loss
        optional = {"distill": loss.distill, "hidden": loss.hidden, "balance": loss.balance}
        optional["unlikelihood"] = loss.unlikelihood
        return {"ce": loss.ce} | {name: weight for name, weight in optional.items() if weight}

    def state_layers(self) -> list[tuple[int, int]] | None:
        """The student's and the teacher's layers whose states are compared: [] for the final ones, None for none."""
        return self.recipe.loss.hidden_layers if self.recipe.loss.hidden else None

    def match(self, teacher: ModelSource) -> Match:
        """The teacher's id of each token, and the head columns that both share. None shared: it has no head."""
        widths = [vocabulary_size(source) for source in (self.student, teacher)]
        match = match_vocabularies(self.tokenizer, self.teacher_tokenizer, *widths)
        if getattr(self.student.config, PRUNED_FROM, None):
            return with_first_pieces(match, self.tokenizer, self.teacher_tokenizer, widths[1])
        return match

    @cached_property
    def teacher_match(self) -> Match | None:
        return self.match(self.teacher) if self.teacher else None

    def known_tokens(self) -> np.ndarray:
        """[vocab] bool: the token ids that both models can read. A row with any other is unusable."""
        if self.teacher_match:
            return (self.teacher_match.table >= 0).numpy()
        return np.ones(vocabulary_size(self.student), bool)

    def as_teachers(self, example: Example, match: Match) -> Example:
        """The example in the teacher's tokens, for the teacher to answer by itself."""
        return replace(example, tokens=match.table.numpy()[example.tokens].astype(example.tokens.dtype))

    def open(self, spec: str, key: str, split: str) -> Source:
        return open_source(spec, key, split)

    @abstractmethod
    def fingerprint(self) -> Any:
        """Everything that `encode` depends on, as JSON, with a number to raise when its code changes the result."""

    @abstractmethod
    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        """Each record as examples with at least one target, or as the reason why not. `task` may be ""."""

    def notices(self) -> list[str]:
        """What the user should know about how the records were encoded."""
        return []

    def review(self, splits: Splits) -> None:  # noqa: B027
        """Sees all the sets together, once indexed and again if rows are held out. It may narrow the training set."""

    def hold_out(self, splits: Splits, share: float) -> None:
        splits.hold_out(share)

    @abstractmethod
    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        """`epoch` is None in validation. Any randomness must follow from the seed, the epoch and the example."""

    def check(self, read: Callable[[Batch], Tensor], example: Example) -> None:  # noqa: B027
        """Tests the student, and then the teacher, before the first step. `read` gives its rows [rows, width]."""

    @abstractmethod
    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        """Each of the command's inputs, or each part of one, with its output."""

    def weights_to_save(self, model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The student's weights as its users get them."""
        return weights

    def save(self, folder: Path, notices: set[str]) -> None:
        """Saves the processor beside the model. `notices` are those of the data that it was trained on."""
        self.tokenizer.save_pretrained(folder)

    def direction(self, metric: str) -> int:
        """1 where a lower validation metric is better, -1 where a higher one is."""
        return ({"accuracy": -1} | self.scores).get(metric, 1)

    def limit_length(self, default: int, attribute: str = "max_position_embeddings") -> int:
        """Resolves `data.max_length` against the number of positions that each model has."""
        wanted, limits = self.recipe.data.max_length, [default]
        for source in filter(None, (self.student, self.teacher)):
            limit = getattr(source.config.get_text_config(), attribute, None)
            if limit and limit > 0:
                limits.append(limit)
                if wanted and wanted > limit:
                    raise InputError(f"data.max_length is {wanted}; {source.base} takes {limit}. Lower it.")
        length = wanted or min(limits)
        self.derive({"data.max_length": length})
        return length


class TaskWithEncoder(Task):
    """Leaves the rows to its `encoder`, an object with these three methods."""

    encoder: Any

    def fingerprint(self) -> Any:
        return [self.name, self.encoder.fingerprint()]

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        return self.encoder.encode(records, task)

    def notices(self) -> list[str]:
        return self.encoder.notices()


def vocabulary_size(source: ModelSource) -> int:
    return source.config.get_text_config(decoder=True).vocab_size


def sees_images(config: Any) -> bool:
    """Whether it is a causal language model with a vision tower."""
    listed = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return listed and hasattr(config, "vision_config") and not getattr(config, "is_encoder_decoder", False)


def same_but_for_rounding(fast: Tensor, plain: Tensor, control: Tensor, precision: str) -> bool:
    """For start-up tests. 16 bits round too coarsely for a fixed bound, so `control` shows what a fault would give."""
    off, fault = ((one.float() - plain.float()).norm() for one in (fast, control))
    return bool(off <= (1e-4 * plain.norm() if precision == "fp32" else 0.25 * fault))


def task_class(source: ModelSource, head: str) -> type[Task]:
    kinds = [kind for kind in Task.known if kind.head == head]
    for kind in kinds:
        if kind.accepts(source.config):
            return kind
    raise InputError(
        f"{source.key}.name: {source.base} is a '{source.config.model_type}' model, which is none of the kinds "
        f"that can be trained: {', '.join(sorted(kind.name for kind in kinds))}."
    )


def task_for(recipe: Recipe, student: ModelSource, teacher: ModelSource | None, is_pruned: bool = False) -> Task:
    kind = task_class(student, choose_head(recipe, student, teacher))
    if teacher and not kind.takes_teacher(teacher):
        theirs = task_class(teacher, "language")
        raise InputError(f"teacher.name: a {theirs.name} model cannot teach a {kind.name} model.")
    idle = {pattern for other in Task.known for pattern in other.own_keys} - set(kind.own_keys)
    for key in flatten(recipe.model_dump(exclude_defaults=True)):
        if any(fnmatchcase(key, pattern) for pattern in idle):
            raise InputError(f"{key} does not apply to a {kind.name} model. Remove it.")
    if unknown := [name for name in recipe.data.columns if kind.fields and name not in kind.fields]:
        raise InputError(f"data.columns.{unknown[0]} is no field of {kind.name} rows. Use {', '.join(kind.fields)}.")
    if is_pruned and teacher:
        recipe = _with_pruned_defaults(recipe, kind.pruned_defaults)
    if recipe.model.freeze is None:
        recipe = recipe.updated({"model.freeze": list(kind.frozen)})
    return kind(recipe, student, teacher)


def _with_pruned_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """The loss keys were chosen together, so a recipe that bears on any of them gets none. LoRA has its own."""
    given = {key for key, value in flatten(recipe.model_dump(exclude_unset=True)).items() if value is not None}
    sets_loss = any(key.startswith(("loss.", "model.freeze", "teacher.prompt")) for key in given)
    taken = {
        key: value
        for key, value in defaults.items()
        if key not in given and not recipe.lora and not (sets_loss and key.startswith("loss."))
    }
    if taken:
        log.info("For a pruned student: %s", ", ".join(f"{key}={value}" for key, value in taken.items()))
    return recipe.updated(taken)
