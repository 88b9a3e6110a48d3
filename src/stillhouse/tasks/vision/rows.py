"""Reads a row as a chat and the frames that it shows: `image`, `images`, `video`, placeholders and typed parts."""

import base64
import binascii
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from stillhouse.config.vision import Vision
from stillhouse.data import columns
from stillhouse.data.columns import CAPTIONS, FRAME_MASKS, IMAGES, VIDEOS, WINDOW
from stillhouse.data.media import Media, find, find_folder
from stillhouse.data.readers.json_rows import parse_cell
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import WrappedSource
from stillhouse.data.switches import FLAGS, stray_media
from stillhouse.tasks.text.formats import Chat, as_text, read_chat
from stillhouse.tasks.vision.frames import Frame, Video, thinned

TURNS = (*columns.TURNS, "prompt", "completion")  # these may hold messages
LISTS = (*IMAGES, *VIDEOS, *FRAME_MASKS, *columns.TURNS, "frame_numbers")
QUESTIONS = (*columns.PROMPTS, "input")
ANSWERS = (*columns.REPLIES, *CAPTIONS)

SLOT = "\0"  # in a message's text: the next of the row's slots
# LLaVA's line break belongs to its placeholder. Chat templates put their own around an image.
_PLACEHOLDER = r"\n?<(?:image|video)>\n?"
_LONE_PLACEHOLDER = r"^<(?:image|video)>|\n<(?:image|video)>$"
_PART = "\0part\0"


@dataclass
class Row:
    chat: Chat
    slots: list[list[Frame]]  # what each SLOT in the chat shows, in order
    cuts: list[str] = field(default_factory=list)  # what was left out to meet the frame budget


@dataclass(frozen=True)
class ListCells(WrappedSource):
    """A source whose cells that spell a list, as in a CSV file, are lists."""

    fields: Collection[str]

    def records(self) -> Iterator[Record | Problem]:
        for record in self.rows.records():
            if isinstance(record, Record):
                parsed = {name: _as_list(cell) for name, cell in record.fields.items() if name in self.fields}
                record = replace(record, fields=record.fields | parsed)
            yield record


