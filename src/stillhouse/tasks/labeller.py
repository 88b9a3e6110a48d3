"""What a task provides for `label`: rows to questions, the model's answers, and those as training rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import jiwer

from stillhouse.config.schema import Recipe
from stillhouse.data.media import Media
from stillhouse.data.records import Record
from stillhouse.data.sources import Source
from stillhouse.data.words import words
from stillhouse.errors import InputError
from stillhouse.tasks.base import Task
from stillhouse.tasks.label_options import LabelOptions

Fields = dict[str, Any]
RETRY_TEMPERATURE = 1.0  # of a question that has a seed
SPLIT_BY_KEY = {"--test": "test", "data.validation": "validation"}  # which files of a folder are meant


@dataclass
class Question:
    """Fields are JSON, but for media: a `Path` or `bytes`, at any depth."""

    record: Record
    asked: Fields  # all that the answer depends on
    rest: Fields  # the row's other fields, which are passed on
    reference: str | None = None
    size: int = 0  # questions of like size share a batch
    seed: int | None = None  # with one, the answer is sampled; without, it is greedy
    reference_calls: list[Fields] = field(default_factory=list)  # the tools that the reference calls


@dataclass
class Label:
    text: str = ""
    confidence: float | None = 0.0  # the geometric mean of its tokens' probabilities; a server may not give them
    ended: bool = False
    fields: Fields = field(default_factory=dict)  # what else was found out for the row, as JSON
    problem: str = ""  # why there is no text


class QuestionReader(ABC):
    """The part of labelling that needs no model."""

    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files that are an input each

    def __init__(self, recipe: Recipe, options: LabelOptions) -> None:
        self.recipe = recipe
        self.notices: set[str] = set()
        self.take(options)

    def take(self, options: LabelOptions) -> None:
        self.options = options

    @abstractmethod
    def open(self, spec: str, key: str) -> Source: ...

    def is_corpus(self, folder: Path) -> bool:
        """Whether the folder has a layout of its own, and so is more than the files in it."""
        return False

    @abstractmethod
    def fields_of(self, line: str) -> Fields:
        """The row that a file's path, or a line of a text file, stands for."""

    @abstractmethod
    def questions(self, record: Record) -> list[Question]:
        """Decodes nothing, as it also runs for the rows that are answered already. Raises UnusableRow."""

    @abstractmethod
    def row(self, question: Question, label: Label) -> Fields:
        """The fields that `train` reads."""

    def errors(self, question: Question, labels: Sequence[Label]) -> tuple[int, int]:
        """The word errors against the question's reference, and the words in that."""
        said = [word for label in labels for word in words(label.text)]
        found = jiwer.process_words(" ".join(words(question.reference or "")), " ".join(said))
        wrong = found.substitutions + found.deletions
        return wrong + found.insertions, wrong + found.hits


class Labeller(QuestionReader):
    """Subclass it in the task's `labelling` module."""

    known: ClassVar[dict[str, type["Labeller"]]] = {}

    name: ClassVar[str]  # the task's
    batch_size: ClassVar[int]
    takes: ClassVar[tuple[str, ...]] = ()  # the flags of `LabelOptions.given` that it can follow

    def __init_subclass__(cls) -> None:
        cls.known[cls.name] = cls

    def __init__(self, task: Any, options: LabelOptions) -> None:
        self.task = task
        super().__init__(task.recipe, options)

    def take(self, options: LabelOptions) -> None:
        if idle := [flag for flag in options.given() if flag not in self.takes]:
            raise InputError(f"{idle[0]} does not apply to a {self.task.name} model. Remove it.")
        super().take(options)

    def open(self, spec: str, key: str) -> Source:
        return self.task.open(spec, key, SPLIT_BY_KEY.get(key, "train"))

    def batch_size_for(self, model: Any) -> int:
        return self.batch_size

    @abstractmethod
    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        """Each question's labels. An input that is too long for one example gives several."""

    def answer_all(
        self, model: Any, questions: Sequence[Question], batch_size: int
    ) -> Iterator[dict[int, list[Label]]]:
        """The labels by their questions' numbers, as they are finished. Questions of like size go together."""
        order = sorted(range(len(questions)), key=lambda number: -questions[number].size)
        for start in range(0, len(order), batch_size):
            numbers = order[start : start + batch_size]
            yield dict(zip(numbers, self.answer(model, [questions[n] for n in numbers], batch_size), strict=True))


def labeller_for(task: Task, options: LabelOptions) -> Labeller:
    module = f"{type(task).__module__.rpartition('.')[0]}.labelling"
    if module.startswith(f"{__package__}.") and find_spec(module):
        import_module(module)
    if task.name not in Labeller.known:
        raise InputError(
            f"MODEL: {task.student.base} is a {task.name} model, which writes no answers. To learn from it, "
            "name it as teacher.name in `train`."
        )
    return Labeller.known[task.name](task, options)


def with_media(value: Any, change: Callable[[Media], Any]) -> Any:
    """A copy of the fields, with each of their media changed."""
    if isinstance(value, dict):
        return {name: with_media(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [with_media(item, change) for item in value]
    return change(value) if isinstance(value, Path | bytes) else value
