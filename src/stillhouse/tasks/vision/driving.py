"""Makes the driving tasks' rows from annotations: BDD100K's frame labels, and the frame at which an accident starts.

As `data.train`, a row gives every task that it can; as `data.tasks.NAME.train`, only that one. A row with an answer of
its own keeps it, unless `vision.derive` lists the task. Outside a task's own data it then gives both.

A BDD100K frame gives `scene` and, where they are named, the other tasks of bdd100k.py. A clip gives the rows below.
Times count from the start of the accident, in units of `vision.horizon`, so a prediction never shows its first frame.

    Task         Shows                                Answer              Difficulty
    accident     the frame at 0.5; at 0               yes                 easy; hard
                 the first frame; the frame at -1     no                  easy; medium
    prediction   -1 to 0; -1.5 to -0.5                yes. A van skids.   easy; hard
                 the first unit; -3 to -2             no                  medium; hard (if the clip starts by -3)
    description  -1 to 1                              A van skids.        easy

A clip without an accident gives two easy `no` rows each for `accident` and `prediction`. A row whose own answer about
an accident contradicts its start frame is skipped.

With `vision.stride`, `prediction` has every window up to the accident instead. One that ends after -1 is a `yes`. It is
hard if it ends from -2 to -0.5, and otherwise easy.
"""

import re
from typing import Any

from stillhouse.data.columns import VIDEOS, WINDOW
from stillhouse.data.records import UnusableRow
from stillhouse.tasks.text.formats import as_text
from stillhouse.tasks.vision import bdd100k
from stillhouse.tasks.vision.frames import Video, thinned
from stillhouse.tasks.vision.rows import RowReader, first, has_reply, whole_number
from stillhouse.tasks.vision.scoring import UNDEFINED, words

QUESTIONS = {
    **bdd100k.QUESTIONS,
    "accident": "Does this frame show an accident? Answer yes or no.",
    "description": "Describe what happens.",
    "prediction": "These frames are in order. Is an accident about to happen? Answer yes or no, then describe it.",
}
# Where BDD100K's archives put the frames, from `labels/` and from `labels/det_20/`.
BDD_FOLDERS = [f"{up}images/100k/{split}" for up in ("../", "../../") for split in ("train", "val")]
START = "accident_start_frame"
LEAD = "seconds_to_accident"  # of a sliding window: from its end, or None in a clip without an accident
FIELDS = (START, "description", "attributes", "name")
UNLABELLED = re.compile(rf"(?<=\w:) ?{UNDEFINED}(?=[;,.\n<]|$)")

Fields = dict[str, Any]


def derived_rows(fields: Fields, manifest: str, task: str, reader: RowReader) -> list[Fields] | None:
    """The rows that this one's annotations give, or None if it stands for itself. `task` is its source's, or ""."""
    unnamed = task in ("", "mix")
    named = [*reader.settings.derive, fields.get("task")] if unnamed else [task]
    optional = [name for name in bdd100k.OPTIONAL if name in named]
    is_frame = "name" in fields and (isinstance(fields.get("attributes"), dict) or (optional and "labels" in fields))
    if not is_frame and not (START in fields and first(fields, VIDEOS)):
        return None
    offered = ["scene", *optional] if is_frame else ["accident", "description", "prediction"]
    wanted = [name for name in offered if unnamed or task == name]
    if unnamed and fields.get("task") in offered:
        wanted = [fields["task"]]
    if has_reply(fields):
        if not (wanted := [name for name in wanted if name in reader.settings.derive]):
            return None
    elif not wanted:
        known = " or ".join(bdd100k.QUESTIONS if is_frame else offered)
        raise UnusableRow(f"its annotations give the task {known}, not '{task}'; name the task so")
    if is_frame:
        rows = bdd100k.rows(fields, wanted)
    else:
        rows = _clip(fields, reader.video(first(fields, VIDEOS), manifest), reader)
    own = {"difficulty": fields["difficulty"]} if fields.get("difficulty") not in (None, "") else {}
    if not (rows := [row | own | {"question": QUESTIONS[row["task"]]} for row in rows if row["task"] in wanted]):
        lacking = "it has no 'description'" if wanted == ["description"] else "its accident starts in the first frame"
        raise UnusableRow(f"it gives no row for the task {wanted[0]}: {lacking}")
    return [fields, *rows] if has_reply(fields) and unnamed and fields.get("task") not in offered else rows


