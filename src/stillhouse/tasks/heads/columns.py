"""Which columns of a table are the input and the label, and which head they call for.

Known names decide first, and then what the cells hold. What can be read in two ways is refused, with the setting.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from stillhouse.data.columns import CLASSES, INPUTS, NUMBERS, PAIRS, RETRIEVAL, SPANS, TAGS, WORDS
from stillhouse.errors import InputError
from stillhouse.tasks.heads import cells

Fields = dict[str, Any]

# A language model's rows. With one of these, `label` is a verdict on the reply and no class.
REPLIES = {"messages", "conversations", "conversation", "completion", "response", "output", "answer", "chosen"}
TRANSCRIPTS = {"text", "sentence", "transcript", "transcription", "subtitles"}
# Pretraining corpora carry such columns beside many others. Alone beside the text, they are labels.
ALSO_METADATA = {"category", "topic", *NUMBERS}
BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|idx|index|uid|uuid)|unnamed: \d+|__.*__|"
    r"split|task|difficulty|description|labelled|probabilities|given_.*"
)
DOT_BRACKET = re.compile(r"[.:()\[\]{}<>]+")
LABEL_FIELD = {"tag": "tags", "pairs": "structure"}  # for `data.columns`; any other head's is "label"
FEW_VALUES = 20  # so many whole numbers may be classes as well as amounts


@dataclass(frozen=True)
class Columns:
    inputs: tuple[str, ...]  # one; a pair; or a query, its passage and perhaps a negative
    labels: tuple[str, ...] = ()  # none, one, or a column of 0 and 1 for each class
    retrieval: bool = False
    unread: tuple[str, ...] = ()


class Table:
    """The first rows of a file."""

    def __init__(self, rows: Sequence[Fields], file: str, medium: str) -> None:
        self.rows, self.file, self.medium = rows, file, medium
        self.names = list(dict.fromkeys(name for row in rows for name in row))
        self.content = [name for name in self.names if not BOOKKEEPING.fullmatch(name)]

    def values(self, name: str) -> list[Any]:
        return [cells.unpacked(row[name]) for row in self.rows if not cells.is_empty(row.get(name))]

    def columns(self, head: str, classes: Sequence[str] = (), labelled: bool = True) -> Columns:
        """`classes` may name a column each. Without `labelled`, only the inputs are looked for."""
        retrieval = self._pair(RETRIEVAL) if head == "embed" and not self._named((*CLASSES, *NUMBERS)) else ()
        inputs = (*retrieval, *self._named(["negative"])) if retrieval else self._inputs(head)
        labels = () if retrieval or not labelled else self._labels(head, inputs, classes)
        unread = [name for name in self.content if name not in (*inputs, *labels)]
        return Columns(inputs, labels, bool(retrieval), () if labels == ("label_text",) else tuple(unread))

    def is_labelled(self) -> bool:
        """Whether rows that a language model could train on, too, are plainly meant for a head."""
        if {*self.names} & (TRANSCRIPTS if self.medium == "audio" else REPLIES):
            return False
        if self._tags():
            return True
        labels = self._named((*CLASSES, *NUMBERS))
        is_alone = len(self.content) <= max(1, len(self._pair(PAIRS))) + 1
        if {*labels} - ALSO_METADATA or (labels and is_alone and self._could_be_label(labels[0], alone=True)):
            return True
        # Such as `utr,rl`: no language model knows either name.
        unknown = self.medium == "text" and len(self.content) == 2 and not self._named(INPUTS["text"])
        return unknown and sum(map(self._could_be_label, self.content)) == 1

    def is_retrieval(self) -> bool:
        return bool(self._pair(RETRIEVAL)) and not {*self.names} & REPLIES

    def possible_labels(self) -> list[str]:
        """Columns that a language model does not read, and that look like labels."""
        if {*self.names} & REPLIES or self.medium != "text":
            return []
        others = [name for name in self.content if name not in INPUTS["text"]]
        named = self._named((*CLASSES, *NUMBERS))
        return named or [name for name in others if len(others) == 1 and self._could_be_label(name)]

    def head(self, embeds: bool) -> str | None:
        """None for rows without labels. With `embeds` the model is an embedding model, and stays one on pairs."""
        if self._tags():
            return "tag"
        if self._pair(RETRIEVAL) and not self._named((*CLASSES, *NUMBERS)):
            return "embed"
        columns = self.columns("auto")
        if not columns.labels:
            return None
        name, values = columns.labels[0], self.values(columns.labels[0])
        # A typing mistake in one cell does not make classes of a column of numbers.
        numbers = [float(value) for value in values if cells.is_number(value)]
        if len(columns.labels) > 1 or len(numbers) <= 0.8 * len(values):
            if sum(bool(re.fullmatch(r"-?\d+,\d+", str(value).strip())) for value in values) > len(values) / 3:
                raise self._two_ways(name, "numbers with a decimal comma, or lists of classes", "write 1.5 for 1,5 and")
            return "classify"
        whole = all(value.is_integer() for value in numbers)
        if whole and name in CLASSES:
            return "classify"
        if embeds and len(columns.inputs) == 2:
            return "embed"
        if whole and {*numbers} <= {0, 1}:
            return "classify"
        if whole and len({*numbers}) <= FEW_VALUES:
            raise self._two_ways(name, "a few whole numbers, which may be classes or amounts", "")
        return "regress"

    def _two_ways(self, name: str, holds: str, first: str) -> InputError:
        numbers = f"{first} set model.head=regress".strip()
        return InputError(
            f"{self.file}: the column '{name}' holds {holds}. For classes, set model.head=classify. For numbers, "
            f"{numbers}."
        )

    def _inputs(self, head: str) -> tuple[str, ...]:
        takes_pairs = self.medium == "text" and head not in ("tag", "pairs")
        if head == "tag" and (words := self._named(WORDS)):
            return (words[0],)
        if takes_pairs and (pair := self._pair(PAIRS) or self._pair(RETRIEVAL)):
            return pair
        named = self._named(INPUTS[self.medium])
        if self.medium in named or len(named) == 1:
            return (named[0],)
        if not named:
            free = [name for name in self.content if name not in (*CLASSES, *NUMBERS, *TAGS, *SPANS)]
            named = [name for name in free if self._is_text(name)]
            named = [name for name in named if not self._could_be_label(name)] or named
        if len(named) == 1:
            return (named[0],)
        if not named:
            raise InputError(
                f"{self.file}: no column holds the {self.medium}. The rows have: {', '.join(self.names[:20])}. "
                f"Name it with data.columns.{self.medium}=NAME."
            )
        also = f" For pairs, add {_setting('text_pair', named[1])}." if takes_pairs else ""
        raise InputError(
            f"{self.file}: the {self.medium} may be in the column {_either(named)}. Say which, as in "
            f"{_setting(self.medium, named[0])}.{also}"
        )

    def _labels(self, head: str, inputs: tuple[str, ...], classes: Sequence[str]) -> tuple[str, ...]:
        others = [name for name in self.content if name not in inputs]
        if head == "classify" and len(classes) > 1 and all(name.lower() in others for name in classes):
            return tuple(name.lower() for name in classes)
        if head == "embed" and len(inputs) == 1:
            return ()
        known = {"tag": (*TAGS, *SPANS), "regress": ("label", *NUMBERS), "embed": ("label", *NUMBERS)}
        known["pairs"] = ("structure",)
        names = known.get(head, (*CLASSES, *NUMBERS))
        named = [name for name in names if name in others]
        if {"label", "label_text"} <= {*named} and all(map(cells.is_number, self.values("label"))):
            return ("label_text",)  # the names of those numbers
        if named and named[0] == names[0]:
            return (named[0],)
        if head == "pairs":
            return ()
        found = named or [name for name in others if head == "tag" or self._could_be_label(name, len(others) == 1)]
        flags = all({str(value).strip() for value in self.values(name)} <= {"0", "1"} for name in found)
        if len(found) > 1 and flags and head in ("auto", "classify"):
            raise InputError(
                f"{self.file}: the columns {', '.join(found)} all hold 0 and 1. To predict them all, set "
                f"model.head=classify head.labels={','.join(found)}. For just one, set {_setting('label', found[0])}."
            )
        if len(found) > 1:
            raise InputError(
                f"{self.file}: the labels may be in the column {_either(found)}. Say which, as in "
                f"{_setting(names[0], found[0])}."
            )
        return tuple(found)

    def _tags(self) -> bool:
        """A list beside a list of words, spans, or an RNA structure."""
        if self._named(WORDS) and self._named(TAGS) and not self._named(("label", "labels")):
            return True
        for name in self._named((*TAGS, *SPANS)):
            items = [item for value in self.values(name) if isinstance(value, list) for item in value]
            if items and (self._named(WORDS) or all(is_span(item) for item in items)):
                return True
        return self.has_structures()

    def has_structures(self) -> bool:
        """Dot-bracket strings. A few cells may be damaged."""
        values = self.values("structure")
        return sum(bool(DOT_BRACKET.match(str(value))) for value in values) > 0.8 * len(values)

    def _named(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name in self.names]

    def _pair(self, pairs: Sequence[tuple[str, str]]) -> tuple[str, ...]:
        return next((pair for pair in pairs if len(self._named(pair)) == 2), ())

    def _is_text(self, name: str) -> bool:
        return any(not isinstance(value, bool) and not cells.is_number(value) for value in self.values(name))

    def _could_be_label(self, name: str, alone: bool = False) -> bool:
        """Numbers, or short names that repeat. With no other column to choose from, they need not repeat."""
        values = [str(value) for value in self.values(name)]
        if not values or not self._is_text(name):
            return bool(values)
        return mean(map(len, values)) <= 60 and (alone or len({*values}) <= 0.7 * len(values))


def is_span(item: Any) -> bool:
    if isinstance(item, dict):
        return any(key.startswith("start") for key in map(str, item))
    return isinstance(item, list | tuple) and len(item) == 3 and isinstance(item[0], int)


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names[:8])


def _setting(field: str, column: str) -> str:
    return f'data.columns.{field}="{column}"' if " " in column else f"data.columns.{field}={column}"
