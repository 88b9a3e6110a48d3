"""What the heads share: reading rows, holding some out, derived settings, and running the model on examples."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch, moved
from stillhouse.config.loading import flatten
from stillhouse.config.schema import Recipe
from stillhouse.data.columns import INPUTS, renamed
from stillhouse.data.example import Example, group_of
from stillhouse.data.media import MediaSource
from stillhouse.data.readers import plain_text
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import FileSource, Source
from stillhouse.data.splits import Splits, default_share, warn_of_overlap
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models import matmul, unpadded
from stillhouse.models.head import Head
from stillhouse.models.loading import ModelSource
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.saved_head import saved_head, saved_keys
from stillhouse.tasks.base import Task, vocabulary_size
from stillhouse.tasks.heads import cells, predicting
from stillhouse.tasks.heads.choice import NAMES, SAMPLE_ROWS, medium_of
from stillhouse.tasks.heads.columns import LABEL_FIELD, Columns, Table
from stillhouse.tasks.heads.defaults import training_defaults
from stillhouse.tasks.heads.holdout import FEW_ROWS, stratified
from stillhouse.tasks.heads.preprocessors import PREPROCESSORS, Details
from stillhouse.tasks.heads.sources import class_folders, read_lines

log = logging.getLogger(__name__)

REVISION = 1  # of how rows are encoded
DEFAULT_LENGTH = 512
FEW_HELD_OUT = 100  # rows: with fewer, an accuracy is uncertain by about ten points
UNPADDED_TOKENS = 4096  # of a micro-batch; each further one makes a gradient for the whole embedding table
MISTAKES, SHOWN_CHARACTERS = 10, 300
# Keys that are for models that write, or for one kind of head.
IDLE = (
    *("loss.on_policy", "loss.top_k", "loss.hidden_layers", "data.mode", "data.language"),
    *("teacher.prompt", "teacher.url", "teachers"),
)


class HeadTask(Task):
    """An example's details hold its input ("texts", "image" or "audio") and, if the row has one, its "label"."""

    head = ""
    media: ClassVar[tuple[str, ...]] = ("text",)
    head_keys: ClassVar[tuple[str, ...]] = ()  # the `head` keys that apply
    fields: ClassVar[tuple[str, ...]] = (*INPUTS, "text_pair", "label", "probabilities", "task", "difficulty")
    own_keys = ("head.*",)
    kept_keys = ("model.head", "head.*", "data.max_length", "data.max_unusable")
    noted_keys = ("data.columns.*",)
    not_cacheable = None

    keeps_head = True  # the student's checkpoint has the head that is wanted
    metric: str  # the score that matters most

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        self._given = {
            key for key, value in flatten(recipe.model_dump(exclude_unset=True)).items() if value is not None
        }
        self.medium, self.saved = medium_of(student.config), saved_head(student)
        self._refuse_keys()
        if student.random and isinstance(student.config, RnaConfig) and "local_init" not in recipe.model.config:
            student.config.local_init = True
        self.derive({"model.head": self.head})
        if not self.training and self.saved.head != self.head and self.head != "embed":
            raise InputError(
                f"MODEL: {student.base} has no trained {self.head} head. Train one first, or remove model.head."
            )
        self.preprocessor = PREPROCESSORS[self.medium](student)
        self.teacher_preprocessor: Any = PREPROCESSORS[self.medium](teacher) if teacher else None
        self.tokenizer = self.preprocessor.processor if self.medium == "text" else None
        self.teacher_tokenizer = (
            self.teacher_preprocessor.processor if self.tokenizer and self.teacher_preprocessor else None
        )
        if self.medium == "text":
            self._limit_length()
        self.packs = all(map(self._unpads, filter(None, (student, teacher))))
        self._notices: set[str] = set()
        self._reviewed, self.training_sources = False, list[Source]()
        saved = {} if self.training or recipe.data.columns else saved_keys(student)
        self._trained_columns = {key.split(".")[2]: str(saved[key]) for key in saved if key.startswith("data.columns.")}
        self._label_columns = recipe.head.labels  # those that the user named, before any are derived

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return medium_of(config) in cls.media

    @classmethod
    def takes_teacher(cls, teacher: ModelSource) -> bool:
        return True  # `_refuse_keys` can say more exactly why not

    def for_model(self, source: ModelSource) -> "HeadTask":
        """The task with which another trained model, such as the teacher, answers this one's examples."""
        recipe = self.recipe.updated({"teacher": None})
        if source is self.teacher:
            length = getattr(self.teacher_preprocessor, "max_length", None)
            recipe = recipe.updated({"head.pooling": None, "data.max_length": length})
        return type(self)(recipe, replace(source, trains=False), None)

    def _unpads(self, source: ModelSource) -> bool:
        """Outside training, batches are of like lengths anyway."""
        return self.training and self.medium == "text" and not source.attention and unpadded.suits(source.config)

    def speed_up(self, model: Any, source: ModelSource) -> None:
        matmul.speed_up(model)
        if self._unpads(source):
            unpadded.prepare(model)

    def known_tokens(self) -> np.ndarray:
        return np.ones(vocabulary_size(self.student) if self.tokenizer else 1, bool)

    def _refuse_keys(self) -> None:
        recipe, name = self.recipe, NAMES[self.head]
        given = flatten(recipe.model_dump(exclude_defaults=True))
        idle = [key for key in given if key in IDLE or (key.startswith("head.") and key not in self.head_keys)]
        idle += [key for key in given if key.startswith("data.tasks.") and key.endswith((".prompt", ".score"))]
        if idle:
            raise InputError(f"{idle[0]} does not apply to {name}. Remove it.")
        if self.teacher and (
            saved_head(self.teacher).head != self.head or medium_of(self.teacher.config) != self.medium
        ):
            raise InputError(
                f"teacher.name: {self.teacher.base} is not {name} of {self.medium}, so it cannot teach one. Train it "
                f"with model.head={self.head} first, or let it write the labels with `stillhouse label`."
            )

    def default_length(self) -> int:
        return DEFAULT_LENGTH

    def _limit_length(self) -> None:
        """A teacher that takes fewer tokens reads the beginning of a long text."""
        limit, length = self.preprocessor.limit, self.recipe.data.max_length
        if length and length > limit:
            raise InputError(f"data.max_length is {length}; {self.student.base} takes {limit}. Lower it.")
        length = length or min(limit, self.default_length())
        if length <= self.tokenizer.num_special_tokens_to_add(pair=True) + 1:
            raise InputError("data.max_length leaves no room beside the special tokens. Raise it.")
        self.derive({"data.max_length": length})
        for preprocessor in filter(None, (self.preprocessor, self.teacher_preprocessor)):
            preprocessor.max_length = min(length, preprocessor.limit)

    def open(self, spec: str, key: str, split: str) -> Source:
        if folders := class_folders(spec, key, split, self.medium):
            return folders
        source = super().open(spec, key, split)
        self.training_sources += [source] if split == "train" else []
        if self.medium != "text":
            return MediaSource(source, [*INPUTS[self.medium], *self._named_columns.values()])
        if isinstance(source, FileSource):
            files = {path: read_lines if read is plain_text.read else read for path, read in source.files.items()}
            return replace(source, files=files)
        return source

    def reads(self, column: str) -> bool:
        """Any column may be the label, so none is taken for a switch. `notices` names those that are not read."""
        return column != "split"

    def fingerprint(self) -> Any:
        readers = [one.fingerprint() for one in (self.preprocessor, self.teacher_preprocessor) if one]
        return [REVISION, self.head, readers, self.recipe.head.separator, self._label_columns, self._trained_columns]

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        self._notices = set()
        for record, columns in self.with_columns(records, labelled=True):
            try:
                yield from self.examples(record, columns)
            except UnusableRow as reason:
                yield Problem(record.file, record.line, str(reason))

    @property
    def _named_columns(self) -> dict[str, str]:
        return self.recipe.data.columns or self._trained_columns

    def as_in_training(self, record: Record) -> Record:
        """Where a row has a column that `data.columns` named in training, it plays the same part."""
        if "labelled" in record.fields:  # `label` wrote it, under our names
            return record
        named = self._trained_columns.items()
        return renamed(record, {ours: theirs for ours, theirs in named if theirs.strip().lower() in record.fields})

    def with_columns(self, records: Iterable[Record], labelled: bool) -> Iterator[tuple[Record, Columns]]:
        """Each file's columns follow from its first rows, and are found again where new fields or labels begin."""
        for file, of_file in groupby(map(self.as_in_training, records), lambda record: record.file):
            columns, names = Columns(()), set[str]()
            while chunk := list(islice(of_file, SAMPLE_ROWS)):
                table = Table([record.fields for record in chunk], file, self.medium)
                if not names.issuperset(table.names) or not columns.labels:
                    columns = table.columns(self.head, self._label_columns or (), labelled)
                    names.update(table.names)
                if unread := [name for name in columns.unread if name not in self.recipe.data.group_by]:
                    read = ", ".join(self._named_columns.get(name, name) for name in columns.inputs + columns.labels)
                    self._notices.add(f"The columns {read} are read. These are not: {', '.join(unread[:20])}.")
                yield from ((record, columns) for record in chunk)

    def examples(self, record: Record, columns: Columns) -> Iterator[Example | Problem]:
        details = self.preprocessor.read(record, columns.inputs) | self.label(record, columns)
        tokens, size, cut = self.preprocessor.measure(details)
        if cut:
            yield Problem(record.file, record.line, cut, cut=True)
        yield self.example(record, details, tokens, size)

    def example(self, record: Record, details: Details, tokens: np.ndarray, size: int) -> Example:
        """Rows with the same input are one group."""
        content = "\0".join(details["texts"]) if self.medium == "text" else details[self.medium]["digest"]
        group = group_of(" ".join(content.casefold().split()))
        if self.tokenizer and self.teacher_preprocessor:  # the cache knows a teacher's input by the example alone
            details["teacher_length"] = self.teacher_preprocessor.max_length
        return Example(tokens, np.ones(len(tokens), bool), record.file, record.line, group, details, size)

    def label(self, record: Record, columns: Columns) -> Details:
        """A number, unless a head reads something else. Empty for a row without a label."""
        cell = record.fields.get(columns.labels[0]) if columns.labels else None
        return {} if cells.is_empty(cell) else {"label": cells.number(cell)}

    def notices(self) -> list[str]:
        return sorted(self._notices)

    def labels_of(self, examples: Examples) -> list[Any]:
        """Each example's label, or None."""
        return examples.remember("labels", lambda: [example.details.get("label") for example in examples])

    def labelled(self, examples: Examples) -> np.ndarray:
        return np.array([label is not None for label in self.labels_of(examples)], bool)

    def review(self, splits: Splits) -> None:
        if self._reviewed or any(not len(store) for store in splits.stores.values()):  # the caller says why it is empty
            return
        self._reviewed = True
        if self.training:
            splits.train = self._usable(splits.train, "The training data", mixed=bool(self.teacher))
        for name, examples in splits.validation.items():
            splits.validation[name] = self._usable(examples, f"The set '{name}'", mixed=False)
        self.learn_labels(splits)
        if self.training:
            if not self.recipe.data.group_by:
                warn_of_overlap(splits, self.medium)
            self._derive_training(splits)

    def _usable(self, examples: Examples, name: str, mixed: bool) -> Examples:
        """Only a teacher can teach or judge a row without a label. With `mixed`, both kinds are kept."""
        labelled = self.labelled(examples)
        if labelled.all() or mixed or (self.teacher and not labelled.any()):
            return examples
        if not labelled.any():
            columns = ", ".join(examples.stores[0].facts["fields"][:20])
            raise InputError(
                f"{name} has no labels: the rows have {columns}. Name their column with "
                f"data.columns.{LABEL_FIELD.get(self.head, 'label')}=NAME, or set teacher.name."
            )
        first = examples[int(labelled.argmin())]
        remedy = "" if self.teacher else " With teacher.name, a run learns from such rows too."
        log.warning(
            f"{name} has {(~labelled).sum():,} rows without a label, such as {first.file}, line {first.line}. They "
            f"are left out.{remedy}"
        )
        return examples.where(labelled)

    @abstractmethod
    def learn_labels(self, splits: Splits) -> None:
        """Settles what depends on all the labels, such as the classes, and reports what is odd about them."""

    def strata(self, examples: Examples) -> np.ndarray:
        """Each example's class for holding out, or -1 for one that must stay."""
        labelled = self.labelled(examples)
        return np.where(labelled | ~labelled.any(), 0, -1)

    def _derive_training(self, splits: Splits) -> None:
        recipe, strata = self.recipe, self.strata(splits.train)
        config, adapts = self.student.config.get_text_config(), bool(recipe.lora or self.student.adapter)
        width = getattr(config, "hidden_size", None) or 768
        defaults = training_defaults(len(splits.train), self.medium, width, self.student.random, adapts)
        share, sizes = recipe.data.validation_share, np.bincount(strata[strata >= 0])
        if not splits.validation and share is None:
            few = np.median(sizes) <= FEW_ROWS and "best_by" not in recipe.train.model_fields_set
            share = defaults["data.validation_share"] = (
                0.0 if few and not recipe.train.patience else default_share(sizes.sum())
            )
            if not share:
                log.warning(
                    "There are too few labelled rows to hold some out, so nothing shows how good the model is, and its "
                    "last weights are kept. Set data.validation, or data.validation_share."
                )
        judged = next(iter(splits.validation.values()), splits.train)
        if (splits.validation or share) and any(label is not None for label in self.labels_of(judged)):
            defaults["train.best_by"] = self.metric
        if self.packs:
            defaults["train.micro_batch_tokens"] = UNPADDED_TOKENS
        if recipe.train.max_steps:
            del defaults["train.epochs"]
        self.derive({key: value for key, value in defaults.items() if key not in self._given})

    def hold_out(self, splits: Splits, share: float) -> None:
        train, strata = splits.train, self.strata(splits.train)
        if share:
            mixed = train.labelled("task").get("mix", np.zeros(len(train), bool))
            strata = np.where(mixed, -1, np.minimum(strata, 0) if self.recipe.data.group_by else strata)
            held = stratified(train.column("group"), strata, share)
            if not held.any():
                raise InputError(
                    "The training data has too few different rows to hold some out. "
                    "Set data.validation, or data.validation_share=0."
                )
            # A held-out row's copies without a label go to neither side.
            splits.validation, splits.train = {"held_out": train.where(held & (strata >= 0))}, train.where(~held)
            count = len(splits.validation["held_out"])
            log.info(f"{count:,} of {len(train):,} examples are held out for validation")
            if count < FEW_HELD_OUT:
                log.warning(
                    f"Only {count} rows are held out, so their scores are rough: see their intervals. Set "
                    "data.validation, or raise data.validation_share."
                )

    def batch(self, examples: Sequence[Example], targets: Tensor, **extras: Tensor) -> Batch:
        """With one row for each example."""
        rows = torch.arange(len(examples))
        batch = Batch(self.preprocessor(examples), rows, targets, rows, rows, extras=extras)
        batch.ce_mask = torch.tensor([float("label" in example.details) for example in examples])
        batch.lengths = [(1, 1)] * len(examples)
        if self.teacher_preprocessor:
            same = self.teacher_preprocessor.fingerprint() == self.preprocessor.fingerprint()
            own = batch.inputs if same else self.teacher_preprocessor(examples)
            batch.teacher_inputs = dict.fromkeys(batch.inputs) | own
        return batch

    def output(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """What the saved model gives its users."""
        return model(**inputs).logits

    @abstractmethod
    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Any]:
        """Each example's answer, from `output` at the batch's positions."""

    @abstractmethod
    def describe(self, example: Example, answer: Any) -> tuple[str, dict[str, Any]]:
        """The answer as a line of text, and as the fields of a row that `train` reads."""

    @abstractmethod
    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        """Empty for rows without labels."""

    def reference(self, example: Example) -> str:
        """The row's own label as a line of text."""
        label = example.details.get("label")
        return "" if label is None else f"{label:.6g}"

    def answers(self, batch: Batch, hidden: Tensor, head: Head | None) -> list[Any]:
        rows = torch.nn.functional.linear(hidden, head.weight, head.bias) if head else hidden
        return self.answers_from(batch.examples, rows.float().cpu())

    def generate(self, model: Any, examples: Sequence[Example]) -> list[Any]:
        batch = self.collate(examples, None)
        inputs = moved(batch.inputs, model.device)
        return self.answers_from(examples, self.output(model, inputs).flatten(0, -2).float().cpu()[batch.positions])

    def joined(self, examples: Sequence[Example], answers: Sequence[Any]) -> tuple[Example, Any]:
        """A row and its answer, from its parts."""
        return examples[0], answers[0]

    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        return predicting.predict(self, model, inputs)

    def mistakes(self, examples: Sequence[Example], answers: Sequence[Any], ranks: Sequence[float]) -> list[Details]:
        """The examples of the highest rank above 0."""
        worst = [number for number in np.argsort(-np.array(ranks), kind="stable")[:MISTAKES] if ranks[number] > 0]
        return [
            {
                "file": examples[number].file,
                "line": examples[number].line,
                "input": self.shown(examples[number])[:SHOWN_CHARACTERS],
                "reference": self.reference(examples[number])[:SHOWN_CHARACTERS],
                "prediction": self.displayed(examples[number], answers[number])[:SHOWN_CHARACTERS],
            }
            for number in worst
        ]

    def shown(self, example: Example) -> str:
        """The input as text."""
        if self.medium == "text":
            return "\n".join(example.details["texts"])
        return example.details[self.medium].get("path", "embedded in the row")

    def displayed(self, example: Example, answer: Any) -> str:
        """The answer for a person to read."""
        return self.describe(example, answer)[0]

    def save(self, folder: Path, notices: set[str]) -> None:
        self.preprocessor.save(folder)