class RowReader:
    def __init__(self, settings: Vision, folders: list[str]) -> None:
        self.settings, self.folders = settings, folders

    def read(self, fields: dict[str, Any], manifest: str, prompted: bool = False) -> Row:
        """`prompted`: the row's task has a prompt, so the row needs no question."""
        fields = {name: value for name, value in fields.items() if value is not None}
        parts: list[dict[str, Any]] = []
        chat = _chat(fields | {name: _untyped(fields[name], parts) for name in TURNS if name in fields}, prompted)
        places = self._place(chat, parts, names_media=not fields.keys().isdisjoint((*IMAGES, *VIDEOS)))
        slots = [self._part(part, fields, manifest) if part else None for part in places]
        open_places = slots.count(None)
        given = self._given(fields, manifest, open_places)
        if given and not open_places:
            opening = next((message for message in chat.messages if message["role"] == "user"), None)
            if opening is None or places:
                raise UnusableRow("its messages have no place for its image; put <image> in a user's message")
            opening["content"], slots = SLOT * len(given) + opening["content"], [None] * len(given)
        elif len(given) != open_places:
            raise UnusableRow(f"its text has {open_places} <image> or <video> placeholders, but it names {len(given)}")
        row = Row(chat, [given.pop(0) if slot is None else slot for slot in slots])
        if row.slots and not any(row.slots):
            raise UnusableRow("its mask leaves no image")
        if not row.slots and (name := unread_media(fields)):
            raise UnusableRow(f"its field '{name}' is not read; set data.columns.image={name}, or data.columns.video")
        if not row.slots and not any(one["content"].strip() for one in chat.messages if one["role"] != "assistant"):
            raise UnusableRow("it has neither an image nor a question")
        most = self.settings.max_frames
        if longest := max((len(slot) for slot in row.slots if len(slot) > most), default=0):
            row.cuts.append(f"it has {longest} frames, over vision.max_frames={most}")
        row.slots = [thinned(slot, most) for slot in row.slots]
        return row

    def video(self, cell: Any, manifest: str) -> Video:
        if isinstance(cell, str) and (folder := find_folder(cell, manifest, self.folders)):
            return Video.of_folder(folder, self.settings.frame_rate)
        return Video.open(self._find(cell, manifest))

    def _place(self, chat: Chat, parts: list[dict[str, Any]], names_media: bool) -> list[dict[str, Any] | None]:
        """Puts a SLOT for each placeholder. Returns for each the part that names its file, or None.

        In a reply `<video>` is text. So it is in a row without media, unless it stands where LLaVA's would.
        """
        places: list[dict[str, Any] | None] = []
        remaining = iter(parts)

        def slot(found: re.Match[str]) -> str:
            part = next(remaining) if found[0] == _PART else {}
            places.append(part if _source(part) is not None else None)
            return SLOT

        for message in chat.messages:
            if SLOT in message["content"].replace(_PART, ""):
                raise UnusableRow("its text has a NUL character")
            placeholder = _PLACEHOLDER if names_media else _LONE_PLACEHOLDER
            pattern = _PART if message["role"] == "assistant" else f"{_PART}|{placeholder}"
            message["content"] = re.sub(pattern, slot, message["content"])
            if message["role"] == "assistant" and SLOT in message["content"]:
                raise UnusableRow("a reply holds an image, and only text can be learnt")
        return places

    def _given(self, fields: dict[str, Any], manifest: str, places: int) -> list[list[Frame]]:
        """The slots of the row's own fields. Its images make one, unless the text has a place for each."""
        videos = first(fields, VIDEOS)
        videos = videos if isinstance(videos, list) else [] if videos is None else [videos]
        named = {name: cell for name, cell in fields.items() if not (videos and name in ("frames", "file_name"))}
        images = first(named, IMAGES)
        if images is not None and videos:
            raise UnusableRow("it has both images and a video; give them as typed parts of a message, in order")
        if images is None:
            return [self._clip(video, fields, manifest) for video in videos]
        cells = images if isinstance(images, list) else [images]
        flagged = zip(cells, _mask(fields, len(cells)), strict=True)
        each = [[Frame(self._find(cell, manifest))] if valid else [] for cell, valid in flagged]
        return each if places > 1 else [[frame for slot in each for frame in slot]]

    def _part(self, part: dict[str, Any], fields: dict[str, Any], manifest: str) -> list[Frame]:
        if part["type"].startswith("video"):
            return self._clip(_source(part), fields if first(part, WINDOW) is None else part, manifest)
        return [Frame(self._find(_source(part), manifest))]

    def _clip(self, cell: Any, fields: dict[str, Any], manifest: str) -> list[Frame]:
        if isinstance(cell, list):
            return [Frame(self._find(one, manifest)) for one in compress(cell, _mask(fields, len(cell)))]
        video = cell if isinstance(cell, Video) else self.video(cell, manifest)
        if (numbers := first(fields, ("frame_numbers",))) is not None:
            numbers = numbers if isinstance(numbers, list) else [numbers]
            return video.frames(
                [whole_number(n, "frame_numbers") for n in compress(numbers, _mask(fields, len(numbers)))]
            )
        if name := _mask_name(fields):
            raise UnusableRow(f"'{name}' needs frames to refer to; list them in frame_numbers")
        start, end = seconds_of(fields)
        if start or end < math.inf or self.settings.fps:
            video.need_times()
        numbers = video.window(start, end, self.settings.fps)
        return video.frames(numbers if self.settings.fps else thinned(numbers, self.settings.max_frames))

    def _find(self, cell: Any, manifest: str) -> Media:
        if isinstance(cell, str) and (inline := re.match(r"data:[\w/.+-]*;base64,", cell)):
            try:
                cell = base64.b64decode(cell[inline.end() :])
            except (binascii.Error, ValueError):
                raise UnusableRow("its data: address is not valid base64") from None
        return find(cell, manifest, self.folders)


