"""Plain text: a file is one document, read in pieces."""

from collections.abc import Iterator
from pathlib import Path

from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import open_text, refuse_damage

PIECE_SIZE = 1 << 20


@reader("plain_text")
def read(path: Path) -> Iterator[Record | Problem]:
    with open_text(path) as file:
        line, text = 1, file.read(PIECE_SIZE + 1)
        if len(text) <= PIECE_SIZE and not text.strip():
            yield Problem(str(path), 1, "the file is empty")
            return
        while len(text) > PIECE_SIZE:
            end = _piece_end(text)
            yield Record(str(path), line, {"text": refuse_damage(text[:end], path, line)}, continues=True)
            line += text.count("\n", 0, end)
            text = text[end:] + file.read(end)
        yield Record(str(path), line, {"text": refuse_damage(text, path, line)})


def pieces(text: str) -> Iterator[str]:
    """A text that is in memory, cut where its file would be."""
    start = 0
    while len(text) - start > PIECE_SIZE:
        end = start + _piece_end(text[start : start + PIECE_SIZE + 1])
        yield text[start:end]
        start = end
    yield text[start:]


def _piece_end(text: str) -> int:
    """A corpus on one line, such as text8, is cut before a space, which tokenizers join to the next word."""
    return text.rfind("\n", 0, PIECE_SIZE) + 1 or max(text.rfind(" "), 0) or PIECE_SIZE