def unlabelled(text: str) -> list[tuple[int, int]]:
    """In an answer of named fields, the spans of the values that the annotators left open."""
    return [found.span() for found in UNLABELLED.finditer(text)]


def _clip(fields: Fields, video: Video, reader: RowReader) -> list[Fields]:
    """The nearer a frame or a window is to where its answer would change, the harder it is."""
    video.need_times()
    settings, times = reader.settings, video.times
    horizon, last = settings.horizon, len(times) - 1
    text = as_text(fields.get("description") or "", "description").strip()
    rows: dict[Any, Fields] = {}  # in a short clip, two rules may pick the same frames

    def add(task: str, numbers: list[int], answer: str, difficulty: str, **more: Any) -> None:
        if numbers:
            row = {"task": task, "video": video, "frame_numbers": numbers, "answer": answer, "difficulty": difficulty}
            rows.setdefault((task, *numbers), row | more)

    def window(start: float, end: float) -> list[int]:
        if video.at(start) >= video.at(end):
            return []
        return thinned(video.window(max(0.0, start), end, settings.fps), settings.max_frames)

    def slide(stride: float, accident: float | None) -> None:
        for begin, end in video.spans(horizon, stride, 0, video.duration if accident is None else accident):
            lead = None if accident is None else round(accident - end, 6)
            answer = no if lead is None else yes if lead < horizon else "no"
            difficulty = "hard" if lead is not None and horizon / 2 <= lead < 2 * horizon else "easy"
            add("prediction", window(begin, end), answer, difficulty, **{LEAD: lead})

    frame = start_frame(fields[START], last)
    _check_annotation(fields, happens=frame is not None)
    yes, no = (f"{word}. {text}" if text else word for word in ("yes", "no"))
    if frame is None:
        for number in (0, last):
            add("accident", [number], "no", "easy")
        if settings.stride:
            slide(settings.stride, None)
        else:
            for end in (horizon, times[-1] - horizon):  # nothing is known of the time after the clip
                add("prediction", window(end - horizon, end), no, "easy")
        add("description", window(0, times[-1] + 1) if text else [], text, "easy")
        return list(rows.values())

    start = times[frame]
    add("accident", [min(last, video.at(start + horizon / 2))], "yes", "easy")
    add("accident", [frame], "yes", "hard")
    if frame:
        add("accident", [0], "no", "easy")
        add("accident", [min(frame - 1, video.at(start - horizon))], "no", "medium")
    if settings.stride:
        slide(settings.stride, start)
    else:
        add("prediction", window(start - horizon, start), yes, "easy")
        add("prediction", window(start - 1.5 * horizon, start - horizon / 2), yes, "hard")
        if start >= 3 * horizon:  # windows that end between one and two horizons before it are too close to call
            add("prediction", window(0, horizon), "no", "medium")
            add("prediction", window(start - 3 * horizon, start - 2 * horizon), "no", "hard")
    add("description", window(start - horizon, start + horizon) if text else [], text, "easy")
    return list(rows.values())


def _check_annotation(fields: Fields, happens: bool) -> None:
    if name := next((name for name in WINDOW if first(fields, [name]) is not None), None):
        raise UnusableRow(f"'{name}' is not read beside '{START}', which is about the whole clip; remove it")
    about_accident = {"accident", "crash", "collision"} & set(words(str(fields.get("question"))))
    if about_accident and words(str(fields.get("answer")))[:1] == ["no" if happens else "yes"]:
        raise UnusableRow(f"its answer contradicts its '{START}', which is {'set' if happens else 'empty'}")


def start_frame(value: Any, last: int) -> int | None:
    if str(value).strip().lower() in ("", "none", "null", "nan", "na", "n/a", "-1", "-1.0"):
        return None
    if not 0 <= (frame := whole_number(value, START)) <= last:
        raise UnusableRow(f"'{START}' is {frame}, but the video has frames 0 to {last}")
    return frame
