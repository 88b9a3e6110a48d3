"""A row with a recording and its text, as examples. Each recording is decoded once here, to list the bad ones."""

import hashlib
import io
import json
import math
import re
import unicodedata
import wave
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from stillhouse.config.schema import Recipe
from stillhouse.data import media
from stillhouse.data.columns import AUDIO, CUES, LANGUAGE, TRANSCRIPTS, is_filled
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem, Record, Tally, UnusableRow
from stillhouse.data.switches import stray_media
from stillhouse.tasks.speech.aligning import Aligner, Part
from stillhouse.tasks.speech.audio import first_samples, is_mono, read_audio, stream_audio
from stillhouse.tasks.speech.cues import JOINED, Scored
from stillhouse.tasks.speech.prompts import TASKS, Prompts, has_spaces
from stillhouse.tasks.speech.segments import CHANNEL, channel_of, is_exact, is_time_field, segment_of
from stillhouse.tasks.speech.subtitles import Cue
from stillhouse.tasks.speech.transcribing import SILENCE

REVISION = 3
FIELDS = frozenset((*AUDIO, *CUES, *TRANSCRIPTS, *LANGUAGE, "translation", "target_lang", "taskname", JOINED))
GOALS = {"transcription": "transcribe", "asr": "transcribe", "translation": "translate", "ast": "translate"}
SUBFOLDERS = ("clips",)  # Common Voice's
MAX_TRANSCRIPT_SIZE = 100_000  # far over any model's tokens; it spares the tokenizer a row of many megabytes
LONGEST_RECORDING = 20  # times that, for a transcript that is divided: about 36 hours of speech
CODEC_PADDING = 0.15  # seconds that AAC or MP3 may add to a clip that filled the window

CONTROL_TOKEN = re.compile(r"<\s*\|[^<>]*>|<[^<>]*\|\s*>")  # or a near miss, which would be learnt as letters

ASSUMED_ENGLISH = "Some rows name no language, so they count as English. Set data.language, or give rows a `language`."
CAPITALS = "Most transcripts are in capitals, which the model would learn to write. Set speech.lowercase=true."


class TooLong(UnusableRow):
    """For one window."""


@dataclass(frozen=True)
class Clip:
    """What a row says, before its audio is decoded."""

    audio: media.Media
    offset: float
    seconds: float | None  # None: to the end
    channel: int | None
    text: str
    language: str
    goal: str
    cues: Sequence[Cue] = ()  # of which the text is made, if their times are known


def stretches(example: Example) -> list[dict[str, Any]]:
    """The pieces of recordings that the example's audio is, end to end. All but a long form have one."""
    details = example.details
    own = {name: details[name] for name in ("audio", "offset", "samples", "channel") if name in details}
    return details.get("stretches") or [own | {"file": example.file}]


