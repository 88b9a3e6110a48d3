"""Plain text: a file is one document, read in pieces."""

from collections.abc import Iterator
from pathlib import Path

from stillhouse.data.readers.decoding import open_text
from stillhouse.data.records import Problem, Record

PIECE_SIZE = 1 << 20


def read(path: Path) -> Iterator[Record | Problem]:
    with open_text(path) as file:
        line, text = 1, file.read(PIECE_SIZE + 1)
        if len(text) <= PIECE_SIZE and not text.strip():
            yield Problem(str(path), 1, "the file is empty")
            return
        while len(text) > PIECE_SIZE:
            # A corpus on one line, such as text8, is cut before a space, which tokenizers join to the next word.
            end = text.rfind("\n", 0, PIECE_SIZE) + 1 or max(text.rfind(" "), 0) or PIECE_SIZE
            yield Record(str(path), line, {"text": text[:end]}, continues=True)
            line += text.count("\n", 0, end)
            text = text[end:] + file.read(end)
        yield Record(str(path), line, {"text": text})
