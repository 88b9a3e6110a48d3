"""Makes the driving tasks' rows from annotations: BDD100K's frame labels, and the frame at which an accident starts.

As `data.train`, a row gives every task that it can; as `data.tasks.NAME.train`, only that one. A row with an answer of
its own keeps it, unless `vision.derive` lists the task. Outside a task's own data it then gives both.

A BDD100K frame gives `scene`, such as "weather: clear; road: city street; light: night". It is easy with up to 10
labelled objects, medium with up to 25, and otherwise hard. A clip gives the rows below. Times count from the start of
the accident, in units of `vision.horizon`, so a prediction never shows the accident's first frame.

    Task         Shows                                Answer              Difficulty
    accident     the frame at 0.5; at 0               yes                 easy; hard
                 the first frame; the frame at -1     no                  easy; medium
    prediction   -1 to 0; -1.5 to -0.5                yes. A van skids.   easy; hard
                 the first unit; -3 to -2             no                  medium; hard (if the clip starts by -3)
    description  -1 to 1                              A van skids.        easy

A clip without an accident gives two easy `no` rows each for `accident` and `prediction`. A row whose own answer about
an accident contradicts its start frame is skipped.
"""

import re
from typing import Any

from stillhouse.data.columns import VIDEOS, WINDOW
from stillhouse.data.records import UnusableRow
from stillhouse.tasks.text.formats import as_text
from stillhouse.tasks.vision.frames import Video, thinned
from stillhouse.tasks.vision.rows import RowReader, first, has_reply, whole_number
from stillhouse.tasks.vision.scoring import UNDEFINED, words

QUESTIONS = {
    "scene": "Give the weather, the road type and the light.",
    "accident": "Does this frame show an accident? Answer yes or no.",
    "description": "Describe what happens.",
    "prediction": "These frames are in order. Is an accident about to happen? Answer yes or no, then describe it.",
}
SCENE = {"weather": "weather", "road": "scene", "light": "timeofday"}  # our fields, and BDD100K's attributes
# Where BDD100K's archives put the frames, from `labels/` and from `labels/det_20/`.
BDD_FOLDERS = [f"{up}images/100k/{split}" for up in ("../", "../../") for split in ("train", "val")]
NOT_OBJECTS = ("lane", "drivable area")
CROWDS = {"easy": 10, "medium": 25}  # the most labelled objects in a frame of each difficulty
START = "accident_start_frame"
FIELDS = (START, "description", "attributes", "name")
UNLABELLED = re.compile(rf"(?<=\w:) ?{UNDEFINED}(?=[;,.\n<]|$)")

Fields = dict[str, Any]


def derived_rows(fields: Fields, manifest: str, task: str, reader: RowReader) -> list[Fields] | None:
    """The rows that this one's annotations give, or None if it stands for itself. `task` is its source's, or ""."""
    is_frame = isinstance(fields.get("attributes"), dict) and "name" in fields
    if not is_frame and not (START in fields and first(fields, VIDEOS)):
        return None
    offered = ["scene"] if is_frame else ["accident", "description", "prediction"]
    unnamed = task in ("", "mix")
    wanted = [name for name in offered if unnamed or task == name]
    if unnamed and fields.get("task") in offered:
        wanted = [fields["task"]]
    if has_reply(fields):
        if not (wanted := [name for name in wanted if name in reader.settings.derive]):
            return None
    elif not wanted:
        raise UnusableRow(f"its annotations give the task {' or '.join(offered)}, not '{task}'; name the task so")
    rows = [_scene(fields)] if is_frame else _clip(fields, reader.video(first(fields, VIDEOS), manifest), reader)
    own = {"difficulty": fields["difficulty"]} if fields.get("difficulty") not in (None, "") else {}
    if not (rows := [row | own | {"question": QUESTIONS[row["task"]]} for row in rows if row["task"] in wanted]):
        lacking = "it has no 'description'" if wanted == ["description"] else "its accident starts in the first frame"
        raise UnusableRow(f"it gives no row for the task {wanted[0]}: {lacking}")
    return [fields, *rows] if has_reply(fields) and unnamed and fields.get("task") not in offered else rows


def unlabelled(text: str) -> list[tuple[int, int]]:
    """In an answer of named fields, the spans of the values that the annotators left open."""
    return [found.span() for found in UNLABELLED.finditer(text)]


def _scene(fields: Fields) -> Fields:
    given = {ours: as_text(fields["attributes"].get(theirs) or "", theirs) for ours, theirs in SCENE.items()}
    values = {name: " ".join(value.lower().split()) or UNDEFINED for name, value in given.items()}
    if set(values.values()) == {UNDEFINED}:
        raise UnusableRow("its weather, scene and timeofday are all undefined")
    labels = fields.get("labels") or []
    if not isinstance(labels, list) or not all(isinstance(label, dict) for label in labels):
        raise UnusableRow("'labels' is not a list of objects")
    objects = sum(label.get("category") not in NOT_OBJECTS for label in labels)
    return {
        "task": "scene",
        "image": fields["name"],
        "answer": "; ".join(f"{name}: {value}" for name, value in values.items()),
        "difficulty": next((name for name, most in CROWDS.items() if objects <= most), "hard"),
    }


def _clip(fields: Fields, video: Video, reader: RowReader) -> list[Fields]:
    """The nearer a frame or a window is to where its answer would change, the harder it is."""
    video.need_times()
    settings, times = reader.settings, video.times
    horizon, last = settings.horizon, len(times) - 1
    text = as_text(fields.get("description") or "", "description").strip()
    rows: dict[Any, Fields] = {}  # in a short clip, two rules may pick the same frames

    def add(task: str, numbers: list[int], answer: str, difficulty: str) -> None:
        if numbers:
            row = {"task": task, "video": video, "frame_numbers": numbers, "answer": answer, "difficulty": difficulty}
            rows.setdefault((task, *numbers), row)

    def window(start: float, end: float) -> list[int]:
        if video.at(start) >= video.at(end):
            return []
        return thinned(video.window(max(0.0, start), end, settings.fps), settings.max_frames)

    frame = _start_frame(fields[START], last)
    _check_annotation(fields, happens=frame is not None)
    if frame is None:
        for number in (0, last):
            add("accident", [number], "no", "easy")
        for end in (horizon, times[-1] - horizon):  # nothing is known of the time after the clip
            add("prediction", window(end - horizon, end), f"no. {text}" if text else "no", "easy")
        add("description", window(0, times[-1] + 1) if text else [], text, "easy")
        return list(rows.values())

    start, yes = times[frame], f"yes. {text}" if text else "yes"
    add("accident", [min(last, video.at(start + horizon / 2))], "yes", "easy")
    add("accident", [frame], "yes", "hard")
    if frame:
        add("accident", [0], "no", "easy")
        add("accident", [min(frame - 1, video.at(start - horizon))], "no", "medium")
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


def _start_frame(value: Any, last: int) -> int | None:
    if str(value).strip().lower() in ("", "none", "null", "nan", "na", "n/a", "-1", "-1.0"):
        return None
    if not 0 <= (frame := whole_number(value, START)) <= last:
        raise UnusableRow(f"'{START}' is {frame}, but the video has frames 0 to {last}")
    return frame
