"""Records to examples. An image's tokens are whole or absent, and only the replies are targets.

An example's details: `media` (see data/media.py), `frames` (for each: which of the media, and its place if that is a
video), `pixels` (its budget), `prompt` (the number of tokens before its last reply) and `answer` (that reply). A
sliding window of an annotated clip also has `clip` (a hash) and `lead` (its seconds to the accident, or None).
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from stillhouse.config.schema import Recipe
from stillhouse.data import columns
from stillhouse.data.columns import IMAGES, VIDEOS
from stillhouse.data.example import Example, group_of
from stillhouse.data.media import fetch, reference
from stillhouse.data.records import Problem, Record, Tally, UnusableRow, task_name
from stillhouse.errors import InputError
from stillhouse.tasks.text.encoding import TextEncoder
from stillhouse.tasks.text.questions import put_first
from stillhouse.tasks.text.tokenizing import Tokenized
from stillhouse.tasks.vision import boxes, driving
from stillhouse.tasks.vision.frames import Frame, Size, Video, decode, fitted, load, thinned
from stillhouse.tasks.vision.processing import Processor, mark, picture_template
from stillhouse.tasks.vision.rows import QUESTIONS, SLOT, TURNS, Row, RowReader, first, unread_media

log = logging.getLogger(__name__)

REVISION = 4  # raise it when the same records would give other examples
SHRINKS = (1, 2, 4)  # a row that is too long has its pixels divided by these, before it loses frames
FIELDS = {*columns.CHAT, *columns.TOKENS, *IMAGES, *VIDEOS, *columns.CAPTIONS, *columns.FRAME_MASKS, *columns.WINDOW}


class VisionEncoder:
    def __init__(self, processor: Processor, recipe: Recipe, max_length: int, pixels: int) -> None:
        self.processor, self.recipe, self.max_length, self.pixels = processor, recipe, max_length, pixels
        self.text = TextEncoder(processor.tokenizer, recipe.data, max_length)
        self.tally = Tally()
        self.template = picture_template(processor, self.tally.notices)
        self.reader = RowReader(recipe.vision, [*recipe.vision.folders, "images", *driving.BDD_FOLDERS])

    def reads(self, name: str) -> bool:
        return name in FIELDS or name in driving.FIELDS

    def fingerprint(self) -> Any:
        unset = {name for name in ("frame_rate", "stride") if not getattr(self.recipe.vision, name)}
        vision = self.recipe.vision.model_dump(exclude={"max_new_tokens", *unset})  # older indexes lack those keys
        image = [self.processor.settings(), self.processor.text_for((64, 64))]
        return [REVISION, self.text.fingerprint(), self.template.template, image, vision]

    def notices(self) -> list[str]:
        tasks, notices, counts = self.recipe.data.tasks, sorted(self.tally.notices), self.tally.counts
        rows = {key.removeprefix("task "): count for key, count in counts.items() if key.startswith("task ")}
        file = next((key.removeprefix("file ") for key in counts if key.startswith("file ")), "")
        if file and not counts["sees"]:
            notices.append(f"No usable row of {file} has an image or a video.")
        if rows.get("") and any(task.prompt for task in tasks.values()):
            notices.append(
                f"{rows['']:,} rows of {file} belong to no task, so they get no task's prompt. "
                "Give them a `task` field or, in eval, set data.task."
            )
        for name in sorted(rows.keys() - {"", "mix", *tasks} if tasks else ())[:5]:
            notices.append(f"The task '{name}' of {rows[name]:,} rows is not one of data.tasks, so it has no prompt.")
        return notices

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        self.tally.clear()
        self.tally.counts["sees"] += task == "mix"
        for plain, run in groupby(map(self._noted, records), _is_document):
            if plain:
                yield from (self._document(item) for item in self.text.encode(run, task))
                continue
            for record in run:
                try:
                    rows = driving.derived_rows(record.fields, record.file, task, self.reader) or [record.fields]
                    yield from [item for fields in rows for item in self._row(replace(record, fields=fields), task)]
                except UnusableRow as error:
                    yield Problem(record.file, record.line, str(error))

    def asked(self, record: Record, task: str) -> list[Example]:
        """The examples of one of `predict`'s inputs. None may be left out, so an unusable one is an error."""
        examples = []
        for item in self.encode([record], task):
            if isinstance(item, Example) and "answer" in item.details:
                examples.append(item)
            elif isinstance(item, Problem) and item.cut:
                log.warning("%s, line %d: %s.", item.file, item.line, item.reason)
            else:
                reason = item.reason if isinstance(item, Problem) else "it asks nothing"
                raise InputError(f"{item.file}, line {item.line}: {reason}.")
        return examples

    def _noted(self, record: Record) -> Record:
        self.tally.counts[f"file {record.file}"] += 1
        return record

    def _document(self, item: Example | Problem) -> Example | Problem:
        if isinstance(item, Example) and self.processor.source.config.image_token_id in item.tokens:
            return Problem(item.file, item.line, "its text has the model's image token, but it names no image")
        return item

    def _row(self, record: Record, task: str) -> Iterator[Example | Problem]:
        fields, tasks = record.fields, self.recipe.data.tasks
        task = task or task_name(fields.get("task"), tasks)
        prompt = tasks[task].prompt if task in tasks else None
        row = self.reader.read(fields, record.file, bool(prompt))
        opening = next((message for message in row.chat.messages if message["role"] == "user"), row.chat.messages[0])
        question = opening["content"]
        if prompt:
            put_first(row.chat.messages, prompt)
        self.tally.counts[f"task {task}"] += 1
        self.tally.counts["sees"] += bool(row.slots)

        frames = [frame for slot in row.slots for frame in slot]
        sizes = {frame: picture.size for frame, picture in zip(frames, decode(frames), strict=True)}
        stored = {media: reference(media, record.file) for media in dict.fromkeys(frame.media for frame in frames)}
        group = group_of(question)
        if frames:  # every window of a video, or of a folder of frames, is on one side of a split
            origin = frames[0].first_of_folder or frames[0].media
            group = group_of((stored.get(origin) or reference(origin, record.file))["digest"])
        slots, pixels, transcripts = self._fit(row, sizes)
        frames = [frame for slot in slots for frame in slot]
        has_fields = task == "scene" or (task in tasks and tasks[task].score == "fields")
        for transcript in transcripts:
            if (found := self._tokens(transcript, has_fields)) is None:
                continue
            tokens, supervised, details = found
            if shown_frames := self._within(tokens, frames, sizes, pixels):
                details["answer"] = in_own_pixels(self.processor, details["answer"], shown_frames, pixels)
                media = list(dict.fromkeys(frame.media for frame in shown_frames))
                details["media"], details["pixels"] = [stored[one] for one in media], pixels
                details["frames"] = [[media.index(frame.media), frame.number, frame.stamp] for frame in shown_frames]
            if self.recipe.vision.stride and isinstance(fields.get("video"), Video) and driving.LEAD in fields:
                details["clip"], details["lead"] = group, fields[driving.LEAD]
            difficulty = str(fields.get("difficulty") or "")
            yield Example(tokens, supervised, record.file, record.line, group, details, 0, task, difficulty)
        if row.cuts:
            yield Problem(record.file, record.line, "; ".join(row.cuts), cut=True)

    def _fit(self, row: Row, sizes: dict[Frame, Size]) -> tuple[list[list[Frame]], int, list[Tokenized]]:
        """The most frames and pixels at which the whole row fits, or else at which a part of a reply does."""
        limit, most = self.max_length, max(map(len, row.slots), default=1)
        budgets = [(most, self.pixels // divisor) for divisor in SHRINKS]
        if all(len({self.processor.text_for(fitted(size, one)) for _, one in budgets}) == 1 for size in sizes.values()):
            budgets = budgets[:1]  # this model would see less for the same tokens
        budgets += [(count, budgets[-1][1]) for count in range(most - 1, 0, -1)]
        lengths, chosen = [], None
        for count, pixels in budgets:
            slots = [thinned(slot, count) for slot in row.slots]
            transcripts = self._render(row, [[sizes[frame] for frame in slot] for slot in slots], pixels)
            masks = [transcript.supervised for transcript in transcripts]
            lengths.append(max(map(len, masks)))
            if lengths[-1] <= limit or (chosen is None and any(mask[:limit].any() for mask in masks)):
                chosen = slots, count, pixels, transcripts
            if lengths[-1] <= limit:
                break
        if chosen is None:
            remedy = "; raise it, or lower vision.max_pixels" if sizes else ""
            raise UnusableRow(f"its prompt leaves no room for a reply within data.max_length={limit}{remedy}")
        slots, count, pixels, transcripts = chosen
        if lengths[0] > limit:
            reason = f"it has {lengths[0]} tokens, over data.max_length={limit}"
            if self.recipe.data.overlong == "skip":
                raise UnusableRow(reason)
            losses = [f"{pixels} pixels a frame"] * (pixels < self.pixels) + [f"{count} frames"] * (count < most)
            losses += ["only the start of its text"] * (lengths[-1] > limit)
            row.cuts.append(f"{reason}, so it keeps {' and '.join(losses)}")
        return slots, pixels, transcripts

    def _render(self, row: Row, sizes: list[list[Size]], pixels: int) -> list[Tokenized]:
        marks = ("".join(mark(fitted(size, pixels)) for size in slot) for slot in sizes)
        distinct = list({size for slot in sizes for size in slot})
        messages = []
        for message in row.chat.messages:
            text = self._in_seen_pixels(message["content"], distinct, pixels)
            messages.append(message | {"content": re.sub(SLOT, lambda _: next(marks), text)})
        return self.template.tokenized(replace(row.chat, messages=messages))

    def _in_seen_pixels(self, text: str, sizes: list[Size], pixels: int) -> str:
        """Rows give coordinates in the pixels of their files."""
        if not sizes or not self.processor.counts_pixels:
            return text
        is_scaled = any(fitted(size, pixels) != size for size in sizes)
        remedy = f"raise vision.max_pixels to {max(width * height for width, height in sizes)}"
        if is_scaled and (box := boxes.unnamed_box(text, sizes)):
            raise UnusableRow(f'{box} may be a box in an image that is scaled; call it "bbox_2d", or {remedy}')
        if not boxes.NAMED.search(text) or (len(sizes) > 1 and not is_scaled):
            return text
        if len(sizes) > 1:
            raise UnusableRow(f"it has coordinates, and images of several sizes that are scaled; {remedy}")
        return boxes.rescaled(text, sizes[0], self.processor.seen_size(fitted(sizes[0], pixels)))

    def _tokens(self, transcript: Tokenized, has_fields: bool) -> tuple[np.ndarray, np.ndarray, dict[str, Any]] | None:
        """Up to the last target within the limit, which is never inside an image."""
        tokens, replies = transcript.tokens, transcript.supervised
        if not len(kept := np.flatnonzero(replies[: self.max_length])):
            return None
        starts = kept[~replies[kept - 1]]
        start, end = sorted(transcript.replies)[len(starts) - 1]
        answer = transcript.text[start:end].removesuffix(self.template.end_token).strip()
        supervised = replies & ~transcript.covering(driving.unlabelled(transcript.text) if has_fields else [])
        length = kept[-1] + 1
        return tokens[:length], supervised[:length], {"prompt": int(starts[-1]), "answer": answer}

    def _within(self, tokens: np.ndarray, frames: list[Frame], sizes: dict[Frame, Size], pixels: int) -> list[Frame]:
        """The frames whose tokens are here. A transcript may end before the row's later images."""
        image = self.processor.source.config.image_token_id
        name = self.processor.tokenizer.convert_ids_to_tokens(image)
        totals = np.cumsum([0, *(self.processor.text_for(fitted(sizes[one], pixels)).count(name) for one in frames)])
        if (count := (tokens == image).sum()) not in totals:
            raise UnusableRow(f"its text has the model's image token {name} where there is no image")
        return frames[: int(np.searchsorted(totals, count))]


def in_own_pixels(processor: Processor, answer: str, frames: list[Frame], pixels: int) -> str:
    """An answer whose coordinates are in the pixels that the model saw, with them in those of the files."""
    if not frames or not processor.counts_pixels or not boxes.NAMED.search(answer):
        return answer
    size, *others = {picture.size for picture in decode(frames)}
    return answer if others else boxes.rescaled(answer, processor.seen_size(fitted(size, pixels)), size)


def frames_of(example: Example) -> list[Frame]:
    media = [fetch(stored, example.file) for stored in example.details.get("media", [])]
    return [Frame(media[which], number, stamp) for which, number, stamp in example.details.get("frames", [])]


def pictures_of(example: Example, numbers: Sequence[int] | None = None) -> list[Image.Image]:
    details, frames = example.details, frames_of(example)
    try:
        return load(frames if numbers is None else [frames[number] for number in numbers], details.get("pixels", 0))
    except UnusableRow as error:
        raise InputError(f"{example.file}, line {example.line}: {error}. It changed during the run.") from None


def _is_document(record: Record) -> bool:
    fields = record.fields
    others = (*IMAGES, *VIDEOS, *TURNS, *QUESTIONS)
    return ("text" in fields or "input_ids" in fields) and first(fields, others) is None and not unread_media(fields)
