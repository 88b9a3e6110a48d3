"""A recording of any length, cut at pauses into windows, and each window's text or timed cues."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from stillhouse.tasks.speech.audio import windows
from stillhouse.tasks.speech.decoding import detect_languages, listen, transcribe
from stillhouse.tasks.speech.features import log_mel
from stillhouse.tasks.speech.processors import Processors
from stillhouse.tasks.speech.prompts import TICK, has_spaces
from stillhouse.tasks.speech.subtitles import Cue

SILENCE = 1e-4  # a few steps of 16-bit audio; Whisper invents words for silence
SHORTEST_REST = 0.5  # seconds; less than this holds no word, and the model would invent one


@dataclass
class Window:
    start: int  # in samples
    length: int
    cues: list[Cue]  # in seconds from the window's start; without timestamps, one for all of it


@dataclass
class Transcriber:
    model: Any
    processors: Processors
    language: str | None  # None: that of the first window with sound
    goal: str
    timed: bool
    max_new_tokens: int  # for each window
    beams: int = 1
    batch_size: int = 1
    cut_off: int = 0  # how many windows needed more tokens

    @property
    def rate(self) -> int:
        return self.processors.extractor.sampling_rate

    @property
    def space(self) -> str:
        return " " * has_spaces(self.language, self.goal)

    def __call__(self, stream: Iterable[np.ndarray], size: int) -> Iterator[Window]:
        """Windows of at most `size` samples. Only one batch of them is in memory."""
        clips, start = windows(stream, size, self.rate), 0
        while batch := list(islice(clips, self.batch_size)):
            for clip, cues in zip(batch, self._cues(batch), strict=True):
                yield Window(start, len(clip), cues)
                start += len(clip)

    def _cues(self, clips: Sequence[np.ndarray]) -> list[list[Cue]]:
        found: list[list[Cue]] = [[] for _ in clips]
        starts = dict.fromkeys(range(len(clips)), 0.0)  # of what is left to transcribe of each clip
        while True:
            rests = {n: clips[n][round(start * self.rate) :] for n, start in starts.items()}
            if not (rests := {n: rest for n, rest in rests.items() if np.abs(rest).max() >= SILENCE}):
                return found
            offsets, starts = starts, {}
            for (n, rest), tokens in zip(rests.items(), self._tokens(list(rests.values())), strict=True):
                cues, is_done = self._parsed(tokens, len(rest) / self.rate)
                found[n] += [cue.shifted(offsets[n]) for cue in cues]
                if not is_done:
                    starts[n] = found[n][-1].end

    def _tokens(self, clips: Sequence[np.ndarray]) -> list[list[int]]:
        prompts, heard = self.processors.prompts, listen(self.model, log_mel(self.processors.extractor, clips))
        self.language = self.language or detect_languages(self.model, heard, prompts)[0]
        start = prompts(self.language, self.goal, self.timed)
        most = min(self.max_new_tokens, self.model.config.max_target_positions - len(start))
        replies = transcribe(self.model, heard, [start] * len(clips), prompts, most, self.timed, self.beams)
        self.cut_off += sum(not reply.ended for reply in replies)
        return [reply.content for reply in replies]

    def _parsed(self, tokens: list[int], seconds: float) -> tuple[list[Cue], bool]:
        """The cues, and whether that is all. Whisper opens a last cue, and leaves it open, if more speech follows."""
        stamps = self.processors.prompts.timestamps
        cues: list[Cue] = []
        start, words, is_open = 0.0, list[int](), False

        def close(end: float) -> None:
            if (text := self.processors.text(words)) and end > start:
                cues.append(Cue(start, end, text))
            elif text and cues:  # the model's times have run past the audio
                cues[-1] = replace(cues[-1], text=cues[-1].text + self.space + text)
            elif text:
                cues.append(Cue(0.0, seconds, text))

        for token in tokens:
            if token in stamps:
                time = min(stamps.index(token) * TICK, seconds)
                close(time)
                start, words, is_open = time, [], not words
            else:
                words.append(token)
        if is_open and cues and seconds - cues[-1].end >= SHORTEST_REST:
            return cues, False
        close(seconds)
        return cues, True
