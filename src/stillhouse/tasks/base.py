"""What a modality provides: the model class, records to examples, collation with its shift, and the task's metric."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.config.loading import flatten
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source, open_source
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource, load_model
from stillhouse.models.matmul import speed_up
from stillhouse.models.vocabulary import Match, match_vocabularies
from stillhouse.tasks.frozen_encoder import FrozenEncoder


class Task(ABC):
    """Subclass it to add one. Its constructor loads no weights, and fills in the recipe's keys that it derives."""

    known: ClassVar[list[type["Task"]]] = []

    name: ClassVar[str]
    auto_class: ClassVar[Any]
    peft_task: ClassVar[str | None] = None
    fields: ClassVar[tuple[str, ...]] = ()  # the fields that `data.columns` may name; empty: any
    frozen: ClassVar[tuple[str, ...]] = ()  # the default of `model.freeze`
    own_keys: ClassVar[tuple[str, ...]] = ()  # recipe keys that not every modality reads; the others refuse them
    kept_keys: ClassVar[tuple[str, ...]] = ()  # recipe keys saved with the model, for `eval` and `predict`
    scores: ClassVar[dict[str, int]] = {}  # figures of `score` that can pick the best model; -1: higher is better

    tokenizer: Any
    teacher_tokenizer: Any
    packs = False  # a pass costs the sum of its examples' sizes, not their number times the largest
    tested: ClassVar[tuple[str, ...]] = ()  # attributes that `load` or `check` may turn off; cached with a teacher
    # Why a teacher's rows cannot be cached. None promises that its inputs follow from an example's tokens and details
    # and the tower's settings, and that batches have `extents`.
    not_cacheable: ClassVar[str | None] = "this modality does not say that an example's inputs are fixed"
    frozen_encoder: FrozenEncoder | None = None

    def __init_subclass__(cls) -> None:
        cls.known.insert(0, cls)  # the latest wins, so a user's own can replace ours

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        self.recipe, self.student, self.teacher = recipe, student, teacher

    @classmethod
    @abstractmethod
    def accepts(cls, config: Any) -> bool:
        """Whether this is the modality of a model with this transformers configuration."""

    def load(self, source: ModelSource, dtype: Any) -> Any:
        """The student's or the teacher's model, before any adapter."""
        model = load_model(source, self.auto_class, dtype)
        speed_up(model)
        return model

    def match(self, teacher: ModelSource) -> Match:
        """The teacher's id of each token, and the head columns that both share. None shared: it has no head."""
        widths = [source.config.get_text_config(decoder=True).vocab_size for source in (self.student, teacher)]
        return match_vocabularies(self.tokenizer, self.teacher_tokenizer, *widths)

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

    @abstractmethod
    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        """`epoch` is None in validation. Any randomness must follow from the seed, the epoch and the example."""

    def check(self, read: Callable[[Batch], list[Tensor]], example: Example) -> None:  # noqa: B027
        """Tests the loaded models before the first step. `read` gives each model's supervised rows [rows, width]."""

    def baselines(self, examples: Iterable[Example]) -> dict[str, float]:
        """Figures for a validation row that need no model: what a trivial guess would score."""
        return {}

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        """The model's answer to each example, for `score`. Only called if the modality has `scores`."""
        raise NotImplementedError

    def sample(self, model: Any, examples: Sequence[Example], seeds: Sequence[Any]) -> list[Example]:
        """For on-policy distillation: each example with a reply that the model draws, and "sampled" in its details."""
        raise NotImplementedError

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        """Figures for a validation row."""
        raise NotImplementedError

    @abstractmethod
    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        """Each of the command's inputs, or each part of one, with its output."""

    def save(self, folder: Path, notices: set[str]) -> None:
        """Saves the processor beside the model. `notices` are those of the data that it was trained on."""
        self.tokenizer.save_pretrained(folder)

    def direction(self, figure: str) -> int:
        """1 where a lower validation figure is better, -1 where a higher one is."""
        return ({"accuracy": -1} | self.scores).get(figure, 1)

    def limit_length(self, default: int, attribute: str = "max_position_embeddings") -> int:
        """Resolves `data.max_length` against the number of positions that each model has."""
        data, limits = self.recipe.data, [default]
        for source in filter(None, (self.student, self.teacher)):
            limit = getattr(source.config.get_text_config(), attribute, None)
            if limit and limit > 0:
                limits.append(limit)
                if data.max_length and data.max_length > limit:
                    raise InputError(f"data.max_length is {data.max_length}; {source.base} takes {limit}. Lower it.")
        data.max_length = data.max_length or min(limits)
        return data.max_length


def same_but_for_rounding(fast: Tensor, plain: Tensor, control: Tensor, precision: str) -> bool:
    """For start-up tests. 16 bits round too coarsely for a fixed bound, so `control` shows what a fault would give."""
    off, fault = ((one.float() - plain.float()).norm() for one in (fast, control))
    return bool(off <= (1e-4 * plain.norm() if precision == "fp32" else 0.25 * fault))


def task_for(recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> Task:
    def kind_of(source: ModelSource) -> type[Task]:
        for kind in Task.known:
            if kind.accepts(source.config):
                return kind
        raise InputError(
            f"{source.key}.name: {source.base} is a '{source.config.model_type}' model, which is none of the kinds "
            f"that can be trained: {', '.join(sorted(kind.name for kind in Task.known))}."
        )

    kind = kind_of(student)
    if teacher and kind_of(teacher) is not kind:
        raise InputError(f"teacher.name: a {kind_of(teacher).name} model cannot teach a {kind.name} model.")
    idle = {pattern for other in Task.known for pattern in other.own_keys} - set(kind.own_keys)
    for key in flatten(recipe.model_dump(exclude_defaults=True)):
        if any(fnmatchcase(key, pattern) for pattern in idle):
            raise InputError(f"{key} does not apply to a {kind.name} model. Remove it.")
    if unknown := [name for name in recipe.data.columns if kind.fields and name not in kind.fields]:
        raise InputError(f"data.columns.{unknown[0]} is no field of {kind.name} rows. Use {', '.join(kind.fields)}.")
    if recipe.model.freeze is None:
        recipe.model.freeze = list(kind.frozen)
    return kind(recipe, student, teacher)
