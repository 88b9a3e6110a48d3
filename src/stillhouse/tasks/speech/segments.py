"""Which part of a recording a row means: its times and its channel, under the names that corpora give them."""

import math
import re
from functools import lru_cache
from typing import Any

from stillhouse.data.columns import is_filled
from stillhouse.data.records import UnusableRow

ROLES = {
    **dict.fromkeys(("offset", "start", "begin", "onset"), "start"),
    **dict.fromkeys(("end", "stop"), "end"),
    **dict.fromkeys(("duration", "dur"), "duration"),
}
# Seconds in each. A count of samples or frames says nothing without its rate.
UNITS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("sample", "samples", "frame", "frames"), math.nan),
}
TIME = re.compile(
    rf"(?:audio|segment|seg|clip|utterance|utt|time|t)?(?P<role>{'|'.join(ROLES)})(?:timestamp|time|ts)?(?:in)?"
    rf"(?P<unit>{'|'.join(UNITS)})"
)
CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
CHANNEL = re.compile(r"(audio_?)?(channel|chan|ch)(_?(id|index|idx|number))?")
SIDES = {"left": 0, "l": 0, "a": 0, "right": 1, "r": 1, "b": 1}


@lru_cache(maxsize=1024)
def _time_field(name: str) -> tuple[str, float] | None:
    found = TIME.fullmatch(re.sub("[^a-z]", "", name))
    return (ROLES[found["role"]], UNITS[found["unit"]]) if found else None


def is_time_field(name: str) -> bool:
    return _time_field(name) is not None


def is_exact(fields: dict[str, Any]) -> bool:
    """An `offset` is into this very file. Other times may say where a clip that is cut already came from."""
    return "offset" in fields


def segment_of(fields: dict[str, Any]) -> tuple[float, float | None]:
    """The start and the length in seconds. A duration alone describes the file."""
    times = [(name, *found) for name in fields if (found := _time_field(name))]
    if not any(role == "start" for _, role, _ in times):
        return 0.0, None
    given: dict[str, tuple[str, float]] = {}
    for name, role, unit in sorted(
        times, key=lambda one: (math.isnan(one[2]), one[0] not in ROLES, one[0] != "offset")
    ):
        if is_filled(fields[name]):
            given.setdefault(role, (name, unit))
    if "duration" in given and "end" in given and math.isnan(given["duration"][1]):
        del given["duration"]
    seconds = {role: _seconds(fields[name]) * unit for role, (name, unit) in given.items()}
    offset, length, end = (seconds.get(role, 0.0) for role in ("start", "duration", "end"))
    if end and not length:
        length = end - offset or math.nan
    if not (0 <= offset < math.inf and 0 <= length < math.inf):
        shown = ", ".join(f"{name} {fields[name]!r}" for name, _ in given.values())
        raise UnusableRow(f"the segment's start, duration and end must be seconds, such as 1.5, in order, not {shown}")
    return offset, length or None


def _seconds(value: Any) -> float:
    if clock := CLOCK.fullmatch(str(value).strip()):
        hours, minutes, seconds = clock.groups("0")
        return int(hours) * 3600 + int(minutes) * 60 + float(seconds.replace(",", "."))
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def channel_of(fields: dict[str, Any]) -> int | None:
    """Counted from 0. Any other value, such as the name of a broadcaster's channel, is none."""
    for name in filter(CHANNEL.fullmatch, fields):
        value = fields[name][0] if isinstance(fields[name], list) and len(fields[name]) == 1 else fields[name]
        word = str(value).strip().lower().removesuffix(".0")
        if word in SIDES or re.fullmatch(r"\d{1,2}", word):
            return SIDES[word] if word in SIDES else int(word)
    return None
