"""JSON rows: one object a line, an array of objects, or indented objects in a row. The content tells which."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.decoding import CHUNK, open_text
from stillhouse.errors import InputError

# Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
BLANK = " \t\n\ufeff\x1a"
NOT_BLANK = re.compile(f"[^{BLANK}]")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
SURROGATE = re.compile("[\ud800-\udfff]")
# Read by line, such a file would give those inner objects that happen to fit on one line as its rows.
COMMENT_FIRST = re.compile(r"((//|/\*|#|```).*\n\s*)+(\[|\{ *\n)")
TOO_DEEP = f"the row is nested more than {rows.MAX_NESTING} levels deep"
MAX_PYTHON_CELL = 1_000_000  # Python's parser takes hundreds of bytes for each character
ROW_REMEDY = "Write one object a line, or a bare array of objects, and split long documents."


def read(path: Path) -> Iterator[Record | Problem]:
    with open_text(path) as file:
        head = file.read(CHUNK).lstrip(BLANK)
        file.seek(0)
        if COMMENT_FIRST.match(head):
            raise InputError(f"{path}:1: a comment or a code fence comes before the JSON. Remove it.")
        by_line = not head.startswith("[") and not _starts_indented(head)
        yield from _read_lines(path, file) if by_line else _Stream(path, file).read()


def parse_cell(text: str, name: str) -> Any:
    """The list or object that a cell spells: in JSON or, as pandas writes it to CSV, in Python. Raises UnusableRow."""
    parser, text = _Parser(Path()), text.strip()
    try:
        try:
            value = parser.decoder.decode(text)
        except ValueError:
            if len(text) > MAX_PYTHON_CELL or _joins_strings(text):
                raise
            value = json.loads(json.dumps(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError):
        raise UnusableRow(f"'{name}' is text that is not valid JSON") from None
    return parser.fields({"cell": value}, text)["cell"]


def _joins_strings(text: str) -> bool:
    """NumPy prints ['a' 'b'], which Python would read as ['ab']."""
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    kinds = [token.type for token in tokens if token.type != tokenize.NL]
    return (tokenize.STRING, tokenize.STRING) in pairwise(kinds)


def _starts_indented(head: str) -> bool:
    """Whether the first object spans lines. A broken first row of a JSONL file does not."""
    try:
        return "\n" in head[: json.JSONDecoder().raw_decode(head)[1]]
    except (ValueError, RecursionError):
        return re.match(r'\{\s*\n\s*"', head) is not None


class _Parser:
    """Parses one row. A repeated key is noted rather than raised, so that the row's end is still found."""

    def __init__(self, path: Path) -> None:
        self.file = str(path)
        self.repeated: str | None = None
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object, strict=False)

    def parse(self, text: str, start: int, line: int) -> tuple[Record | Problem, int]:
        self.repeated = None
        value, end = self.decoder.raw_decode(text, start)
        try:
            return Record(self.file, line, self.fields(value, text[start:end])), end
        except UnusableRow as reason:
            return Problem(self.file, line, str(reason)), end

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value: dict[str, Any] = {}
        for name, item in pairs:
            if name in value:
                self.repeated = name
            value[name] = item
        return value

    def fields(self, value: Any, text: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise UnusableRow(f'the row is not a JSON object such as {{"text": ...}}: it begins {text[:20]!r}')
        if self.repeated is not None:
            raise UnusableRow(f"the key {self.repeated!r} appears twice in one object")
        if text.count("{") + text.count("[") > rows.MAX_NESTING and _nesting(value) > rows.MAX_NESTING:
            raise UnusableRow(TOO_DEEP)
        if SURROGATE_ESCAPE.search(text) and SURROGATE.search(json.dumps(value, ensure_ascii=False)):
            raise UnusableRow("a string holds half of a character (a lone surrogate), which cannot be tokenized")
        return dict(zip(rows.field_names(value), value.values(), strict=True))


def _nesting(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _cause(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
    return TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits"


def _read_lines(path: Path, file: TextIO) -> Iterator[Record | Problem]:
    parser = _Parser(path)
    for line, text in rows.lines(path, file, ROW_REMEDY):
        # Two objects share a line where a file without a last line end was joined to another.
        text, end, found = text.rstrip(BLANK + ","), 0, []
        try:
            while start := NOT_BLANK.search(text, end):
                row, end = parser.parse(text, start.start(), line)
                found.append(row)
        except (ValueError, RecursionError) as error:
            column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
            found = [Problem(str(path), line, _cause(error) + column)]
        yield from found


class _Stream:
    """Rows that may span lines, through a sliding window. No row can be found after a syntax error, so it is fatal."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file, self.parser = path, file, _Parser(path)
        self.text, self.position, self.line = "", 0, 1

    def read(self) -> Iterator[Record | Problem]:
        if self._peek() != "[":
            while self._peek():
                yield self._row()
                self._take(",")
            return
        self._take("[")
        while not self._take("]"):
            if not self._peek():
                raise self._broken("the array is never closed, so the file is cut short", "Copy it again.")
            yield self._row()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._broken("invalid JSON: a comma or ] should come before this", "Correct the file.")
        if self._peek():
            raise self._broken("more follows the array", 'Make each row an object, such as {"messages": [...]}.')

    def _row(self) -> Record | Problem:
        while True:
            try:
                row, end = self.parser.parse(self.text, self.position, self.line)
            except json.JSONDecodeError as error:
                # The window's edge shows as an open string, or as an error within a token's length of the edge.
                at_edge = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if at_edge and self._extend():
                    continue
                self.line += error.doc.count("\n", self.position, error.pos)
                raise self._broken(_cause(error), "Correct the file, or copy it again if it is cut short.") from error
            except (ValueError, RecursionError) as error:
                raise self._broken(_cause(error), "Remove the row.") from error
            # A bare number may go on past the edge.
            if isinstance(row, Record) or end < len(self.text) - 16 or not self._extend():
                self._advance(end)
                return row

    def _extend(self) -> bool:
        """Doubles what is left of the window, so that a long row is parsed only a few times."""
        held = len(self.text) - self.position
        if held > rows.MAX_ROW_SIZE:
            raise rows.too_large(self.path, self.line, ROW_REMEDY)
        if more := self.file.read(min(max(CHUNK, held), rows.MAX_ROW_SIZE + 1 - held)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while not (found := NOT_BLANK.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, character: str) -> bool:
        if taken := self._peek() == character:
            self.position += 1
        return taken

    def _broken(self, cause: str, remedy: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {cause}. {remedy}")