class SpeechEncoder:
    def __init__(
        self, recipe: Recipe, tokenizer: Any, prompts: Prompts, extractor: Any, frames: int, language: str | None
    ) -> None:
        """`frames` is the length of the encoder's output, the same for every clip. `language` is the default."""
        self.language = language
        self.data, self.speech, self.tokenizer, self.prompts = recipe.data, recipe.speech, tokenizer, prompts
        self.rate, self.window, self.frames = extractor.sampling_rate, extractor.n_samples, frames
        self.tally = Tally()
        self.aligner: Aligner | None = None  # without one, a long recording is unusable
        self._last: tuple[Any, dict[str, str]] = None, {}

    def fingerprint(self) -> Any:
        tokenizer = json.loads(self.tokenizer.backend_tokenizer.to_str())
        words = json.dumps([tokenizer[part] for part in ("model", "added_tokens", "pre_tokenizer")], sort_keys=True)
        data, speech = self.data, self.speech
        model = [hashlib.sha256(words.encode()).hexdigest(), self.prompts.multilingual, self.rate, self.window]
        return [
            REVISION,
            *model,
            self.frames,
            self.language,
            data.language,
            data.max_length,
            speech.task,
            speech.lowercase,
            *(["keep_empty"] if speech.keep_empty else []),
            *([self.aligner.fingerprint(), bool(speech.timestamps)] if self.aligner else []),
            *(["with their times"] if speech.join_cues else []),
        ]

    def reads(self, name: str) -> bool:
        return name in FIELDS or is_time_field(name) or bool(CHANNEL.fullmatch(name))

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        self._last = None, {}
        self.tally.clear()
        try:
            for record in records:
                try:
                    items = self._examples(record, task)
                except UnusableRow as reason:
                    items = [Problem(record.file, record.line, str(reason))]
                for example in (item for item in items if isinstance(item, Example)):
                    self.tally.counts["capitals" if example.details["text"].isupper() else "others"] += 1
                yield from items
        finally:
            if self.aligner:
                self.aligner.unload()

    def notices(self) -> list[str]:
        in_capitals = self.tally.counts["capitals"] > self.tally.counts["others"] and not self.speech.lowercase
        return sorted(self.tally.notices | ({CAPITALS} if in_capitals else set()))

    def samples(self, example: Example) -> np.ndarray:
        pieces = []
        for one in stretches(example):
            audio = media.fetch(one["audio"], one["file"])
            pieces.append(read_audio(audio, self.rate, one["offset"], one["samples"] / self.rate, one.get("channel")))
        if "stretches" in example.details:  # segments that were joined are found by one seek, and may lack a sample
            lacking = [one["samples"] - len(piece) for one, piece in zip(stretches(example), pieces, strict=True)]
            if max(lacking) <= CODEC_PADDING * self.rate:
                pieces = [np.pad(piece, (0, count)) for piece, count in zip(pieces, lacking, strict=True)]
        return np.concatenate(pieces)

    def _examples(self, record: Record, task: str) -> list[Example | Problem]:
        fields = record.fields
        goal = self._goal(fields, task)
        cell = _field(fields, AUDIO, "audio")
        text = self._transcript(fields, goal)
        if type(text) not in (str, int, float, bool):
            raise UnusableRow(f"the transcript is a {type(text).__name__}, not text")
        text = text if isinstance(text, str) else json.dumps(text)
        if len(text) > MAX_TRANSCRIPT_SIZE * (LONGEST_RECORDING if self.aligner else 1):
            raise UnusableRow(f"the transcript has {len(text):,} characters; split the clip")
        if found := CONTROL_TOKEN.search(text):
            raise UnusableRow(f"the transcript holds the control token {found[0]}; give only the words")
        case = str.lower if self.speech.lowercase and text.isupper() else str
        cues = [Cue(start, end, case(" ".join(own.split()))) for start, end, own in fields.get(JOINED, ())]
        text = case(" ".join(text.split()))
        language = self._language(fields, text, goal, task)

        audio = (
            _as_wav(cell) if isinstance(cell, dict) and cell.get("array") else media.find(cell, record.file, SUBFOLDERS)
        )
        offset, seconds = segment_of(fields)
        if (channel := channel_of(fields)) is not None and is_mono(audio):
            channel = None  # it was cut from the recording whose channel the row names
        try:
            if seconds and not is_exact(fields) and self._lasts(audio, seconds):
                offset, seconds = 0.0, None  # the clip is cut already, and `start` says where it came from
            clip = Clip(audio, offset, seconds, channel, text, language, goal, cues)
            try:
                length = self._length(clip)
            except TooLong:
                if not self.aligner:
                    raise
                return self._divided(record, clip, self.aligner)
        except UnusableRow as reason:
            raise UnusableRow(f"{reason}: {cell}" if isinstance(cell, str) else str(reason)) from reason
        example = self._within_limit(self._example(record, clip, length))
        if length <= self.window:
            return [example]
        cut = f"the last {(length - self.window) / self.rate:.3f} s of the audio pass the window"
        return [Problem(record.file, record.line, cut, cut=True), example]

    def _example(self, record: Record, clip: Clip, length: int) -> Example:
        if self._last[0] != (clip.audio, record.file):  # segments of one long recording follow each other
            self._last = (clip.audio, record.file), media.reference(clip.audio, record.file)
        stored, length = self._last[1], min(length, self.window)
        details = {"audio": stored, "offset": clip.offset, "samples": length}
        details |= {"text": clip.text, "language": clip.language, "goal": clip.goal}
        details |= {} if clip.channel is None else {"channel": clip.channel}
        words = [self._words(text, clip) for text in [cue.text for cue in clip.cues] or [clip.text]]
        if clip.cues:  # the start and end of each in samples, and how many tokens it has
            times = ([min(round(time * self.rate), length) for time in (cue.start, cue.end)] for cue in clip.cues)
            details["cues"] = [[*own, len(tokens)] for own, tokens in zip(times, words, strict=True)]
        tokens = [*self.prompts(clip.language, clip.goal), *chain.from_iterable(words), self.prompts.end]
        return Example(
            np.array(tokens, np.int32),
            np.arange(len(tokens)) > 0,
            record.file,
            record.line,
            group_of(stored["digest"]),  # segments of one recording share a speaker and a room
            details,
            size=self.frames + len(tokens),
        )

    def _divided(self, record: Record, clip: Clip, aligner: Aligner) -> list[Example | Problem]:
        """An example for each window of a long recording. A doubtful one is scored, but not trained on."""
        is_scored = isinstance(record, Scored)
        stream = stream_audio(clip.audio, self.rate, clip.offset, clip.channel)
        stream = first_samples(stream, round(clip.seconds * self.rate) if clip.seconds else math.inf)
        timed = bool(self.speech.timestamps) and not is_scored
        parts = aligner(stream, self.window, clip.text, clip.language, clip.goal, timed)
        self._check_end(clip, sum(part.length for part in parts))
        examples, left_out = [], []
        for part in parts:
            try:
                examples += self._part(record, clip, part, is_scored)
            except UnusableRow as reason:
                start, end = (clip.offset + sample / self.rate for sample in (part.start, part.start + part.length))
                left_out.append(f"{start:.0f} to {end:.0f} s, as {reason}")
        listed = "; ".join(left_out)
        if not examples:
            raise UnusableRow(f"no part of the recording can be used ({listed or 'it is silent'})")
        if not left_out:
            return [*examples]
        cut = f"{len(left_out)} of the recording's {len(parts)} parts are left out: {listed}"
        return [Problem(record.file, record.line, cut, cut=True), *examples]

    def _part(self, record: Record, whole: Clip, part: Part, is_scored: bool) -> list[Example]:
        """None for a pause, unless it is scored or `speech.keep_empty` is set."""
        if part.doubt and not is_scored:
            raise UnusableRow(part.doubt)
        text = (" " * has_spaces(whole.language, whole.goal)).join(cue.text for cue in part.cues)
        offset, seconds = whole.offset + part.start / self.rate, part.length / self.rate
        # A seek may find a few samples less than the stream gave.
        samples = read_audio(whole.audio, self.rate, offset, seconds, whole.channel)
        is_silent = not len(samples) or np.abs(samples).max() < SILENCE
        if not text and (is_silent or not (is_scored or self.speech.keep_empty)):
            return []
        clip = replace(whole, offset=offset, seconds=seconds, text=text, cues=part.cues)
        example = self._example(record, clip, len(samples))
        example.details["whole"] = whole.offset  # the parts of one row have the same
        if not is_scored:
            return [self._within_limit(example)]
        limit = self.data.max_length  # it bounds the loss alone: the error rates are of all the text
        return [replace(example, tokens=example.tokens[:limit], supervised=example.supervised[:limit])]

    def _transcript(self, fields: dict[str, Any], goal: str) -> Any:
        names = ("translation",) if goal == "translate" and "translation" in fields else TRANSCRIPTS
        given = [name for name in names if fields.get(name) is not None]
        if given and all(isinstance(fields[name], str) and not fields[name].strip() for name in given):
            if self.speech.keep_empty:
                return ""
            raise UnusableRow(f"the field `{given[0]}` is empty; if the clip has no speech, set speech.keep_empty=true")
        return _field(fields, names, "text")

    def _goal(self, fields: dict[str, Any], task: str) -> str:
        """Transcribe or translate: by the row, else by its set. General data that is mixed in stays a transcript."""
        source, target = (str(fields.get(name) or "").strip().lower() for name in ("source_lang", "target_lang"))
        if source and target and source != target:
            if self.prompts.language(target) != "en":
                raise UnusableRow(f"target_lang is '{target}', and Whisper translates into English only")
            return "translate"
        names = [str(fields.get(name) or "").strip().lower() for name in ("task", "taskname")]
        named = (GOALS.get(name, name) for name in (*names, task) if name in (*GOALS, *TASKS))
        return next(named, "transcribe" if task == "mix" or (source and target) else self.speech.task)

    def _language(self, fields: dict[str, Any], text: str, goal: str, task: str) -> str:
        named = (fields[name] for name in LANGUAGE if isinstance(fields.get(name), str) and fields[name].strip())
        if name := next(named, None):
            try:
                return self.prompts.language(name)
            except UnusableRow:
                if not (self.data.language and self.prompts.multilingual):
                    raise
                self.tally.notices.add(f"The model has no language '{name}', so those rows count as '{self.language}'.")
        if self.language and (self.data.language or self.language != "en"):  # a model's "en" may have been assumed
            if task == "mix" and self.language != "en" and not name:
                self.tally.notices.add(f"Rows of data.mix name no language, so they count as '{self.language}' too.")
            return self.language
        latin = [unicodedata.name(letter, "").startswith("LATIN") for letter in text if letter.isalpha()]
        if goal == "translate" or 2 * sum(latin) < len(latin):
            raise UnusableRow("the speech is not English, and no language is named; set data.language")
        if self.prompts.multilingual:
            self.tally.notices.add(ASSUMED_ENGLISH)
        return self.prompts.language("en")

    def _words(self, text: str, clip: Clip) -> list[int]:
        if len(text) > MAX_TRANSCRIPT_SIZE:
            raise UnusableRow(f"the transcript has {len(text):,} characters; split the clip")
        # Whisper was trained with a space before the first word. Without it, that word is other tokens.
        text = f" {text}" if text and has_spaces(clip.language, clip.goal) else text
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _within_limit(self, example: Example) -> Example:
        if (count := len(example.tokens)) > (limit := self.data.max_length or 0):
            raise UnusableRow(f"the transcript makes {count} tokens, over the limit of {limit}; split the clip")
        return example

    def _lasts(self, audio: media.Media, seconds: float) -> bool:
        length = len(read_audio(audio, self.rate, 0.0, min(seconds, self.window / self.rate) + 2 * CODEC_PADDING))
        return abs(length / self.rate - seconds) <= CODEC_PADDING

    def _length(self, clip: Clip) -> int:
        window = self.window / self.rate
        seconds = min(clip.seconds or math.inf, window + 2 * CODEC_PADDING)
        samples = read_audio(clip.audio, self.rate, clip.offset, seconds, clip.channel)
        if len(samples) > self.window + CODEC_PADDING * self.rate:
            what = f"the segment at {clip.offset:g} s" if clip.seconds else "the audio"
            remedy = "set speech.align=true" + ("" if clip.seconds else ", or give the row `subtitles`")
            raise TooLong(f"{what} is longer than the model's {window:g} s; {remedy}")
        self._check_end(clip, len(samples))
        if not len(samples) or (clip.text and not samples.any()):
            raise UnusableRow("the audio is silent" if len(samples) else "the audio is empty")
        return len(samples)

    def _check_end(self, clip: Clip, length: int) -> None:
        if clip.seconds and length < (clip.seconds - CODEC_PADDING) * self.rate:
            raise UnusableRow(f"the audio ends before offset + duration, {clip.offset + clip.seconds:g} s")


