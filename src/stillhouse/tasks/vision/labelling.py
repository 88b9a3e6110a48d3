"""Images and videos to answers. A row comes out as `messages` whose parts name the very frames that were shown."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record
from stillhouse.tasks.labeller import Fields, Label, Labeller, Question, with_media
from stillhouse.tasks.text.labelling import READ, answered, as_exchange, filled, open_last_turn, task_of
from stillhouse.tasks.vision import driving
from stillhouse.tasks.vision.answering import answer
from stillhouse.tasks.vision.frames import IMAGE_SUFFIXES, VIDEO_SUFFIXES, Frame
from stillhouse.tasks.vision.queries import PLAIN_QUESTION, STAND_IN
from stillhouse.tasks.vision.rows import ANSWERS, IMAGES, MASKS, QUESTIONS, SLOT, VIDEOS, WINDOW, has_reply
from stillhouse.tasks.vision.task import VisionLanguage

log = logging.getLogger(__name__)

USED = {*READ, *ANSWERS, *IMAGES, *VIDEOS, *MASKS, *WINDOW}


class VisionLabeller(Labeller):
    name = "vision"
    batch_size = 4
    suffixes = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)
    task: VisionLanguage

    def is_corpus(self, folder: Path) -> bool:
        return any(folder.glob("metadata.*"))

    def fields_of(self, line: str) -> Fields:
        return {"video" if line.lower().endswith(VIDEO_SUFFIXES) else "image": line}

    def questions(self, record: Record) -> list[Question]:
        """Annotations without an answer give the driving tasks' questions, as they do in training."""
        fields, task = record.fields, self.task.recipe.data.task or ""
        rows = None if has_reply(fields) else driving.derived_rows(fields, record.file, task, self.task.encoder.reader)
        return [self._question(record, row) for row in rows or [fields]]

    def _question(self, record: Record, fields: Fields) -> Question:
        data = self.task.recipe.data
        asked = task_of(fields, data.task)
        task = asked.get("task", "")
        # `text` is a caption, unless there is an answer beside it.
        exchange = as_exchange(fields, (*QUESTIONS, "text") if filled(fields, ["answer"]) else QUESTIONS, ANSWERS)
        prompted = self.prompt or (task in data.tasks and data.tasks[task].prompt)
        if exchange.get("prompt") == "" and filled(fields, (*IMAGES, *VIDEOS)) and not prompted:
            exchange["prompt"] = driving.QUESTIONS.get(task, PLAIN_QUESTION)
            self.notices.add(
                f'Rows without a question are asked "{exchange["prompt"]}" Give another with --prompt, or name their '
                "field with data.columns.question."
            )
        row = self.task.encoder.reader.read(exchange, record.file, prompted=True)
        reference = open_last_turn(row.chat, self.prompt)
        slots = iter(row.slots)
        asked["messages"] = [one | {"content": _parts(one["content"], slots)} for one in row.chat.messages]
        asked |= {"tools": row.chat.tools} if row.chat.tools else {}
        rest = {name: value for name, value in fields.items() if name not in USED}
        return Question(record, asked, rest, reference, sum(map(len, row.slots)))

    def answer(self, model: Any, questions: Sequence[Question], batch_size: int) -> list[list[Label]]:
        vision, items = self.task, list(map(self._example, questions))
        examples = [item for item in items if isinstance(item, Example)]
        said = iter(answer(model, vision.frozen_encoder, examples, vision.stops(model), self.most) if examples else [])
        found = (next(said) if isinstance(item, Example) else item for item in items)
        return [
            [Label(problem=one.reason) if isinstance(one, Problem) else Label(one.text, one.confidence, one.ended)]
            for one in found
        ]

    def row(self, question: Question, label: Label) -> Fields:
        return answered(question.asked, label.text)

    def _example(self, question: Question) -> Example | Problem:
        fields = with_media(answered(question.asked, STAND_IN), lambda one: str(one) if isinstance(one, Path) else one)
        first, *cuts = self.task.encode([replace(question.record, fields=fields)], "")
        for cut in cuts:
            if isinstance(cut, Problem):
                log.warning("%s, line %d: %s.", cut.file, cut.line, cut.reason)
        return first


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
