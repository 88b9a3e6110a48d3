"""The YAML of recipes and overrides: 1.2's scalars, keys as they are typed, and limits on what aliases expand to.

A key such as `true:` or `1:` is text, and a section without keys is absent. A key that takes true or false also takes
`yes` and `no`. Tabs count as spaces, but may not indent a file that also indents with spaces or has a `|` or `>` block.
A key may stand once, so `optim.lr` beside `lr` under `optim` is refused. The file may have any encoding of data files.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from stillhouse.decoding import read_settings
from stillhouse.errors import InputError, first_line

MAX_ALIASES = 1000
MAX_VALUES = 100_000
MAX_NESTING = 100
TAG = "tag:yaml.org,2002:"
# `1e-4` is a number. `no`, `010`, 2026-01-15 and 2026_01_15 stay text.
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
REMEDIES = {
    "found character '\\t'": "Indent with spaces, not tabs.",
    "found character '`'": "Remove the code fence.",
    "escape": "Put a Windows path in single quotation marks.",
    "mapping values": "Check the indentation, and quote a value that holds ': '.",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[str | None, list[Any]] = {}
    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            self.aliases += 1
            if self.aliases > MAX_ALIASES:
                raise _fault(f"more than {MAX_ALIASES:,} aliases. Write the values out", self.peek_event())
        return super().compose_node(parent, index)

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, and PyYAML nowhere."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            blank = 1
            while self.peek(blank) in " \t":
                blank += 1
            indents = not self.buffer[self.pointer - self.column : self.pointer].strip(" -")
            if indents and not self.flow_level and self.peek(blank) not in "#\n\0":
                return
            self.forward(blank)
            super().scan_to_next_token()


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that `_Loader` would read as a number."""


for _name, _pattern in SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(TAG + _name, re.compile(f"^(?:{_pattern})$"), None)


def dump(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_value(text: str, key: str) -> Any:
    try:
        return _parse(text)[0]
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{key}: cannot read '{text}' ({error.problem}). Check its brackets and quotes.") from None


def read_file(path: Path) -> tuple[Any, dict[str, int]]:
    """The content, and the line of each dotted key."""
    try:
        text = read_settings(path.expanduser())
    except (OSError, RuntimeError) as error:  # RuntimeError is pathlib's for an unknown ~user.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the recipe {path}: {cause}. Overrides are key=value.") from None
    try:
        return _parse(_with_plain_spaces(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = next((f" {remedy}" for sign, remedy in REMEDIES.items() if sign in str(error.problem)), "")
        opened = error.context_mark and re.search("flow|quoted", error.context or "")
        within = f" Check the bracket or quotation mark on line {error.context_mark.line + 1}." if opened else ""  # type: ignore[union-attr]
        raise InputError(f"{path}{line}: {error.problem}.{remedy or within}") from None


def _with_plain_spaces(text: str) -> str:
    """Fixes the layout that editors and web pages leave, unless the same characters may be part of a text."""
    if re.search(r"[:-]\s+[|>][\d+-]*\s*(#.*)?$", text, re.MULTILINE):
        return text
    layout = re.compile(r"^[ \xa0]*(-[ \xa0]+)?([\w.]+:[ \xa0]*)?", re.MULTILINE)
    text = layout.sub(lambda found: found[0].replace("\xa0", " "), text)
    if re.search(r"^ [ \t]*[^\s#]", text, re.MULTILINE):  # beside spaces, a tab's width is anyone's guess
        return text
    return re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)


def _parse(text: str) -> tuple[Any, dict[str, int]]:
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, {}
        lines = _checked(root)
        return loader.construct_document(root), lines
    except yaml.reader.ReaderError as error:
        place = yaml.Mark("", 0, text.count("\n", 0, error.position), 0, None, 0)
        raise yaml.MarkedYAMLError(problem=f"a control character, {error.character:#x}", problem_mark=place) from None
    except RecursionError:
        raise yaml.MarkedYAMLError(problem=f"it is nested more than {MAX_NESTING} levels deep") from None
    except (ValueError, KeyError, AttributeError, IndexError) as error:  # as PyYAML has them for `!!int x` and its kin
        raise yaml.MarkedYAMLError(problem=f"a value does not fit its type ({first_line(error)})") from None


def _checked(root: yaml.Node) -> dict[str, int]:
    """Follows the aliases before anything is built, since `<<` copies. Returns the line of each dotted key."""
    lines: dict[str, int] = {}
    pending, count = [("", root, 0)], 0
    while pending:
        place, node, depth = pending.pop()
        if depth > MAX_NESTING:
            raise _fault(f"it is nested more than {MAX_NESTING} levels deep, or an alias holds itself", node)
        for name, start, child in _children(node):
            if (count := count + 1) > MAX_VALUES:
                raise _fault(f"with its aliases it has more than {MAX_VALUES:,} values", node)
            lines[place + name] = start.start_mark.line + 1
            pending.append((f"{place}{name}."[:200], child, depth + 1))
    return lines


def _children(node: yaml.Node) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    if isinstance(node, yaml.SequenceNode):
        yield from ((str(number), child, child) for number, child in enumerate(node.value))
    seen = set()
    for key, child in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode) or len(key.value) > 1000:
            raise _fault("a key must be a short name. Quote a value that starts with a bracket", key)
        if key.value in seen:
            raise _fault(f"the key '{key.value}' appears twice", key)
        seen.add(key.value)
        key.tag = key.tag if key.tag == f"{TAG}merge" else f"{TAG}str"  # a class may be named true, or 1
        yield key.value, key, child


def _fault(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
