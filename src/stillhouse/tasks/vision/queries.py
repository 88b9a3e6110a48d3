"""`predict`'s inputs as rows: images, videos, folders of frames, manifests and questions."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.config.schema import Data
from stillhouse.data.columns import VIDEOS
from stillhouse.data.readers import reader_for
from stillhouse.data.records import Problem, Record
from stillhouse.data.sources import Source
from stillhouse.errors import InputError
from stillhouse.tasks.text.formats import ROLES
from stillhouse.tasks.vision import rows
from stillhouse.tasks.vision.driving import QUESTIONS, START
from stillhouse.tasks.vision.frames import IMAGE_SUFFIXES, VIDEO_SUFFIXES, images_in
from stillhouse.tasks.vision.rows import TURNS, first, has_reply

PLAIN_QUESTION = "Describe what you see."
STAND_IN = "?"  # the reply of a row that has none: only what comes before it is used


def queries(
    inputs: Sequence[str], data: Data, open_rows: Callable[[str], Source], slides: bool = False
) -> Iterator[tuple[str, Record]]:
    """With files among the inputs, the one other input is asked about each. Without any, each input is a prompt.

    Each row comes with its name: the input, or `FILE:LINE` in a manifest. If a window `slides` over videos, a folder
    is a video, and one without a question or a task is asked for a `prediction`.
    """
    texts = [word for word in inputs if not _is_file(word)]
    if len(texts) == len(inputs):
        for number, text in enumerate(texts, 1):
            yield text, Record("input", number, {"question": text, "answer": STAND_IN})
        return
    if len(texts) > 1:
        raise InputError(f"'{texts[0]}' and '{texts[1]}' are not files. Give one question, in quotation marks.")

    def question(task: str) -> str:
        prompted = task in data.tasks and data.tasks[task].prompt
        return texts[0] if texts else QUESTIONS.get(task, "" if prompted else PLAIN_QUESTION)

    def about_windows(fields: dict[str, Any]) -> dict[str, Any]:
        is_asked = texts or first(fields, (*rows.QUESTIONS, *TURNS)) is not None
        task = data.task or str(fields.get("task") or ("" if is_asked else "prediction"))
        # As in `eval`, a driving task's question takes the place of an annotated clip's own.
        own = (*rows.QUESTIONS, *TURNS) if START in fields and task in QUESTIONS else ()
        rest = {name: value for name, value in fields.items() if name not in (START, *own)}
        return _answerable(rest, question(task)) | {"task": task, START: fields.get(START)}

    for word in (word for word in inputs if word not in texts):
        path = Path(word).expanduser().absolute()
        if not path.exists():
            raise InputError(f"{path}: no such file. Check the path.")
        if slides and (path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES):
            yield word, Record(str(path), 1, about_windows({"video": str(path)}))
            continue
        if path.is_dir() or not reader_for(path):
            asked = {"question": question(data.task or ""), "answer": STAND_IN}
            yield word, Record(str(path), 1, _shown(path) | asked)
            continue
        for record in open_rows(str(path)).records():
            if isinstance(record, Problem):
                raise InputError(f"{record.file}, line {record.line}: {record.reason}. Fix the row.")
            fields = record.fields
            if slides and names_one_video(fields):
                yield f"{word}:{record.line}", replace(record, fields=about_windows(fields))
                continue
            if not data.task and has_reply(fields):  # one output for the row, not one for each task derived from it
                fields = {name: value for name, value in fields.items() if name != START}
            fields = _answerable(fields, question(data.task or str(fields.get("task") or "")))
            yield f"{word}:{record.line}", replace(record, fields=fields)


def names_one_video(fields: dict[str, Any]) -> bool:
    """And leaves the choice of its frames open."""
    video = first(fields, VIDEOS)
    return video is not None and not isinstance(video, list) and first(fields, ["frame_numbers"]) is None


def _is_file(word: str) -> bool:
    """A missing file must not pass for a question."""
    named = word.lower().endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)) or reader_for(Path(word)) is not None
    return os.path.exists(os.path.expanduser(word)) or (named and " " not in Path(word).name)  # noqa: PTH110, PTH111


def _shown(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        return {"video" if path.suffix.lower() in VIDEO_SUFFIXES else "image": str(path)}
    if not (frames := images_in(path)):
        raise InputError(f"{path} holds no images. Name a folder of frames, an image, a video or a manifest.")
    return {"images": list(map(str, frames))}


def _answerable(fields: dict[str, Any], question: str) -> dict[str, Any]:
    for name in TURNS[:3]:
        turns = fields.get(name)
        if isinstance(turns, list) and turns and isinstance(turns[-1], dict):
            last = {key.strip().lower(): value for key, value in turns[-1].items()}
            asks = ROLES.get(str(last.get("role", last.get("from"))).strip().lower()) == "user"
            return fields | {name: [*turns, {"role": "assistant", "content": STAND_IN}]} if asks else fields
    if START in fields or "attributes" in fields:
        return fields
    own = first(fields, (*rows.QUESTIONS, "text") if "answer" in fields else rows.QUESTIONS)
    asked = {"question": question} if own is None else {}
    return fields | asked | ({} if has_reply(fields) else {"answer": STAND_IN})
