"""A recipe's training and validation sets: which sources they come from, what is held out, what is unusable."""

import difflib
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.config.schema import Data, Recipe
from stillhouse.data.columns import missing_column, renamed, without
from stillhouse.data.indexing import Indexer, Labels
from stillhouse.data.records import Problem
from stillhouse.data.sources import Source, first_records, is_local
from stillhouse.data.store import Examples, Store
from stillhouse.errors import InputError

log = logging.getLogger(__name__)

LONGER = "Raise data.max_length as far as the model allows, or shorten the rows."
HELD_OUT_SHARE, HELD_OUT_EXAMPLES = 0.05, 1000


@dataclass
class Splits:
    train: Examples
    validation: dict[str, Examples]  # the first picks the best model
    stores: dict[str, Store]  # by recipe key

    @property
    def tasks(self) -> list[str]:
        splits = [self.train, *self.validation.values()]
        return sorted({task for examples in splits for task in examples.labelled("task")})

    def notices(self, training: bool = False) -> set[str]:
        stores = self.train.stores if training else self.stores.values()
        return {notice for store in stores for notice in store.facts["notices"]}

    def problems(self) -> Iterator[Problem]:
        for store in {store.folder: store for store in self.stores.values()}.values():
            yield from store.problems()

    def hold_out(self, share: float) -> None:
        """Moves whole groups from training to validation, in the order of their hashes."""
        if share:
            mixed = self.train.labelled("task").get("mix", np.zeros(len(self.train), bool))
            held = _held(self.train.column("group"), ~mixed, share)
            if (held | mixed).all():
                raise InputError(
                    "The training data has too few different rows to hold some out. "
                    "Set data.validation, or data.validation_share=0."
                )
            self.validation, self.train = {"held_out": self.train.where(held)}, self.train.where(~held)
            log.info(f"{held.sum():,} of {len(held):,} examples are held out for validation")
            if unscored := self.train.labelled("task").keys() - {
                "",
                "mix",
                *self.validation["held_out"].labelled("task"),
            }:
                log.warning(f"No row of the task {min(unscored)} is held out. Name its validation data to score it.")


