"""What a head answers to one row."""

import json
from typing import Any

from stillhouse.tasks.heads.cells import is_empty


class Answer(str):
    """The line that `predict` prints."""

    fields: dict[str, Any]  # the answer in full, such as the label with its probabilities
    columns: dict[str, Any]  # the row's own


def as_json(columns: dict[str, Any]) -> dict[str, Any]:
    """Dates become text, and embedded media their size."""

    def shown(value: Any) -> str:
        return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)

    filled = {name: None if is_empty(value) else value for name, value in columns.items()}
    return json.loads(json.dumps(filled, default=shown))
