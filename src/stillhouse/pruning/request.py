"""What the user asked `shrink` for, checked against the model's configuration before any weights load."""

import re
from dataclasses import dataclass
from typing import Any

from stillhouse.errors import InputError
from stillhouse.pruning.shape import Shape
from stillhouse.pruning.stack import parts_of

UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
POSITIONS_PER_SECOND = 50  # in Whisper's encoder


@dataclass
class Request:
    size: str | float | None
    sizes: dict[str, int]  # those given by hand, by axis. They are of `part`
    part: str | None
    vocabulary: int | None
    window: int | None  # seconds
    refit: bool
    tokens: int

    def fixed(self, part: str | None) -> dict[str, int]:
        return self.sizes if part == self.part else {}

    def check(self, config: Any) -> None:
        for axis, size in self.sizes.items():
            Shape(config, self.part).check(axis, size)
        if self.window is not None:
            if config.model_type != "whisper":
                raise InputError("--window is the length of the audio that Whisper hears at once. Remove it.")
            whole = config.max_source_positions // POSITIONS_PER_SECOND
            if not 1 <= self.window <= whole:
                raise InputError(f"--window is {self.window}, and the model's is {whole} seconds. Choose 1 to {whole}.")


def part_named(config: Any, encoder: bool) -> str | None:
    parts = parts_of(config)
    if encoder and len(parts) == 1:
        raise InputError(
            "--encoder chooses between Whisper's two parts, or a vision-language model's, and this model has one. "
            "Remove it."
        )
    return parts[0] if encoder else parts[-1]


def parameters_for(size: str | float, whole: int) -> int:
    """`size` is a share of `whole`, such as 0.6 or 60%, or a count, such as 80M."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+) ?([kmb%]?)", str(size).strip().lower().replace("_", ""))
    if not found or not float(found[1]):
        raise InputError(f"--size is '{size}'. Give a share of the model, such as 0.6, or a count, such as 80M.")
    number, unit = float(found[1]), found[2]
    if unit == "%":
        return int(number / 100 * whole)
    return int(number * whole) if not unit and number <= 1 else round(number * UNITS[unit])
