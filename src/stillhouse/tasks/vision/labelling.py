"""Images and videos to answers. A row comes out as `messages` whose parts name the very frames that were shown."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from stillhouse.config.schema import Data
from stillhouse.data.columns import FRAME_MASKS, IMAGES, VIDEOS, WINDOW
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source, open_source
from stillhouse.tasks.labeller import Fields, Label, Labeller, Question, QuestionReader, with_media
from stillhouse.tasks.text.constraints import Grammar
from stillhouse.tasks.text.labelling import chooser
from stillhouse.tasks.text.questions import (
    READ,
    STALE,
    answered,
    as_exchange,
    chat_row,
    filled,
    for_teacher,
    open_last_turn,
    task_of,
    text_question,
)
from stillhouse.tasks.vision import driving
from stillhouse.tasks.vision.answering import answer
from stillhouse.tasks.vision.frames import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Frame, Video
from stillhouse.tasks.vision.queries import PLAIN_QUESTION, STAND_IN
from stillhouse.tasks.vision.rows import (
    ANSWERS,
    LISTS,
    QUESTIONS,
    SLOT,
    TURNS,
    ListCells,
    RowReader,
    has_reply,
    stray_media,
)
from stillhouse.tasks.vision.task import VisionLanguage

log = logging.getLogger(__name__)

PART_TYPES = ("image", "image_url", "input_image", "video", "video_url")
USED = {*READ, *STALE, *ANSWERS, *IMAGES, *VIDEOS, *FRAME_MASKS, *WINDOW}


class VisionReader(QuestionReader):
    suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)

    @cached_property
    def rows(self) -> RowReader:
        return RowReader(self.recipe.vision, [*self.recipe.vision.folders, "images", *driving.BDD_FOLDERS])

    def is_corpus(self, folder: Path) -> bool:
        return any(folder.glob("metadata.*"))

    def fields_of(self, line: str) -> Fields:
        return {"video" if line.lower().endswith(VIDEO_SUFFIXES) else "image": line}

    def questions(self, record: Record) -> list[Question]:
        """Annotations without an answer give the driving tasks' questions, as they do in training."""
        fields, task = record.fields, self.recipe.data.task or ""
        rows = None if has_reply(fields) else driving.derived_rows(fields, record.file, task, self.rows)
        return [self._question(record, row) for row in rows or [fields]]

    def _question(self, record: Record, fields: Fields) -> Question:
        data = self.recipe.data
        asked = task_of(fields, data.task)
        task = asked.get("task", "")
        answers = (*ANSWERS, "label") if self.options.choices else ANSWERS
        # `text` is a caption, unless there is an answer beside it.
        exchange = as_exchange(fields, (*QUESTIONS, "text") if filled(fields, ["answer"]) else QUESTIONS, answers)
        prompted = self.options.instruction or self.options.prompt or (task in data.tasks and data.tasks[task].prompt)
        if exchange.get("prompt") == "" and filled(fields, (*IMAGES, *VIDEOS)) and not prompted:
            exchange["prompt"] = driving.QUESTIONS.get(task, PLAIN_QUESTION)
            self.notices.add(
                f'Rows without a question are asked "{exchange["prompt"]}" Give another with --prompt, or name their '
                "field with data.columns.question."
            )
        row = self.rows.read(exchange, record.file, prompted=True)
        reference, calls = open_last_turn(row.chat, self.options.prompt)
        slots = iter(row.slots)
        asked["messages"] = [one | {"content": _parts(one["content"], slots)} for one in row.chat.messages]
        asked |= {"tools": row.chat.tools} if row.chat.tools else {}
        asked |= {"chat_template_kwargs": row.chat.arguments} if row.chat.arguments else {}
        rest = {name: value for name, value in fields.items() if name not in USED}
        return Question(record, asked, rest, reference, sum(map(len, row.slots)), reference_calls=calls)

    def row(self, question: Question, label: Label) -> Fields:
        return chat_row(question, label, self.options)


class VisionLabeller(VisionReader, Labeller):
    name = "vision"
    batch_size = 4
    takes = ("--prompt", "teacher.prompt", "--examples", "--choices", "--schema", "--retries")
    task: VisionLanguage
    _grammar: Grammar | None = None

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        vision, options, items = self.task, self.options, list(map(self._example, questions))
        stops = vision.stops(model)
        examples = [item for item in items if isinstance(item, Example)]
        choose = chooser([one.seed for one, item in zip(questions, items, strict=True) if isinstance(item, Example)])
        if options.schema or options.choices:
            width = model.config.get_text_config().vocab_size
            self._grammar = self._grammar or Grammar(options.schema or options.choices, vision.tokenizer, width, stops)
            choose = self._grammar.holding(choose)
        most = options.max_new_tokens
        said = iter(answer(model, vision.frozen_encoder, examples, stops, most, choose) if examples else [])
        found = (next(said) if isinstance(item, Example) else item for item in items)
        return [
            [Label(problem=one.reason) if isinstance(one, Problem) else Label(one.text, one.confidence, one.ended)]
            for one in found
        ]

    def _example(self, question: Question) -> Example | Problem:
        # The encoder adds the task's prompt itself.
        asked = question.asked | {"messages": for_teacher(question.asked, Data(), self.options)}
        fields = with_media(answered(asked, STAND_IN), lambda one: str(one) if isinstance(one, Path) else one)
        first, *cuts = self.task.encode([replace(question.record, fields=fields)], "")
        for cut in cuts:
            if isinstance(cut, Problem):
                log.warning("%s, line %d: %s.", cut.file, cut.line, cut.reason)
        return first


class ChatReader(VisionReader):
    """For a served model, of which nothing says whether it sees: each row is read as what it holds."""

    def open(self, spec: str, key: str) -> Source:
        return ListCells(open_source(spec, key), LISTS)

    def fields_of(self, line: str) -> Fields:
        is_file = line.lower().endswith(self.suffixes) and (len(line.split()) == 1 or os.path.isfile(line))  # noqa: PTH113
        return super().fields_of(line) if is_file else {"prompt": line}

    def questions(self, record: Record) -> list[Question]:
        fields = record.fields
        if filled(fields, ("image", "images", *VIDEOS)) or stray_media(fields) or _has_media_part(fields):
            return super().questions(record)
        return [text_question(record, self.recipe.data, self.options)]

    def frames_of(self, part: Fields) -> list[Frame]:
        """Those that a part of a question names."""
        if "frame_numbers" in part:
            return Video.open(part["video"]).frames(part["frame_numbers"])
        return list(map(Frame, part["video"])) if part["type"] == "video" else [Frame(part["image"])]


def _has_media_part(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("type") in PART_TYPES or _has_media_part([value.get(name) for name in (*TURNS, "content")])
    return isinstance(value, list) and any(map(_has_media_part, value))


def _parts(content: str, slots: Iterator[list[Frame]]) -> str | list[Fields]:
    if SLOT not in content:
        return content
    parts: list[Fields] = []
    for number, text in enumerate(content.split(SLOT)):
        if number and (frames := next(slots)):
            parts.append(_shown(frames))
        parts += [{"type": "text", "text": text}] if text else []
    return parts


def _shown(frames: list[Frame]) -> Fields:
    if frames[0].number is not None:
        return {"type": "video", "video": frames[0].media, "frame_numbers": [frame.number for frame in frames]}
    if len(frames) > 1:
        return {"type": "video", "video": [frame.media for frame in frames]}
    return {"type": "image", "image": frames[0].media}