def _held(groups: np.ndarray, free: np.ndarray, share: float) -> np.ndarray:
    """A mask of whole groups, of about `share` of the `free` examples."""
    total = int(free.sum())
    wanted = max(1, round(share * total))
    # Hashes are spread evenly, so the lowest few are nearly always enough. Sorting all takes 70 bytes an example.
    near = free & (groups <= min(2**64 - 1, 2**64 * (2 * wanted + 100) // max(1, total)))
    hashes, sizes = np.unique(groups[near], return_counts=True)
    if sizes[sizes <= wanted].sum() < wanted:
        near = free.copy()
        hashes, sizes = np.unique(groups[near], return_counts=True)
    small = sizes <= max(wanted, sizes.min())  # one common opening must not take most of the data with it
    chosen = hashes[small][sizes[small].cumsum() - sizes[small] < wanted]
    if 2 * sizes[small].sum() < wanted and 2 * (least := sizes[~small].min()) <= total:
        chosen = np.append(chosen, hashes[sizes == least][:1])  # too much is better than next to nothing
    near[near.copy()] = np.isin(groups[near], chosen)
    return near


def default_share(examples: int) -> float:
    return min(HELD_OUT_SHARE, HELD_OUT_EXAMPLES / max(1, examples))


def with_absolute_data(recipe: Recipe) -> Recipe:
    def absolute(spec: Any) -> Any:
        if isinstance(spec, dict):
            return {name: absolute(one) for name, one in spec.items()}
        if isinstance(spec, list):
            return [absolute(one) for one in spec]
        return os.path.abspath(os.path.expanduser(spec)) if spec and is_local(spec) else spec  # noqa: PTH100, PTH111

    data = recipe.data
    specs = {"data.train": data.train, "data.validation": data.validation, "data.mix": data.mix}
    for name, task in data.tasks.items():
        specs |= {f"data.tasks.{name}.train": task.train, f"data.tasks.{name}.validation": task.validation}
    return recipe.updated(absolute(specs))


def index_splits(data: Data, indexer: Indexer, validation_key: str = "data.validation") -> Splits:
    """`validation_key` is what messages call that data: a command may take it as an argument."""
    specs = data.train if isinstance(data.train, list) else [data.train]
    train = {"data.train" if len(specs) == 1 else f"data.train.{n}": (spec, "") for n, spec in enumerate(specs, 1)}
    train["data.mix"] = (data.mix, "mix")
    train |= {f"data.tasks.{name}.train": (task.train, name) for name, task in data.tasks.items()}
    named = _named(data.validation)
    keys = {name: validation_key if len(named) == 1 else f"{validation_key}.{name}" for name in named}
    validation = {keys[name]: (spec, data.task or "") for name, spec in named.items()}
    of_tasks = {f"data.tasks.{name}.validation": (task.validation, name) for name, task in data.tasks.items()}
    sources = {  # all are opened before any is read, so a mistyped path costs no time
        key: (indexer.encoder.open(spec, key, "train" if key in train else "validation"), task)
        for key, (spec, task) in (train | validation | of_tasks).items()
        if spec
    }
    _check_columns(data, {key: source for key, (source, _) in sources.items()})
    if (check := getattr(indexer.encoder, "check_columns", None)) and not indexer.resumed:
        for key in (key for key in train if key in sources):
            for record in islice(first_records(sources[key][0]), 1):
                mapped = renamed(record, data.columns)
                check(without(mapped, data.ignore), key)
    stores = {
        key: indexer.index(source, Labels(data, task, "train" if key in train else "validation"))
        for key, (source, task) in sources.items()
    }
    splits = {name: Examples.of([stores[key]]) for name, key in keys.items()}
    if task_stores := [stores[key] for key in of_tasks if key in stores]:
        splits["tasks"] = Examples.of(task_stores)
    found = Splits(Examples.of([stores[key] for key in train if key in stores]), splits, stores)
    if data.group_by and found.train:
        _check_groups(found, " or ".join(data.group_by))
    return found


def _check_columns(data: Data, sources: dict[str, Source]) -> None:
    """One set may have other columns than the rest, but a mapping that fits none is a mistake."""
    first = None
    for source in sources.values() if data.columns else ():
        for record in first_records(source):
            if not missing_column(record.fields, data.columns):
                return
            first = first or record
    if first and (ours := missing_column(first.fields, data.columns)):
        close = difflib.get_close_matches(data.columns[ours].lower(), first.fields, n=1)
        raise InputError(
            f"data.columns.{ours}: the rows have no column '{data.columns[ours]}'. "
            + (f"Did you mean '{close[0]}'? " if close else "")
            + f"The first of {first.file} has: {', '.join(list(first.fields)[:20])}."
        )


def _check_groups(splits: Splits, field: str) -> None:
    if not any(store.facts["grouped"] for store in splits.train.stores):
        raise InputError(f"data.group_by: no training row has the field {field}. Check its spelling.")
    for key, store in splits.stores.items():
        if (
            key != "data.mix"
            and (lacking := store.facts["rows"] - store.facts["unusable"] - store.facts["grouped"]) > 0
        ):
            log.warning(f"{key}: {lacking:,} rows have no {field}, so they are grouped by their content.")
    warn_of_overlap(splits, field)


def warn_of_overlap(splits: Splits, field: str) -> None:
    for name, examples in splits.validation.items():
        if len(both := examples.where(np.isin(examples.column("group"), splits.train.column("group")))):
            log.warning(
                f"{len(both):,} examples of '{name}' share their {field} with training rows, so its scores will "
                f"flatter the model. The first is {both[0].file}, line {both[0].line}."
            )


def check_usable(splits: Splits, max_unusable: float, listed_in: Path | None) -> None:
    """Says what was skipped or cut, and stops if that is too much."""
    for notice in sorted(splits.notices()):
        log.warning(notice)
    for key, store in splits.stores.items():
        rows, unusable = store.facts["rows"], store.facts["unusable"]
        excluded = store.facts.get("excluded", 0)
        if unread := store.facts.get("unread"):
            log.info(f"{key}: these columns are not read: {', '.join(unread[:20])}")
        if unusable:
            common = _commonest(store, cut=False)
            state = "left out" if excluded == unusable else "unusable"
            message = f"{key}: {unusable:,} of {rows:,} rows are {state}{_listing(common, 'skipped', listed_in)}"
            too_long = "data.max_length" in common[0].reason
            if not len(store):
                remedy = LONGER if too_long else "Fix the rows or the settings named above."
                raise InputError(f"{message}\nNo row is left. {remedy}")
            if unusable - excluded > max_unusable * (rows - excluded):
                remedy = LONGER if too_long else "Fix them, or raise data.max_unusable."
                raise InputError(f"{message}\nThat is over {max_unusable:.0%}. {remedy}")
            log.warning(message)
        elif not len(store):
            raise InputError(f"{key}: {store.facts['name']} has no rows. Name a file with data in it.")
        if store.facts["cut"]:
            listing = _listing(_commonest(store, cut=True), "cut", listed_in)
            log.warning(f"{key}: {store.facts['cut']:,} of {rows:,} rows were cut{listing}")


def _commonest(store: Store, cut: bool) -> list[Problem]:
    """The first row for each of the commonest reasons."""
    first: dict[str, Problem] = {}
    counts: Counter[str] = Counter()
    for problem in islice((problem for problem in store.problems() if problem.cut == cut), 10_000):
        kind = "".join(character for character in problem.reason if not character.isdigit())
        first.setdefault(kind, problem)
        counts[kind] += 1
    return [first[kind] for kind, _ in counts.most_common(3)]


def _listing(shown: list[Problem], name: str, listed_in: Path | None) -> str:
    where = f" (all are in {listed_in / name}.jsonl)" if listed_in else ""
    return f"{where}, such as" + "".join(f"\n  {row.file}, line {row.line}: {row.reason}" for row in shown)


def _named(validation: str | list[str] | dict[str, str] | None) -> dict[str, str]:
    if isinstance(validation, dict):
        return validation
    if isinstance(validation, list):
        stems = [Path(spec).name.split(".")[0] for spec in validation]
        unique = len(set(stems)) == len(stems)
        return {stems[n] if unique else f"{stems[n]}-{n + 1}": spec for n, spec in enumerate(validation)}
    return {"validation": validation} if validation else {}
