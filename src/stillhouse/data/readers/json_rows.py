"""JSON rows: one object a line, an array of objects, or indented objects in a row. The content tells which."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TextIO

import ijson

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow, reader
from stillhouse.decoding import CHUNK, damage, open_text
from stillhouse.errors import InputError, first_line

# Files joined with `cat` keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
BLANK = " \t\n\ufeff\x1a"
NOT_BLANK = re.compile(f"[^{BLANK}]")
SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# Read by line, such a file would give those inner objects that happen to fit on one line as its rows.
COMMENT_FIRST = re.compile(r"((//|/\*|#|```).*\n\s*)+(\[|\{ *\n)")
TOO_DEEP = f"the row is nested more than {rows.MAX_NESTING} levels deep"
MAX_PYTHON_CELL = 1_000_000  # Python's parser takes hundreds of bytes for each character
# Python writes a missing value as NaN, which is not JSON.
PYTHON_NAN = re.compile(r'(?<=[^\\]": )NaN(?=\s*([,}]|$))|(?<=[^\\]":)NaN(?=[,}])')
Events = Iterator[tuple[int, str, Any]]  # ijson's events and values, each with its line
ROW_REMEDY = "Write one object a line, or a bare array of objects, and split long documents."


@reader("json_rows")
def read(path: Path) -> Iterator[Record | Problem]:
    with open_text(path) as file:
        head = file.read(CHUNK).lstrip(BLANK)
        file.seek(0)
        if COMMENT_FIRST.match(head):
            raise InputError(f"{path}:1: a comment or a code fence comes before the JSON. Remove it.")
        if head.startswith("[") or _starts_indented(head):
            yield from _read_stream(path, file, in_array=head.startswith("["))
        else:
            yield from _read_lines(path, file)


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

    def build(self, event: str, value: Any, events: Events) -> Any:
        """The value that begins with this event."""
        if not event.startswith("start"):
            return value
        items = []
        for _, inner, value in events:
            if inner.startswith("end"):
                break
            items.append(self.build(inner, value, events))
        return items if event == "start_array" else self._object(list(zip(items[::2], items[1::2], strict=True)))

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
        if reason := damage(text):
            raise UnusableRow(reason)
        if self.repeated is not None:
            raise UnusableRow(f"the key {self.repeated!r} appears twice in one object")
        if text.count("{") + text.count("[") > rows.MAX_NESTING and _nesting(value) > rows.MAX_NESTING:
            raise UnusableRow(TOO_DEEP)
        if SURROGATE_ESCAPE.search(text) and (reason := damage(json.dumps(value, ensure_ascii=False))):
            raise UnusableRow(reason)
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
            found = [Problem(str(path), line, damage(text) or _cause(error) + column)]
        yield from found


def _read_stream(path: Path, file: TextIO, in_array: bool) -> Iterator[Record | Problem]:
    """Rows that may span lines. No row can be found after a syntax error, so it is fatal."""
    parser, events = _Parser(path), _events(path, file, in_array)
    for line, event, value in islice(events, in_array, None):
        if event == "end_array":
            continue
        parser.repeated = None
        try:
            row = parser.build(event, value, events)
            text = json.dumps(row, ensure_ascii=False)
            yield Record(str(path), line, parser.fields(row, text))
        except UnusableRow as reason:
            yield Problem(str(path), line, str(reason))


def _events(path: Path, file: TextIO, in_array: bool) -> Events:
    events = ijson.sendable_list()
    # The C back ends refuse integers over 64 bits, and turn half of a character into a question mark.
    parse = ijson.get_backend("python").basic_parse_coro(events, use_float=True, multiple_values=not in_array)
    line, depth, row_size = 1, 0, 0
    try:
        for text in iter(lambda: file.readline(CHUNK), ""):
            if (row_size := row_size + len(text)) > rows.MAX_ROW_SIZE:
                raise rows.too_large(path, line, ROW_REMEDY)
            # A bad byte becomes the escape of a lone surrogate, so that only its row is lost.
            parse.send(PYTHON_NAN.sub("null", text.strip("\x1a") or " ").encode(errors="backslashreplace"))
            for event, value in events:
                depth += event.startswith("start") - event.startswith("end")
                if depth > 2 * rows.MAX_NESTING:
                    raise InputError(f"{path}:{line}: {TOO_DEEP}. Remove it.")
                row_size = row_size if depth > in_array else 0
                yield line, event, value
            events.clear()
            line += text.endswith("\n")
        parse.close()
    except (ijson.JSONError, ValueError, StopIteration) as error:
        raise InputError(
            f"{path}:{line}: invalid JSON ({first_line(error)}). Correct the file, or copy it again if it is cut "
            'short. Each row must be an object, such as {"messages": [...]}.'
        ) from error
    finally:
        with suppress(ijson.JSONError, ValueError):  # it complains of being left half way
            parse.close()
