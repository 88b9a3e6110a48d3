"""A row with a recording and its text, as an example. Each recording is decoded once here, to list the bad ones."""

import hashlib
import io
import json
import math
import re
import unicodedata
import wave
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stillhouse.config.schema import Recipe
from stillhouse.data import media
from stillhouse.data.columns import AUDIO, CUES, LANGUAGE, TRANSCRIPTS, is_filled
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem, Record, Tally, UnusableRow
from stillhouse.data.switches import stray_media
from stillhouse.tasks.speech.audio import is_mono, read_audio
from stillhouse.tasks.speech.prompts import TASKS, Prompts, has_spaces
from stillhouse.tasks.speech.segments import CHANNEL, channel_of, is_exact, is_time_field, segment_of

REVISION = 3
FIELDS = frozenset((*AUDIO, *CUES, *TRANSCRIPTS, *LANGUAGE, "translation", "target_lang", "taskname"))
GOALS = {"transcription": "transcribe", "asr": "transcribe", "translation": "translate", "ast": "translate"}
SUBFOLDERS = ("clips",)  # Common Voice's
MAX_TRANSCRIPT_SIZE = 100_000  # far over any model's tokens; it spares the tokenizer a row of many megabytes
CODEC_PADDING = 0.15  # seconds that AAC or MP3 may add to a clip that filled the window

CONTROL_TOKEN = re.compile(r"<\s*\|[^<>]*>|<[^<>]*\|\s*>")  # or a near miss, which would be learnt as letters

ASSUMED_ENGLISH = "Some rows name no language, so they count as English. Set data.language, or give rows a `language`."
CAPITALS = "Most transcripts are in capitals, which the model would learn to write. Set speech.lowercase=true."


class SpeechEncoder:
    def __init__(
        self, recipe: Recipe, tokenizer: Any, prompts: Prompts, extractor: Any, frames: int, language: str | None
    ) -> None:
        """`frames` is the length of the encoder's output, the same for every clip. `language` is the default."""
        self.language = language
        self.data, self.speech, self.tokenizer, self.prompts = recipe.data, recipe.speech, tokenizer, prompts
        self.rate, self.window, self.frames = extractor.sampling_rate, extractor.n_samples, frames
        self.tally = Tally()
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
        ]

    def reads(self, name: str) -> bool:
        return name in FIELDS or is_time_field(name) or bool(CHANNEL.fullmatch(name))

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        self._last = None, {}
        self.tally.clear()
        for record in records:
            try:
                example, cut = self._example(record, task)
            except UnusableRow as reason:
                yield Problem(record.file, record.line, str(reason))
                continue
            self.tally.counts["capitals" if example.details["text"].isupper() else "others"] += 1
            if cut:
                yield Problem(record.file, record.line, f"the last {cut:.3f} s of the audio pass the window", cut=True)
            yield example

    def notices(self) -> list[str]:
        in_capitals = self.tally.counts["capitals"] > self.tally.counts["others"] and not self.speech.lowercase
        return sorted(self.tally.notices | ({CAPITALS} if in_capitals else set()))

    def samples(self, example: Example) -> np.ndarray:
        details = example.details
        audio = media.fetch(details["audio"], example.file)
        return read_audio(audio, self.rate, details["offset"], details["samples"] / self.rate, details.get("channel"))

    def _example(self, record: Record, task: str) -> tuple[Example, float]:
        """Also gives the seconds of audio that were left out."""
        fields = record.fields
        goal = self._goal(fields, task)
        cell = _field(fields, AUDIO, "audio")
        text = self._transcript(fields, goal)
        if type(text) not in (str, int, float, bool):
            raise UnusableRow(f"the transcript is a {type(text).__name__}, not text")
        if len(text := text if isinstance(text, str) else json.dumps(text)) > MAX_TRANSCRIPT_SIZE:
            raise UnusableRow(f"the transcript has {len(text):,} characters; split the clip")
        text = " ".join(text.split())
        text = text.lower() if self.speech.lowercase and text.isupper() else text
        language = self._language(fields, text, goal, task)
        tokens = self._tokens(text, language, goal)

        audio = (
            _as_wav(cell) if isinstance(cell, dict) and cell.get("array") else media.find(cell, record.file, SUBFOLDERS)
        )
        offset, seconds = segment_of(fields)
        if (channel := channel_of(fields)) is not None and is_mono(audio):
            channel = None  # it was cut from the recording whose channel the row names
        try:
            if seconds and not is_exact(fields) and self._lasts(audio, seconds):
                offset, seconds = 0.0, None  # the clip is cut already, and `start` says where it came from
            length = self._length(audio, offset, seconds, channel, has_speech=bool(text))
        except UnusableRow as reason:
            raise UnusableRow(f"{reason}: {cell}" if isinstance(cell, str) else str(reason)) from reason
        if self._last[0] != (audio, record.file):  # segments of one long recording follow each other
            self._last = (audio, record.file), media.reference(audio, record.file)
        stored = self._last[1]
        details = {"audio": stored, "offset": offset, "samples": min(length, self.window)}
        details |= {"text": text, "language": language, "goal": goal}
        details |= {} if channel is None else {"channel": channel}
        example = Example(
            np.array(tokens, np.int32),
            np.arange(len(tokens)) > 0,
            record.file,
            record.line,
            group_of(stored["digest"]),  # segments of one recording share a speaker and a room
            details,
            size=self.frames + len(tokens),
        )
        return example, max(0, length - self.window) / self.rate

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

    def _tokens(self, text: str, language: str, goal: str) -> list[int]:
        # Whisper was trained with a space before the first word. Without it, that word is other tokens.
        if found := CONTROL_TOKEN.search(text):
            raise UnusableRow(f"the transcript holds the control token {found[0]}; give only the words")
        text = f" {text}" if text and has_spaces(language, goal) else text
        words = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        tokens = [*self.prompts(language, goal), *words, self.prompts.end]
        if len(tokens) > (limit := self.data.max_length or 0):
            raise UnusableRow(f"the transcript makes {len(tokens)} tokens, over the limit of {limit}; split the clip")
        return tokens

    def _lasts(self, audio: media.Media, seconds: float) -> bool:
        length = len(read_audio(audio, self.rate, 0.0, min(seconds, self.window / self.rate) + 2 * CODEC_PADDING))
        return abs(length / self.rate - seconds) <= CODEC_PADDING

    def _length(
        self, audio: media.Media, offset: float, seconds: float | None, channel: int | None, has_speech: bool
    ) -> int:
        window = self.window / self.rate
        samples = read_audio(audio, self.rate, offset, min(seconds or math.inf, window + 2 * CODEC_PADDING), channel)
        if len(samples) > self.window + CODEC_PADDING * self.rate:
            what = f"the segment at {offset:g} s" if seconds else "the audio"
            remedy = "split it and its transcript" + ("" if seconds else ", or give the row `subtitles`")
            raise UnusableRow(f"{what} is longer than the model's {window:g} s; {remedy}")
        if seconds and len(samples) < (seconds - CODEC_PADDING) * self.rate:
            raise UnusableRow(f"the audio ends before offset + duration, {offset + seconds:g} s")
        if not len(samples) or (has_speech and not samples.any()):
            raise UnusableRow("the audio is silent" if len(samples) else "the audio is empty")
        return len(samples)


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
