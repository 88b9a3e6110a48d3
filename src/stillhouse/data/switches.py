"""Fields that no task reads, but that change what a row means: a switch, a weight, a split or a medium."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from stillhouse.data.records import UnusableRow

FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
ANSWERS = {"yes": True, "no": False}
# The words of a field's name that say whether a row is wanted when it is true.
WANTED = {
    *("label", "weight", "loss", "train", "trainable", "training", "learn", "supervise", "supervised", "keep", "use"),
    *("usable", "include", "included", "enabled", "active", "valid", "good", "ok", "correct", "correctness", "chosen"),
    *("accept", "accepted", "approved", "like", "liked", "desirable", "preferred", "pass", "passed", "success"),
    *("successful", "verified", "selected", "reward"),
}
UNWANTED = {
    *("skip", "skipped", "ignore", "ignored", "exclude", "excluded", "drop", "dropped", "discard", "discarded", "bad"),
    *("reject", "rejected", "deleted", "removed", "disabled", "invalid", "wrong", "incorrect", "dislike", "disliked"),
    *("undesirable", "failed", "masked"),
}
FILLERS = {"is", "was", "to", "do", "should", "for", "in", "on", "row", "sample", "example", "turn", "reply", "answer"}
FILLERS |= {
    "response",
    "completion",
    "compute",
    "calculate",
    "flag",
    "scale",
    "kto",
    "tag",
    "user",
    "has",
    "the",
    "this",
}
SPLIT_FIELDS = {"split", "set", "subset", "partition", "fold", "phase", "stage", "usage"}
SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
SPLIT_FLAGS = {"is_test": "test", **dict.fromkeys(("is_val", "is_validation", "is_dev", "is_eval"), "validation")}
LABELS = {"label", "labels", "class", "target", "sentiment", "intent", "emotion", "ner", "y"}
TOPICS = {"category", "topic", "tag", "tags", "rating", "stars", "score", "is", "spam", "polarity", "type"}
IDS = {"id", "idx", "index", "uuid", *SPLIT_FIELDS}
MEDIA_WORDS = {"image", "images", "img", "picture", "photo", "video", "videos", "audio", "audios", "wav"}
MEDIA_FILE = re.compile(
    r"data:(image|video|audio)/.*|.+\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|jpe?g|png|webp|bmp|gif|tiff?|avif"
    r"|wav|flac|mp3|m4a|ogg|opus)(\?.*)?",
    re.IGNORECASE | re.DOTALL,
)


@lru_cache(maxsize=4096)
def name_words(name: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", name))


@lru_cache(maxsize=4096)
def polarity(name: str) -> int:
    """1 if a true value of this field asks for the row, as in `is_correct`; -1 if it asks to leave it out; else 0."""
    words = name_words(name) - FILLERS
    if negated := bool(words & {"no", "not", "dont"}):
        words -= {"no", "not", "dont"}
    if words > {"mask"} and words - {"mask"} <= WANTED:  # `loss_mask` is 1 where the loss counts; `mask` is unclear
        words -= {"mask"}
    if not words or not words <= WANTED | UNWANTED:
        return 0
    return -1 if bool(words & UNWANTED) != negated else 1


def as_flag(value: Any) -> bool | None:
    """True or false however a format spells it, or None for any other value."""
    if not isinstance(value, str | int | float):
        return None
    return {0.0: False, 1.0: True}.get(float(value)) if _is_number(value) else FLAGS.get(str(value).strip().lower())


def turned_off(fields: dict[str, Any]) -> str | None:
    """The field that marks a row or a reply as not to be learnt. Raises UnusableRow for a weight that is not 0 or 1."""
    for name, value in fields.items():
        if not (sign := polarity(name)) or not isinstance(value, str | int | float):
            continue
        flag = ANSWERS.get(str(value).strip().lower(), as_flag(value))
        if flag is (sign < 0):
            return name
        if flag is None and _is_number(value) and (float(value) < 0 or name_words(name) & {"weight", "loss"}):
            raise UnusableRow(f"its '{name}' is {value}, and a weight must be 0 or 1")
    return None


def split_of(fields: dict[str, Any]) -> tuple[str, str] | None:
    """The field that assigns the row to a split, and that split."""
    for name, value in fields.items():
        if isinstance(value, str) and name_words(name) & SPLIT_FIELDS:
            words = name_words(value[:40].lower())
            if len(named := [split for split, spellings in SPLIT_WORDS.items() if words & spellings]) == 1:
                return name, named[0]
        elif name in SPLIT_FLAGS and as_flag(value):
            return name, SPLIT_FLAGS[name]
    return None


def label_column(fields: dict[str, Any]) -> str | None:
    """The field that holds a text's class. A corpus may have a `category` too, but then among other notes."""
    others = [name for name in fields if name not in ("text", "task", "difficulty") and not name_words(name) & IDS]
    named = (name for name in others if name_words(name) & (LABELS | TOPICS if len(others) == 1 else LABELS))
    return next(named, None)


def stray_media(fields: dict[str, Any], read: Collection[str] = ()) -> str | None:
    """A field, other than those that are `read`, that holds or names an image, a video or a recording."""
    for name, cell in fields.items():
        if name in read:
            continue
        cell = cell[0] if isinstance(cell, list) and cell else cell
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path") or cell.get("url") or (b"" if cell.get("array") else None)
        if isinstance(cell, bytes):
            return name
        if (
            isinstance(cell, str)
            and cell.strip()
            and (name in MEDIA_WORDS or MEDIA_FILE.fullmatch(cell.strip()[:4096]))
        ):
            return name
    return None


def _is_number(value: Any) -> bool:
    try:
        return float(value) == float(value)
    except (ValueError, OverflowError):
        return False
