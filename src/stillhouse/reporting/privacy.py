"""Keeps credentials and local paths out of what is made to be passed on."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(r"(^|[._-])((api|access|secret)_?key|token|secret|password|credentials?)$", re.IGNORECASE)
# Tokens of Hugging Face, W&B, GitHub, OpenAI and Anthropic, AWS key ids, and the login in an address.
SECRET = (
    r"\b(hf_[A-Za-z0-9]{30,}|wandb_v1_\w{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{32,}"
    r"|AKIA[A-Z0-9]{16})|(?<=://)[^/\s@:]+:[^/\s@]+(?=@)"
)
SHORTEST_SECRET = 12


def scrubber() -> Callable[[str], str]:
    """Hides what looks like a credential, and the values of such environment variables as HF_TOKEN."""
    known = [value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET]
    pattern = re.compile("|".join([*map(re.escape, known), SECRET]))
    return lambda text: pattern.sub(HIDDEN, text)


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
