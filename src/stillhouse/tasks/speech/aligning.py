"""Divides the transcript of a long recording among its windows, by aligning it with what a model hears in each."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein

from stillhouse.data.records import NeedsMainProcess, UnusableRow
from stillhouse.models.hub import revision_of
from stillhouse.models.loading import ModelSource, explained, weights_digest
from stillhouse.models.mapped import stored_dtype
from stillhouse.tasks.speech.processors import Processors
from stillhouse.tasks.speech.scoring import multilingual
from stillhouse.tasks.speech.subtitles import Cue
from stillhouse.tasks.speech.transcribing import Transcriber

REVISION = 2
BATCH_SIZE = 8
SHORTEST_ANCHOR = 2  # words that agree in a row; a single common word also agrees by chance
MOST_UNHEARD = 12  # letters of the transcript at a cut, beyond those heard there, that may belong to either side
MOST_WRONG = 0.5  # the share of a part's letters; unrelated English texts differ in about three quarters


@dataclass
class Part:
    start: int  # in samples
    length: int
    cues: list[Cue]  # the transcript's words, at the times of those that the model heard
    doubt: str | None  # why its text may not be what is said in it


class Aligner:
    def __init__(self, source: ModelSource, processors: Processors, load: Callable[[], Any]) -> None:
        self.source, self.processors, self._load = source, processors, load
        self._model: Any = None
        self._process = os.getpid()

    def fingerprint(self) -> Any:
        """A model on the hub is known by its commit, so that no weights are fetched before the data is read."""
        source = self.source
        commits = [revision_of(name) for name in (source.base, source.adapter) if name]
        if all(commits) or source.random:
            return [REVISION, source.random, source.quantize, commits]
        if commits[0]:  # an adapter in a folder, on a model from the hub
            with explained(f"{source.key}.name", source.base):
                stored_dtype(source.base)  # downloads the weights
        return [REVISION, weights_digest(source)]

    @torch.no_grad()
    def __call__(
        self, stream: Iterable[np.ndarray], size: int, text: str, language: str, goal: str, timed: bool
    ) -> list[Part]:
        """The parts are at most `size` samples long. If `timed`, each has a cue for each of the model's."""
        if self.source.random:
            raise UnusableRow("a model without weights cannot divide its transcript; give the row `subtitles`")
        if os.getpid() != self._process:  # a forked worker cannot use a GPU, and each would hold a copy of the model
            raise NeedsMainProcess
        self._model = self._model or self._load()
        most = self.source.config.max_target_positions
        hear = Transcriber(self._model, self.processors, language, goal, timed, most, batch_size=BATCH_SIZE)
        windows = list(hear(stream, size))
        heard = [window.cues or [Cue(0.0, window.length / hear.rate, "")] for window in windows]
        texts, unsure = divide(text, [cue.text for cues in heard for cue in cues], hear.space)
        parts, first, divided = [], 0, iter(texts)
        for window, cues in zip(windows, heard, strict=True):
            ours = [replace(cue, text=own) for cue, own in zip(cues, islice(divided, len(cues)), strict=True)]
            doubt = _doubt(ours, cues, bool({first, first + len(cues)} & unsure))
            inner = {number - first for number in unsure}
            parts.append(Part(window.start, window.length, _merged(ours, inner, hear.space), doubt))
            first += len(cues)
        return parts

    def unload(self) -> None:
        self._model = None


def divide(text: str, heard: Sequence[str], space: str) -> tuple[list[str], set[int]]:
    """The piece of `text` for each of `heard`, and the numbers of those whose start is unsure. No word is lost.

    Runs of words that agree are anchors. A cut that falls between two anchors is placed by the letters there.
    """
    words = _units(text, space)
    ours = list(map(_letters, words))
    pieces = [[_letters(word) for word in _units(piece, space)] for piece in heard]
    theirs = [word for piece in pieces for word in piece]
    blocks = Levenshtein.opcodes(ours, theirs).as_matching_blocks()
    anchors = [(0, 0, 0), *((b.a, b.b, b.size) for b in blocks if b.size >= SHORTEST_ANCHOR)]
    anchors.append((len(ours), len(theirs), 0))
    cuts, unsure = [0], set()
    for number, cut in enumerate(accumulate(map(len, pieces[:-1])), 1):
        at = bisect_right(anchors, cut, hi=len(anchors) - 1, key=lambda anchor: anchor[1]) - 1
        if at and anchors[at][1] == cut:  # the words before an anchor may be unheard, so they count too
            at -= 1
        (start, their_start, size), (end, their_end, _) = anchors[at : at + 2]
        if cut < their_start + size:
            cuts.append(start + cut - their_start)
            continue
        start, their_start = start + size, their_start + size
        between, before, after = ours[start:end], "".join(theirs[their_start:cut]), "".join(theirs[cut:their_end])
        cuts.append(max(cuts[-1], start + _cut_by_letters(between, before, after)))
        if sum(map(len, between)) - len(before) - len(after) > MOST_UNHEARD:
            unsure.add(number)
    return [space.join(words[start:end]).strip() for start, end in pairwise([*cuts, len(words)])], unsure


def _units(text: str, space: str) -> list[str]:
    """Words or, in a script without spaces, characters."""
    return text.split() if space else list(text)


def _letters(text: str) -> str:
    return multilingual(text).replace(" ", "")


def _cut_by_letters(words: list[str], before: str, after: str) -> int:
    """How many of the words go with `before`. Punctuation that stands alone stays with the word before it."""
    letters, offsets = "".join(words), [0, *accumulate(map(len, words))]
    place = len(letters) if not after else 0
    for block in Levenshtein.opcodes(letters, before + after) if before and after else ():
        if block.dest_start < len(before) <= block.dest_end:
            place = min(block.src_start + len(before) - block.dest_start, block.src_end)
    above = bisect_left(offsets, place)
    nearest = min(offsets[max(0, above - 1) : above + 1], key=lambda offset: abs(offset - place))
    return bisect_right(offsets, nearest) - 1


def _doubt(ours: list[Cue], heard: list[Cue], has_unsure_end: bool) -> str | None:
    if has_unsure_end:
        return "the model did not hear the words at which it is cut"
    texts = [_letters("".join(cue.text for cue in cues)) for cues in (ours, heard)]
    if (wrong := Levenshtein.normalized_distance(*texts)) > MOST_WRONG:
        return f"the model hears other words there ({wrong:.0%} of the letters differ)"
    return None


def _merged(cues: list[Cue], unsure: set[int], space: str) -> list[Cue]:
    """Without the cues that got no text. One whose start is unsure joins the one before it."""
    kept: list[Cue] = []
    for number, cue in enumerate(cues):
        if kept and number in unsure:
            kept[-1] = Cue(kept[-1].start, cue.end, f"{kept[-1].text}{space}{cue.text}".strip())
        elif cue.text:
            kept.append(cue)
    return kept
