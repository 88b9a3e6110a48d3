"""What a cell of a label column holds: a class, several, a number or a list, whether its file has types or not."""

import ast
import json
import math
import re
from typing import Any

from stillhouse.data.records import UnusableRow

WHOLE = re.compile(r"-?\d+\.0+")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def is_empty(cell: Any) -> bool:
    """pandas writes a missing value as NaN."""
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str) and not cell.strip())


def class_name(cell: Any) -> str:
    """The same for 7, 7.0 and "7", and for true and "TRUE", as formats differ in how they keep those."""
    if isinstance(cell, dict | list | bytes) or is_empty(cell):
        raise UnusableRow("a label must be a name or a number")
    name = str(cell).strip()
    if name.lower() in ("true", "false"):
        return name.lower()
    return name.partition(".")[0] if WHOLE.fullmatch(name) else name


def is_number(cell: Any) -> bool:
    return not isinstance(cell, bool) and bool(NUMBER.fullmatch(str(cell).strip()))


def number(cell: Any) -> float:
    if not is_number(cell) or not math.isfinite(float(cell)):
        advice = "; write it with a decimal point and no other mark" if re.search(r"\d,\d", str(cell)) else ""
        raise UnusableRow(f"the label {str(cell)[:40]!r} is not a finite number{advice}")
    return float(cell)


def unpacked(cell: Any) -> Any:
    """A list or mapping that a CSV file holds as JSON or, from pandas, as Python. Any other cell stays as it is."""
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list | dict) else cell
    return cell


def probabilities(cell: Any) -> dict[str, float]:
    found = unpacked(cell)
    if not isinstance(found, dict) or not all(is_number(p) and 0 <= float(p) <= 1 for p in found.values()):
        raise UnusableRow("probabilities must map each class to a number from 0 to 1")
    return {class_name(name): float(p) for name, p in found.items()}
