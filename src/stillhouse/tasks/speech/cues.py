"""Cuts long recordings at their cues, and joins cues that follow each other into clips that fill the model's window."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stillhouse.data import media
from stillhouse.data.columns import CUES, TRANSCRIPTS, is_filled
from stillhouse.data.readers.json_rows import parse_cell
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import WrappedSource
from stillhouse.tasks.speech import subtitles
from stillhouse.tasks.speech.segments import is_time_field, segment_of

MAX_GAP = 2.0  # seconds between cues that are joined; a longer gap may hold speech that no cue has
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
JOINED = "joined cues"  # a field: the start, end and text of each cue in a clip, in seconds from its start
OWN = ("id", "text", "offset", "duration", JOINED)  # the fields in which cues that are joined may differ

Rows = Iterator[Record | Problem]


@dataclass(frozen=True)
class CuedSource(WrappedSource):
    """A row with cues becomes a row for each, unless it fits the window and has a transcript of its own."""

    window: float  # seconds
    joins: bool

    def fingerprint(self) -> str:
        return self.rows.fingerprint() + " joined" * self.joins

    def records(self) -> Rows:
        rows = (cue for row in self.rows.records() for cue in (self._cut(row) if isinstance(row, Record) else [row]))
        return self._joined(rows) if self.joins else rows

    def _cut(self, record: Record) -> list[Record | Problem]:
        fields = record.fields
        if not (name := next((name for name in CUES if is_filled(fields.get(name))), None)):
            return [record]
        has_text = any(is_filled(fields.get(text)) for text in TRANSCRIPTS)
        try:
            cues = _cues(fields[name], name, record.file)
            if segment_of(fields) != (0.0, None):
                raise UnusableRow(f"it has both times of its own and '{name}'; keep one")
        except UnusableRow as reason:
            return [record if has_text else Problem(record.file, record.line, str(reason))]
        ends = [cue["offset"] + cue["duration"] for cue in cues if isinstance(cue, dict)]
        if not cues or (has_text and max(ends, default=0) <= self.window):
            return [record]
        rest = {key: value for key, value in fields.items() if key not in TRANSCRIPTS and not is_time_field(key)}
        rest |= {} if isinstance(fields[name], str) else {name: None}  # a file's name stays, so that its changes count
        return [
            replace(record, fields=rest | cue)
            if isinstance(cue, dict)
            else Problem(record.file, record.line, f"cue {number}: {cue}")
            for number, cue in enumerate(cues, 1)
        ]

    def _joined(self, rows: Rows) -> Rows:
        held: Record | None = None
        for row in rows:
            if held and isinstance(row, Record) and (both := self._both(held, row)):
                held = both
                continue
            yield from [held] if held else []
            held = row if isinstance(row, Record) else None
            yield from [] if held else [row]
        yield from [held] if held else []

    def _both(self, first: Record, second: Record) -> Record | None:
        ours, theirs = (
            {name: value for name, value in row.fields.items() if name not in OWN} for row in (first, second)
        )
        texts = [row.fields.get("text") for row in (first, second)]
        if (
            first.file != second.file
            or ours != theirs
            or not all(isinstance(one, str) and one.strip() for one in texts)
        ):
            return None
        try:
            start, length, later, more = (float(row.fields[name]) for row in (first, second) for name in OWN[2:4])
        except (KeyError, TypeError, ValueError):
            return None
        if not (
            min(length, more) > 0 and -1e-3 <= later - start - length <= MAX_GAP and later + more - start <= self.window
        ):
            return None
        before, after = (str(text).strip() for text in texts)
        is_unspaced = all(unicodedata.name(letter, "").startswith(UNSPACED) for letter in (before[-1], after[0]))
        text = before + " " * (not is_unspaced) + after
        end = round(later + more - start, 6)
        cues = [*first.fields.get(JOINED, [(0.0, length, before)]), (max(length, later - start), end, after)]
        return replace(first, fields=first.fields | {"text": text, "duration": end, JOINED: cues})


class Scored(Record):
    """A row of a set that is scored. A long recording then counts whole, so none of its parts may be left out."""


class ScoredSource(WrappedSource):
    def records(self) -> Rows:
        for row in self.rows.records():
            yield Scored(row.file, row.line, row.fields, row.continues) if isinstance(row, Record) else row


def _cues(cell: Any, name: str, manifest: str) -> list[dict[str, Any] | str]:
    """Each cue's fields, or why it is unusable. The cell names subtitles, or is a list as Whisper writes it."""
    if isinstance(cell, str) and cell.strip().lower().endswith(subtitles.SUFFIXES):
        return subtitles.cues_of(Path(str(media.find(cell, manifest))))
    listed = parse_cell(cell, name) if isinstance(cell, str) else cell
    if not isinstance(listed, list) or not all(isinstance(cue, dict) and "text" in cue for cue in listed):
        raise UnusableRow(f"'{name}' is neither a subtitle file nor a list of objects with start, end and text")
    return list(map(_listed_cue, listed))


def _listed_cue(cue: dict[str, Any]) -> dict[str, Any] | str:
    times = cue.get("timestamp")  # transformers' pipeline gives a pair
    try:
        offset, duration = segment_of(
            dict(zip(("start", "end"), times, strict=False)) if isinstance(times, list) else cue
        )
    except UnusableRow as reason:
        return str(reason)
    return {"text": cue["text"], "offset": offset, "duration": duration} if duration else "it has no start and end"
