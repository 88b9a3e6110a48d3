"""Coordinates in a row's text, for models that count them in the pixels that they see, not in shares of the image."""

import re
from collections.abc import Sequence

from stillhouse.tasks.vision.frames import Size

ABSOLUTE_MODELS = ("qwen2_5_vl", "qwen2_5_omni_thinker")
_NUMBER = r"\d+(?:\.\d+)?"
_LIST = rf"\[\s*{_NUMBER}(?:\s*,\s*{_NUMBER})+\s*\]"
# Lists of x and y in turn, under a name that says so; Qwen's box and point tags.
NAMED = re.compile(
    rf"""(?<![a-z])(?:b?box(?:es)?|bounding[_ ]box|points?|polygon|coordinates?)(?:_2d)?["']?\s*[:=]\s*\[?\s*"""
    rf"(?P<lists>{_LIST}(?:\s*,\s*{_LIST})*)"
    rf"|<\|?box(?:_start\|)?>(?P<corners>[\d\s(),]+)"
    rf"""|<points?(?P<attributes>(?:\s+[xy]\d*="{_NUMBER}")+)""",
    re.IGNORECASE,
)
BARE = re.compile(r"[\[(]\s*(\d+)\s*,\s*(\d+)\s*\)?\s*,\s*\(?\s*(\d+)\s*,\s*(\d+)\s*[\])]")


def rescaled(text: str, old: Size, new: Size) -> str:
    """Coordinates of at most 1 are shares of the image, and stay."""

    def scale(found: re.Match[str]) -> str:
        start, end = found.start(found.lastgroup or 0) - found.start(), len(found[0])
        pieces = re.split(rf"(?<![xy\d])({_NUMBER})", found[0][start:end])
        numbers = list(map(float, pieces[1::2]))
        if max(numbers, default=0) <= 1 or len(numbers) % 2:
            return found[0]
        pieces[1::2] = [str(round(value * new[n % 2] / old[n % 2])) for n, value in enumerate(numbers)]
        return found[0][:start] + "".join(pieces)

    return text if old == new else NAMED.sub(scale, text)


def unnamed_box(text: str, sizes: Sequence[Size]) -> str | None:
    """Four numbers that may be a box in one of these images, though nothing says so."""
    for found in BARE.finditer(NAMED.sub("", text)):
        left, top, right, bottom = map(int, found.groups())
        if any(left + 8 <= right <= width and top + 8 <= bottom <= height for width, height in sizes):
            return found[0]
    return None
