"""Keeps credentials and local paths out of what is made to be passed on."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from stillhouse.credentials import HIDDEN, SECRET_NAME, scrubber


def scrubbed(content: Any) -> Any:
    """Each text in nested JSON values. Once they are encoded, an escape such as `\\n` would hide a token's start."""
    scrub = scrubber()

    def walk(value: Any) -> Any:
        if isinstance(value, dict):
            return {walk(key): walk(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(walk, value))
        return scrub(value) if isinstance(value, str) else value

    return walk(content)


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Of a flat recipe. A DeepSpeed configuration, for one, can hold a tracker's key."""
    scrub = scrubber()
    return {
        key: value if not isinstance(value, str) else HIDDEN if SECRET_NAME.search(key) else scrub(value)
        for key, value in settings.items()
    }


def short_name(name: str) -> str:
    """A hub id as it is, and a local path by its end: its name, after its folder's where that says too little."""
    path = PurePath(name)
    if not path.is_absolute():
        return name
    if path.name == "model":
        return path.parent.name
    plain = re.match(r"(train|val|test|dev|eval|data|manifest|metadata|\*)", path.name, re.IGNORECASE)
    private = path.parent == PurePath(os.path.expanduser("~"))  # noqa: PTH111
    return f"{path.parent.name}/{path.name}" if plain and path.parent.name and not private else path.name
