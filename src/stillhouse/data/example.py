"""The unit of training data, the same for every task."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(slots=True)
class Example:
    tokens: np.ndarray  # [length] int32, not shifted
    supervised: np.ndarray  # [length] bool: this token is a target
    file: str
    line: int
    group: int  # examples of one group stay on one side of a held-out split; see `group_of`
    details: dict[str, Any] = field(default_factory=dict)  # what else the task needs, as JSON
    size: int = 0  # its cost in a forward pass, in tokens; 0 stands for its length
    task: str = ""
    difficulty: str = ""

    def __post_init__(self) -> None:
        self.size = self.size or len(self.tokens)


def group_of(content: str | bytes) -> int:
    """A 64-bit hash that is the same on every machine."""
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