def first(fields: dict[str, Any], names: Collection[str]) -> Any:
    """The first of these fields that is filled, or None."""
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def has_reply(fields: dict[str, Any]) -> bool:
    return first(fields, (*columns.TURNS, *ANSWERS)) is not None


def seconds_of(fields: dict[str, Any]) -> tuple[float, float]:
    """The start and the end of a row's window."""
    start, end = (first(fields, (name, f"video_{name}", f"{name}_time")) for name in ("start", "end"))
    return _number(start or 0, "start"), math.inf if end is None else _number(end, "end")


def whole_number(value: Any, name: str) -> int:
    if not (number := _number(value, name)).is_integer():
        raise UnusableRow(f"'{name}' is {value!r}, not a whole number")
    return int(number)


def _number(value: Any, name: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise UnusableRow(f"'{name}' is {value!r}, not a number")
    return number


def unread_media(fields: dict[str, Any]) -> str | None:
    """A field of another name that holds or names a medium. A row with one must not train as text."""
    return stray_media(fields, read=columns.CHAT)


def _chat(fields: dict[str, Any], prompted: bool) -> Chat:
    if chat := read_chat(fields):
        return chat
    if (answer := next((name for name in ANSWERS if name in fields), None)) is None:
        raise UnusableRow(
            f"its fields ({', '.join(list(fields)[:8])}) hold no answer; give it question and answer, or messages, "
            "or name them with data.columns, such as data.columns.answer=label"
        )
    question = next((name for name in (*QUESTIONS, "text") if name in fields and name != answer), None)
    if question is None and answer not in CAPTIONS and not prompted:
        for name, cell in fields.items():
            sentence = isinstance(cell, str) and ("?" in cell or len(cell.split()) > 2)
            if sentence and name not in (*IMAGES, *VIDEOS, *ANSWERS, "task", "system"):
                raise UnusableRow(f"it has no question; if '{name}' is it, set data.columns.question={name}")
    exchange = {"question": as_text(fields[question], question) if question else "", "answer": fields[answer]}
    return read_chat(fields | exchange) or Chat([])


def _untyped(value: Any, parts: list[dict[str, Any]]) -> Any:
    """Turns the image and video parts of messages into text that marks their places, and collects them."""
    if isinstance(value, list):
        return [_untyped(item, parts) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") in ("image", "image_url", "input_image", "video", "video_url"):
        parts.append(value)
        return {"type": "text", "text": _PART}
    return {key: _untyped(item, parts) if key.lower() in ("content", "value") else item for key, item in value.items()}


def _source(part: dict[str, Any]) -> Any:
    source = first(part, ("image", "video", "path", "url", "image_url", "video_url"))
    return source["url"] if isinstance(source, dict) and "url" in source else source


def _mask_name(fields: dict[str, Any]) -> str | None:
    # The two short names have other uses, such as a segmentation mask's file.
    used = (name for name in FRAME_MASKS if isinstance(fields.get(name), list) or (fields.get(name) and "_" in name))
    return next(used, None)


def _mask(fields: dict[str, Any], count: int) -> list[bool]:
    if (name := _mask_name(fields)) is None:
        return [True] * count
    flags = [FLAGS.get(str(flag).lower()) for flag in fields[name]] if isinstance(fields[name], list) else []
    if len(flags) != count or None in flags:
        raise UnusableRow(f"'{name}' must be a list with true or false for each of the {count} images")
    return [bool(flag) for flag in flags]


def _as_list(cell: Any) -> Any:
    """A cell that only looks like a list stays as it is: a file's name may start with a bracket."""
    try:
        return parse_cell(cell, "") if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    except UnusableRow:
        return cell
