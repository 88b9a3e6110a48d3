"""What a run caches, and what it does not and why: for its first messages, `check` and the `cache` command."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from stillhouse.config import schema
from stillhouse.data.example import Example

if TYPE_CHECKING:
    from stillhouse.caching.store import Shelf, Store

log = logging.getLogger(__name__)


def home(settings: schema.Cache) -> Path:
    return Path(settings.dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "stillhouse").expanduser()


class Cached(Protocol):
    """Something frozen whose outputs are on a shelf."""

    @property
    def shelf(self) -> "Shelf | None": ...

    @property
    def fixed_bytes(self) -> int:
        """What it stores once, whatever the examples."""

    def has(self, example: Example, training: bool) -> bool: ...

    def bytes_for(self, examples: Sequence[Example], training: bool) -> int:
        """About what the examples' entries take."""


class Cache:
    def __init__(self, store: "Store | None") -> None:
        """`store` is None if the cache is switched off."""
        self.store = store
        self.parts: list[Cached] = []
        self.held: list[str] = []  # the parts, in words
        self.reasons: list[str] = []  # what is not cached, and why

    def add(self, part: Cached, name: str) -> None:
        self.parts.append(part)
        self.held.append(name)

    def announce(self) -> None:
        if self.store is None:
            return
        if self.held:
            log.info("Caching %s in %s", " and ".join(dict.fromkeys(self.held)), self.store.home)
        for reason in dict.fromkeys(self.reasons):
            log.log(logging.WARNING if self.store.required else logging.INFO, reason)
