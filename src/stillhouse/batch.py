"""One micro-batch's inputs and targets. It says, for any task: the state at this position predicts this target."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from stillhouse.data.example import Example
from stillhouse.models.devices import to_device

FACTORS = ("weights", "class_weights", "ce_mask", "kd_mask")
PER_TARGET = ("positions", "targets", "example_ids", "tasks", "teacher_positions", *FACTORS)
PER_STATE = ("state_positions", "pooled", "teacher_state_positions")


class Role(IntEnum):
    """Of a text in an embedding model's batch. A scored pair's first text and a query are followed by their partner."""

    OTHER = 0
    SCORED = 1
    QUERY = 2
    PASSAGE = 3


@dataclass
class Batch:
    """Positions count along the model's hidden states with batch and sequence flattened together."""

    inputs: dict[str, Any]  # the model's keyword arguments
    positions: Tensor  # [rows] the supervised positions
    targets: Tensor  # [rows] token or class ids; for other losses, anything [rows, ...]
    example_ids: Tensor  # [rows] which of the collated examples each row belongs to
    state_positions: Tensor  # [states] the positions that are not padding, in the states that are matched
    matched: str | None = None  # the field of the model's output that is matched; None: the head's input
    teacher_inputs: dict[str, Any] | None = None  # arguments that differ for the teacher; a value of None omits one
    # Each [rows], and ones by default.
    weights: Tensor = None  # type: ignore[assignment]  # on the whole loss
    class_weights: Tensor = None  # type: ignore[assignment]  # on cross-entropy alone
    ce_mask: Tensor = None  # type: ignore[assignment]  # 0 where the target is not the data's own
    kd_mask: Tensor = None  # type: ignore[assignment]  # 0 where the teacher has no such position
    tasks: Tensor = None  # type: ignore[assignment]  # [rows] each row's place among `data.tasks`; default: zeros
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else a task tells its own loss terms
    # For a teacher with coarser tokens, these take the place of `state_positions` in hidden-state matching.
    pooled: Tensor | None = None  # [matches, span] the student's positions, whose mean is matched
    teacher_state_positions: Tensor | None = None  # [matches]
    # For a teacher with another tokenizer.
    teacher_positions: Tensor | None = None  # [rows] where it has read the same bytes
    # For teachers and the cache, whose entries are by example.
    examples: Sequence[Example] = ()
    epoch: int | None = None  # None in validation
    lengths: Sequence[tuple[int, int]] = ()  # how many of `positions`, and of `state_positions`, are each example's
    without_media: bool = False  # the frozen encoder's features will be added in their place
    decoded: dict[str, Any] = field(default_factory=dict)  # prefetched media, for what the cache lacks

    def __post_init__(self) -> None:
        for name in FACTORS:
            if getattr(self, name) is None:
                setattr(self, name, torch.ones(len(self.targets)))
        if self.tasks is None:
            self.tasks = torch.zeros(len(self.targets), dtype=torch.long)

    def extra(self, name: str) -> Tensor:
        """One of `extras` that has a row for each target."""
        return self.extras[name][: len(self.targets)]

    def to(self, device: torch.device) -> "Batch":
        return Batch(**{one.name: moved(getattr(self, one.name), device) for one in fields(self)})

    def without_targets(self) -> "Batch":
        """The same forward pass with nothing to learn from, for a rank that must keep pace with the others."""
        names = [name for name in (*PER_TARGET, *PER_STATE) if getattr(self, name) is not None]
        return replace(self, **{name: getattr(self, name)[:0] for name in names})


def moved(value: Any, device: torch.device) -> Any:
    if type(value) is dict:  # not a model's output, which must keep its class
        return {key: moved(item, device) for key, item in value.items()}
    return to_device(value, device) if isinstance(value, Tensor) else value
