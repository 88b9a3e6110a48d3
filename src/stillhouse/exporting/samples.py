"""The inputs on which an export is compared: the first rows of the run's own data.

Text models also get three built-in prompts, with digits, white space and several scripts, so only they need no data.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from stillhouse.config.loading import load_recipe
from stillhouse.config.schema import Data, Recipe
from stillhouse.data.example import Example
from stillhouse.data.indexing import Indexer, Labels
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source
from stillhouse.data.splits import index_splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask

log = logging.getLogger(__name__)

SAMPLES, ROWS = 8, 64  # examples wanted, and rows read to find them
# A text model is always given these too: scripts, digits and spaces are where tokenizers disagree.
TEXTS = (
    "What is the capital of France?",
    "Translate “né, 猫, привет 🙂” and add 1234567 to 8.90.",
    "Fix this:\n\ndef f(x):\n\treturn  x's  [0]",
)


@dataclass
class Samples:
    """Where the rows are. `spec` is None if there are none."""

    spec: str | None
    task: str = ""
    given: bool = False  # by the user, not found in the run's recipe
    trained_on: Data | None = None  # the run's data keys, if `spec` is its training data
    _read_before: bool = False

    def examples(self, task: Task) -> list[Example]:
        """As this task's processor encodes them."""
        try:
            return self._read(task)
        except InputError as error:
            if self.given:
                raise
            if task.name != "text":
                raise InputError(f"{error}\nName inputs to compare the export on, with --data FILE.") from None
            if self.spec:
                log.warning("The run's data cannot be read, so only built-in prompts are compared. %s", error)
                self.spec = None
            return []

    def to_score(self, task: HeadTask, most: int) -> tuple[list[Example], str]:
        """Rows from all over the data, and what they are. Of training data, those that the run held out."""
        own = task.recipe.data
        data = self.trained_on or Data(validation=self.spec, columns=own.columns, ignore=own.ignore)
        with TemporaryDirectory(prefix="stillhouse-", ignore_cleanup_errors=True) as folder:
            splits = index_splits(data, Indexer(task, task.known_tokens(), data.columns, Path(folder)))
            task.derive({"data.group_by": data.group_by})
            task.hold_out(splits, data.validation_share or 0)
            task.learn_labels(splits)
            found = next(iter(splits.validation.values()), splits.train)
            if (labelled := task.labelled(found)).any():
                found = found.where(labelled)
            rows = [found[int(number)] for number in np.linspace(0, len(found) - 1, min(most, len(found)))]
        if self.trained_on:
            return rows, "held-out rows" if splits.validation else "training rows"
        return rows, "rows" if self.given else "validation rows"

    def _read(self, task: Task) -> list[Example]:
        if self.spec is None:
            raise InputError("This model is in no run's folder, so its data is not known.")
        data = task.recipe.data
        whole = task.open(self.spec, "--data" if self.given else "the run's data", "validation")
        source, self._read_before = _Beginning(whole, " again, as the export reads them" * self._read_before), True
        with TemporaryDirectory(prefix="stillhouse-", ignore_cleanup_errors=True) as folder:
            indexer = Indexer(task, task.known_tokens(), data.columns, Path(folder))
            store = indexer.index(source, Labels(data, self.task))
            if not len(found := Examples.of([store])):
                why = next((f": line {one.line}: {one.reason}" for one in store.problems()), "")
                raise InputError(f"{self.spec} begins with no usable row{why}.")
            return [found[number] for number in range(min(SAMPLES, len(found)))]


def run_of(model: str) -> Recipe | None:
    """The recipe of the run whose `model`, or one of whose `models`, this is."""
    path = Path(model)
    run = path.parent.parent if path.parent.name == "models" else path.parent
    is_run = path.is_dir() and (path.name == "model" or run != path.parent) and (run / "run.json").exists()
    return load_recipe(run / "recipe.yaml") if is_run and (run / "recipe.yaml").exists() else None


def samples_of(run: Recipe | None) -> Samples:
    """The first validation set, else the training data."""
    if run is None:
        return Samples(None)
    data, named = run.data, run.data.validation
    splits = list(named.values()) if isinstance(named, dict) else named if isinstance(named, list) else [named]
    found = [(spec, data.task or "") for spec in splits] + [
        (task.validation, name) for name, task in data.tasks.items()
    ]
    trained_on = None if any(spec for spec, _ in found) else data
    found += [(spec, "") for spec in (data.train if isinstance(data.train, list) else [data.train])]
    found += [(task.train, name) for name, task in data.tasks.items()]
    return next((Samples(spec, task, trained_on=trained_on) for spec, task in found if spec), Samples(None))


@dataclass
class _Beginning:
    whole: Source
    remark: str

    @property
    def name(self) -> str:
        return f"the first rows of {self.whole.name}{self.remark}"

    def fingerprint(self) -> str:
        return ""  # its index is not kept

    def records(self) -> Iterator[Record | Problem]:
        return islice(self.whole.records(), ROWS)