def _field(fields: dict[str, Any], names: Sequence[str], ours: str) -> Any:
    for name in names:
        if is_filled(fields.get(name)):
            return fields[name]
    if present := [name for name in names if name in fields]:
        raise UnusableRow(f"the field `{present[0]}` is empty")
    if ours == "audio" and not stray_media(fields):
        raise UnusableRow(
            f"this is a speech model, and none of the row's fields ({', '.join(fields)}) holds or names a recording; "
            "for text alone, choose a language model as model.name"
        )
    raise UnusableRow(
        f"the row has no field `{ours}`, only {', '.join(fields)}; set data.columns.{ours} to one of them"
    )


def _as_wav(cell: dict[str, Any]) -> bytes:
    """Decoded audio, as `datasets` leaves it after a `map`."""
    file = io.BytesIO()
    try:
        samples, rate = np.array(cell["array"], np.float64), int(cell["sampling_rate"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UnusableRow("the audio's `array` must be numbers, and have a `sampling_rate` beside it") from error
    if samples.ndim != 1 or not 0 < rate < 2**24 or not np.abs(samples).max() <= 2:
        raise UnusableRow("the audio's `array` must be one channel, between -1 and 1, at a rate above 0")
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 4, rate, 0, "NONE", ""))
        wav.writeframes((samples.clip(-1, 1) * (2**31 - 1)).astype("<i4").tobytes())
    return file.getvalue()
