"""Leaves out the rows that ask for it, by a switch or a split, and tells of the other fields that are not read."""

from itertools import islice
from typing import Any

from stillhouse.config.schema import Data
from stillhouse.data.columns import REPLIES, TURNS, renamed, without
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import FIRST_ROWS, Source
from stillhouse.data.switches import name_words, polarity, split_of, turned_off


class Screen:
    """`split` is what the source is for. An encoder that does not say which fields it reads may read any."""

    def __init__(self, source: Source, data: Data, split: str, encoder: Any) -> None:
        self.ignored = {name.strip().lower() for name in data.ignore}
        fields, knows_its_fields = getattr(encoder, "fields", ()), hasattr(encoder, "reads")
        self.reads = encoder.reads if knows_its_fields else fields.__contains__
        self.reads_any = not (knows_its_fields or fields)
        self.settled = {*self.ignored, "task", "difficulty", *(name.strip().lower() for name in data.group_by)}
        first = next((row for row in islice(source.records(), FIRST_ROWS) if isinstance(row, Record)), None)
        self.first_fields = list(first.fields) if first else []
        others = self._others(renamed(first, data.columns).fields) if first else {}
        self.unread = [name for name in others if knows_its_fields and not polarity(name) and name != "labelled"]
        self.split = "train" if split == "train" else self._held_out_split(source, data.columns)
        if assigned := split_of(others):
            self.unread = [name for name in self.unread if name != assigned[0]]

    def apply(self, record: Record, notices: set[str]) -> Record | Problem:
        record = without(record, self.ignored)
        if not (others := self._others(record.fields)):
            return record
        assigned = split_of(others)
        if assigned and self.split and assigned[1] != self.split:
            return _left_out(record, assigned[0], f"its '{assigned[0]}' puts it in the {assigned[1]} split", True)
        if self.reads_any:
            return record
        # Beside a reply, a label may be a verdict on it. Beside anything else, and from `label`, it is a class.
        if record.fields.keys().isdisjoint((*REPLIES, *TURNS)) or "labelled" in record.fields:
            others = {name: value for name, value in others.items() if "label" not in name_words(name)}
        try:
            switch = turned_off(others)
        except UnusableRow as reason:
            return Problem(record.file, record.line, f"{reason}; if it is no weight, name it in data.ignore")
        if switch:
            is_certain = "label" not in name_words(switch)
            return _left_out(
                record, switch, f"its '{switch}' is {others[switch]}, so it is not to be learnt", is_certain
            )
        for name, value in others.items():
            if not polarity(name) and (value is False or value in ("false", "False", "FALSE")):
                notices.add(
                    f"The column '{name}' is not read, so rows in which it is false are used too. If it marks rows to "
                    "leave out, call it 'keep' or 'skip'. If not, name it in data.ignore."
                )
        return record

    def _others(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self.settled and not self.reads(name)}

    def _held_out_split(self, source: Source, columns: dict[str, str]) -> str | None:
        """Of a source that is scored: its validation rows, else its test rows, else all."""
        found = None
        for row in source.records():
            if isinstance(row, Record) and (assigned := split_of(self._others(renamed(row, columns).fields))):
                if assigned[1] == "validation":
                    return "validation"
                found = "test" if assigned[1] == "test" else found
        return found


def _left_out(record: Record, name: str, reason: str, is_certain: bool) -> Problem:
    """A row that may only seem to ask for it counts as unusable, so that many of them stop the run."""
    return Problem(record.file, record.line, f"{reason}; data.ignore={name} keeps such rows", excluded=is_certain)
