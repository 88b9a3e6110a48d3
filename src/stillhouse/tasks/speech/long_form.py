"""Trains a share of the rows as Whisper's long-form decoding meets them: a full window, timestamps, previous text.

Timestamps around one short clip would teach that a window ends after its first cue, and the rest of each 30 seconds
would then be skipped. So the row's window is filled with the clips that follow it, as in Timmel et al. 2024. As in
Whisper's own training (Radford et al. 2022), a cue that the window's end cuts gets its start time alone.

A row has the same form in every epoch, so the teacher's and the encoder's caches hold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.tasks.speech.cues import MAX_GAP
from stillhouse.tasks.speech.encoding import stretches
from stillhouse.tasks.speech.prompts import TICK, Prompts, has_spaces

MOST_CLIPS = 8  # in a window; sixty spoken digits in one row would outweigh all the rows without timestamps
SEARCHED = 64  # rows on either side, for clips of the same task and language
ENDS_EARLY = 0.2  # the share of windows that are not filled, as the last of a recording is not

Timed = tuple[int, int, list[int]]  # a cue's start and end in samples, and its tokens


@dataclass
class LongForm:
    rows: Examples  # for training only: none that is held out may get into a window
    recipe: Recipe
    prompts: Prompts
    rate: int
    window: int  # in samples

    def __call__(self, position: int) -> Example:
        row, speech = self.rows[position], self.recipe.speech
        draw = np.random.default_rng([self.recipe.train.seed, int(self.rows.numbers[position])])
        if draw.random() >= (speech.timestamps or 0) or not row.details["text"]:
            return row
        count = int(draw.integers(1, 4)) if draw.random() < ENDS_EARLY else MOST_CLIPS
        start = self.prompts(row.details["language"], row.details["goal"], timed=True)
        room = (self.recipe.data.max_length or 0) - len(start) - 1
        audio, targets, texts = self._filled([row, *islice(self._neighbours(position, 1), count - 1)], room)
        if not targets:
            return row
        previous = []
        if draw.random() < speech.previous_text:
            earlier = list(islice(self._neighbours(position, -1), int(draw.integers(1, MOST_CLIPS + 1))))
            previous = self._previous(earlier[::-1], room - len(targets))
        tokens = np.array([*previous, *start, *targets, self.prompts.end], np.int32)
        text = (" " * has_spaces(row.details["language"], row.details["goal"])).join(filter(None, texts))
        details = row.details | {"text": text, "samples": sum(one["samples"] for one in audio), "stretches": audio}
        supervised, size = np.arange(len(tokens)) > len(previous), row.size - len(row.tokens) + len(tokens)
        return replace(row, tokens=tokens, supervised=supervised, details=details, size=size)

    def _neighbours(self, position: int, direction: int) -> Iterator[Example]:
        """The nearest first."""
        kind = _kind(self.rows[position])
        for other in range(position + direction, position + direction * (SEARCHED + 1), direction):
            if 0 <= other < len(self.rows) and _kind(row := self.rows[other]) == kind:
                yield row

    def _filled(self, rows: list[Example], room: int) -> tuple[list[dict[str, Any]], list[int], list[str]]:
        """The window's stretches of audio, its targets in at most `room` tokens, and the texts of its whole clips."""
        audio: list[dict[str, Any]] = []
        targets: list[int] = []
        texts, length = [], 0
        for row in rows:
            [stretch] = stretches(row)
            gap = self._gap(audio[-1], stretch) if audio else None
            begins = length + (gap or 0)
            cues = [(begins + start, begins + end, words) for start, end, words in self._cues(row)]
            whole = [cue for cue in cues if cue[1] <= self.window]
            opened = [self._timestamp(start) for start, end, _ in cues if start < self.window < end]
            tokens = self._timed(whole) + opened[:1]
            if len(targets) + len(tokens) > room:
                break
            added = min((gap or 0) + stretch["samples"], self.window - length)
            if gap is None:
                audio.append(stretch | {"samples": added})
            else:
                audio[-1]["samples"] += added
            targets += tokens
            texts += [row.details["text"]] * (len(whole) == len(cues))
            if (length := length + added) == self.window:
                break
        return audio, targets, texts

    def _gap(self, before: dict[str, Any], after: dict[str, Any]) -> int | None:
        """The samples between two clips that follow each other in one recording. That pause is then kept."""
        if (before["audio"], before.get("channel")) != (after["audio"], after.get("channel")):
            return None
        gap = round((after["offset"] - before["offset"]) * self.rate) - before["samples"]
        return gap if 0 <= gap <= MAX_GAP * self.rate else None

    def _previous(self, rows: list[Example], room: int) -> list[int]:
        """As the runtimes give it: the last cues of earlier windows with their timestamps, in half the positions."""
        cues: list[Timed] = []
        length = 0
        for row in rows:
            length *= length + row.details["samples"] <= self.window
            cues += [(length + start, length + end, words) for start, end, words in self._cues(row)]
            length += row.details["samples"]
        most = min(room, (self.recipe.data.max_length or 0) // 2) - 1
        tokens = self._timed(cues)[-most:] if most > 0 else []
        return [self.prompts.previous, *tokens] if tokens and self.prompts.previous is not None else []

    def _cues(self, row: Example) -> list[Timed]:
        """Those that the row was made of, or else all of it as one."""
        details = row.details
        words = iter(row.tokens[len(self.prompts(details["language"], details["goal"])) : -1].tolist())
        cues = details.get("cues") or [(0, details["samples"], len(row.tokens))]
        return [(start, end, own) for start, end, count in cues if (own := list(islice(words, count)))]

    def _timed(self, cues: list[Timed]) -> list[int]:
        return [token for start, end, words in cues for token in (self._timestamp(start), *words, self._timestamp(end))]

    def _timestamp(self, sample: int) -> int:
        return self.prompts.timestamps[round(sample / self.rate / TICK)]


@dataclass
class LongFormExamples(Examples):
    """The training set, with some of its examples in their long form."""

    form: LongForm
    positions: np.ndarray  # among the form's rows

    @classmethod
    def of_form(cls, form: LongForm) -> "LongFormExamples":
        return cls(form.rows.stores, form.rows.numbers, form, np.arange(len(form.rows)))

    def __getitem__(self, position: int) -> Example:
        return self.form(int(self.positions[position]))

    def where(self, keep: np.ndarray) -> "LongFormExamples":
        return replace(self, numbers=self.numbers[keep], positions=self.positions[keep])


def _kind(row: Example) -> tuple[str, ...]:
    return row.task, row.difficulty, row.details["language"], row.details["goal"]
