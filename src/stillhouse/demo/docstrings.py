"""The demo's inputs: real sentences that come with every Python, from the docstrings of its standard library."""

import ast
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

NOT_THE_LIBRARY = ("test", "idlelib", "turtledemo", "lib2to3", "distutils", "encodings", "site-packages")
SHORTEST, LONGEST = 4, 30  # words


def summaries() -> dict[str, str]:
    """The first sentence of each public function's and class's docstring, and the name of the first that has it."""
    library, found = Path(sysconfig.get_path("stdlib")), dict[str, str]()
    for file in sorted([*library.glob("[a-z]*.py"), *library.glob("[a-z]*/*.py")]):
        parts = file.relative_to(library).with_suffix("").parts
        if parts[0] in NOT_THE_LIBRARY:
            continue
        for name, docstring in _documented(ast.parse(file.read_bytes()), ".".join(parts).removesuffix(".__init__")):
            paragraph = " ".join(docstring.split("\n\n")[0].split())
            sentence = re.split(r"(?<=\.) (?=[A-Z])", paragraph)[0]
            if sentence[:1].isupper() and SHORTEST <= len(sentence.split()) <= LONGEST:
                found.setdefault(sentence, name)
    return found


def _documented(parent: ast.Module | ast.ClassDef, prefix: str) -> Iterator[tuple[str, str]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            yield f"{prefix}.{node.name}", ast.get_docstring(node) or ""
            if isinstance(node, ast.ClassDef):
                yield from _documented(node, f"{prefix}.{node.name}")
