"""A tagger's row as a text, its words' places in it and their tags: from token lists, spans or dot-brackets."""

import re
from collections.abc import Sequence
from typing import Any

from stillhouse.data.records import UnusableRow
from stillhouse.tasks.heads import cells
from stillhouse.tasks.heads.columns import is_span

Places = list[tuple[int, int]]  # each word's first character, and the one after its last

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Han characters are a word each
# Python's \w leaves out combining marks, such as the vowel signs of Indic scripts.
MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff\u0e31-\u0e4e"
WORD = re.compile(rf"[{UNSPACED}]|(?:(?![{UNSPACED}])[\w{MARKS}])+|\S")
ENTITY_TAG = re.compile(r"[BIESLU]-.+")


def as_list(cell: Any) -> list[Any]:
    """A list, or a text whose items are divided by spaces."""
    value = cells.unpacked(cell)
    if isinstance(value, str):
        return value.split()
    if not isinstance(value, list):
        raise UnusableRow("tokens and tags must be lists")
    return value


def joined(tokens: Sequence[Any]) -> tuple[str, Places]:
    places, start = [], 0
    for token in map(str, tokens):
        places.append((start, start + len(token)))
        start += len(token) + 1
    return " ".join(map(str, tokens)), places


def split(text: str, borders: Sequence[int] = ()) -> Places:
    """Words and punctuation marks. No word runs over one of the `borders`."""
    ends = sorted({*borders, len(text)})
    parts = zip([0, *ends], ends, strict=False)
    return [word.span() for start, end in parts for word in WORD.finditer(text, start, end)]


def tagged(text: str, cell: Any, letters: bool) -> tuple[Places, list[str]]:
    """The words of a text that came whole, with their tags. With `letters`, each character is a word."""
    value = cells.unpacked(cell)
    every_letter = [(place, place + 1) for place in range(len(text))]
    if isinstance(value, list) and all(map(is_span, value)):
        spans = sorted(_span(item, text) for item in value)
        places = every_letter if letters else split(text, [border for span in spans for border in span[:2]])
        return places, _tags_of_spans(places, spans)
    if letters:  # RNAfold puts the energy after the structure
        return every_letter, checked(list(value.split()[0]) if isinstance(value, str) else value, every_letter)
    places = [word.span() for word in re.finditer(r"\S+", text)]
    return places, checked(value, places)


def checked(cell: Any, places: Places) -> list[str]:
    tags = [cells.class_name(tag) for tag in as_list(cell)]
    if len(tags) != len(places):
        raise UnusableRow(f"it has {len(places)} tokens and {len(tags)} tags")
    return tags


def entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and last word, by the rules of the CoNLL evaluation."""
    from seqeval.metrics.sequence_labeling import get_entities

    bilou = {"L-": "E-", "U-": "S-"}
    return get_entities([bilou.get(tag[:2], tag[:2]) + tag[2:] if ENTITY_TAG.fullmatch(tag) else "O" for tag in tags])


def _span(item: Any, text: str) -> tuple[int, int, str]:
    """As spaCy, Prodigy, doccano and Label Studio write them."""
    quoted = None
    if isinstance(item, dict):
        names = [item[key] for key in ("label", "labels", "type", "entity", "entity_group", "tag") if key in item]
        name = names[0] if names else None
        name = name[0] if isinstance(name, list) and len(name) == 1 else name
        quoted = item.get("text")
        item = [item.get("start", item.get("start_offset")), item.get("end", item.get("end_offset")), name]
    start, end, name = item
    if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text)):
        raise UnusableRow(f"the span from {start} to {end} is not inside the text's {len(text)} characters")
    if isinstance(quoted, str) and quoted.strip() != text[start:end].strip():
        raise UnusableRow(f"the span from {start} to {end} covers {text[start:end]!r}, and not its text {quoted!r}")
    return start, end, cells.class_name(name)


def _tags_of_spans(places: Places, spans: list[tuple[int, int, str]]) -> list[str]:
    tags = ["O"] * len(places)
    for start, end, name in spans:
        inside = [number for number, (first, last) in enumerate(places) if start <= first and last <= end]
        if not inside:
            raise UnusableRow(f"the span from {start} to {end} holds no word")
        if any(tags[number] != "O" for number in inside):
            raise UnusableRow(f"the span from {start} to {end} overlaps another, and a word can have only one tag")
        for number in inside:
            tags[number] = f"{'B' if number == inside[0] else 'I'}-{name}"
    return tags
