"""Recordings to transcripts. One that is longer than the model's window is cut at pauses, into a row for each part."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from stillhouse.data import media
from stillhouse.data.columns import AUDIO, LANGUAGE, TRANSCRIPTS
from stillhouse.data.records import Record, UnusableRow
from stillhouse.data.sources import Source
from stillhouse.tasks.labeller import SPLIT_BY_KEY, Fields, Label, Labeller, Question
from stillhouse.tasks.speech import corpora, encoding
from stillhouse.tasks.speech.audio import first_samples, is_mono, stream_audio, windows
from stillhouse.tasks.speech.decoding import detect_languages, listen, transcribe
from stillhouse.tasks.speech.encoding import CODEC_PADDING, SUBFOLDERS
from stillhouse.tasks.speech.features import log_mel
from stillhouse.tasks.speech.segments import channel_of, is_exact, is_time_field, segment_of
from stillhouse.tasks.speech.subtitles import recording_of
from stillhouse.tasks.speech.task import Speech
from stillhouse.tasks.speech.transcribing import SILENCE
from stillhouse.tasks.text.questions import filled

SEGMENT = ("offset", "start", "end", "duration")

Clip = tuple[Question, list[Label], Label, np.ndarray]  # its recording's labels so far, its own, and its samples


class SpeechLabeller(Labeller):
    name = "speech"
    batch_size = 8
    suffixes = (*corpora.SUFFIXES, ".aac", ".aif", ".aiff", ".amr", ".caf", ".mkv", ".mov", ".mp4", ".webm", ".wma")
    task: Speech

    def is_corpus(self, folder: Path) -> bool:
        """Subtitles count only if every recording has them, so that none goes unlabelled."""
        if corpora.kaldi_folders(folder, "DATA", "train") or corpora._transcripts(folder, "DATA", "train"):
            return True
        subtitled = {file.with_name(recording_of(file)) for file in corpora._subtitles(folder, "DATA", "train")}
        return bool(subtitled) and subtitled >= {
            one for one in folder.rglob("*") if one.suffix.lower() in self.suffixes
        }

    def open(self, spec: str, key: str) -> Source:
        return self.task.open(spec, key, SPLIT_BY_KEY.get(key, "train"), needs_text=False)

    def fields_of(self, line: str) -> Fields:
        return {"audio": line}

    def questions(self, record: Record) -> list[Question]:
        fields, speech = record.fields, self.task
        cell = encoding._field(fields, AUDIO, "audio")
        decoded = isinstance(cell, dict) and cell.get("array")
        audio = encoding._as_wav(cell) if decoded else media.find(cell, record.file, SUBFOLDERS)
        goal = speech.encoder._goal(fields, speech.recipe.data.task or "")
        if any(isinstance(fields.get(name), str) and fields[name].strip() for name in LANGUAGE):
            language: str | None = speech.encoder._language(fields, "", goal, "")
        else:
            language = speech.language if speech.prompts.multilingual else "en"
        speech.prompts(language or next(iter(speech.prompts.languages)), goal)  # an English-only model cannot translate
        asked: Fields = {"audio": audio, "language": language, "goal": goal}
        asked |= {"segment": list(segment_of(fields)), "may_be_cut": not is_exact(fields)}
        if (channel := channel_of(fields)) is not None and not is_mono(audio):
            asked["channel"] = channel
        text = filled(fields, ("translation",) if goal == "translate" and "translation" in fields else TRANSCRIPTS)
        used = {*AUDIO, *TRANSCRIPTS, *filter(is_time_field, fields), *(["translation"] if goal == "translate" else [])}
        rest = {name: value for name, value in fields.items() if name not in used}
        size = len(audio) if isinstance(audio, bytes) else audio.stat().st_size
        return [Question(record, asked, rest, str(fields[text]) if text else None, size)]

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        found: list[list[Label]] = [[] for _ in questions]
        clips = chain.from_iterable(map(self._clips, questions, found))
        while batch := list(islice(clips, batch_size)):
            self._transcribe(model, batch)
        return found

    def row(self, question: Question, label: Label) -> Fields:
        # `task` may name one of the user's own tasks.
        goal = {"taskname" if "task" in question.rest else "task": "translate"}
        row = {"audio": question.asked["audio"], "text": label.text} | label.fields
        row |= {"channel": question.asked["channel"]} if "channel" in question.asked else {}
        return row | (goal if question.asked["goal"] == "translate" else {})

    def errors(self, question: Question, labels: Sequence[Label]) -> tuple[int, int]:
        language = next(label.fields["language"] for label in labels if "language" in label.fields)
        text = " ".join(label.text for label in labels)
        return self.task.scorer.errors(question.reference or "", text, language, question.asked["goal"])

    def _clips(self, question: Question, labels: list[Label]) -> Iterator[Clip]:
        """Adds an empty label for each window, and yields those that hold sound."""
        encoder, audio, (offset, seconds) = self.task.encoder, question.asked["audio"], question.asked["segment"]
        rate, done = encoder.rate, 0
        try:
            if seconds and question.asked["may_be_cut"] and encoder._lasts(audio, seconds):
                offset, seconds = 0.0, None  # the clip is cut already, and `start` says where it came from
            stream = stream_audio(audio, rate, offset, question.asked.get("channel"))
            parts = first_samples(stream, round(seconds * rate) if seconds else math.inf)
            for clip in windows(parts, encoder.window, rate):
                place = {"offset": round(offset + done / rate, 5), "duration": round(len(clip) / rate, 5)}
                done += len(clip)
                labels.append(label := Label(fields=place))
                if np.abs(clip).max() < SILENCE:
                    label.problem = "the audio is silent"
                else:
                    yield question, labels, label, clip
            if not done or (seconds and done < (seconds - CODEC_PADDING) * rate):
                raise UnusableRow(
                    "the audio ends before its segment does" if offset or seconds else "the audio is empty"
                )
        except UnusableRow as reason:
            labels.append(Label(fields={"offset": round(offset + done / rate, 5)}, problem=str(reason)))
        if len(labels) == 1 and not (offset or seconds):  # the whole file
            labels[0].fields = {name: value for name, value in labels[0].fields.items() if name not in SEGMENT}

    def _transcribe(self, model: Any, clips: list[Clip]) -> None:
        speech, starts = self.task, []
        heard = listen(model, log_mel(speech.extractor, [samples for *_, samples in clips]))
        named = all(question.asked["language"] for question, *_ in clips)
        guesses = [""] * len(clips) if named else detect_languages(model, heard, speech.prompts)
        for (question, labels, label, _), guess in zip(clips, guesses, strict=True):
            earlier = (one.fields["language"] for one in labels if "language" in one.fields)
            label.fields["language"] = question.asked["language"] or next(earlier, guess)
            starts.append(speech.prompts(label.fields["language"], question.asked["goal"]))
        if not named:
            self.notices.add("Some rows name no language, so it is detected. If you know it, set data.language.")
        most = min(self.options.max_new_tokens, (speech.recipe.data.max_length or 0) - len(starts[0]))
        for (_, _, label, _), reply in zip(clips, transcribe(model, heard, starts, speech.prompts, most), strict=True):
            label.text = speech.processors.text(reply.content)
            label.confidence, label.ended = reply.confidence, reply.ended
