"""One forward pass's inputs and targets. It says, for any modality: the state at this position predicts this token."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from stillhouse.data.example import Example

FACTORS = ("weights", "class_weights", "ce_mask", "kd_mask")


@dataclass
class Batch:
    """Positions count along the model's hidden states with batch and sequence flattened together."""

    inputs: dict[str, Any]  # the model's keyword arguments
    positions: Tensor  # [rows] the supervised positions
    targets: Tensor  # [rows]
    example_ids: Tensor  # [rows] which of the collated examples each row belongs to
    state_positions: Tensor  # [real] the positions that are not padding, in the states that are matched
    matched: str | None = None  # the field of the model's output that is matched; None: the head's input
    teacher_inputs: dict[str, Any] | None = None  # arguments that differ for the teacher, besides token ids; None: omit
    weights: Tensor = None  # type: ignore[assignment]  # [rows] default: ones
    class_weights: Tensor = None  # type: ignore[assignment]  # [rows] on cross-entropy alone; default: ones
    tasks: Tensor = None  # type: ignore[assignment]  # [rows] default: zeros
    # For a teacher with coarser tokens, these take the place of `real` in hidden-state matching.
    pooled: Tensor | None = None  # [matches, span] the student's positions, whose mean is matched
    teacher_state_positions: Tensor | None = None  # [matches] the teacher's positions
    ce_mask: Tensor = None  # type: ignore[assignment]  # [rows] 0 where the student drew the target itself; default: ones
    # For a teacher with another tokenizer.
    teacher_positions: Tensor | None = None  # [rows] where it has read the same bytes
    kd_mask: Tensor = None  # type: ignore[assignment]  # [rows] 0 where there is no such position; default: ones
    # For the cache, whose entries are by example.
    examples: Sequence[Example] = ()
    lengths: Sequence[tuple[int, int]] = ()  # how many of `positions`, and of `real`, are each example's
    bare: bool = False  # `inputs` lack the media, whose features the cache will add
    decoded: dict[str, Any] = field(default_factory=dict)  # media read ahead, for what the cache lacks

    def __post_init__(self) -> None:
        for name in FACTORS:
            if getattr(self, name) is None:
                setattr(self, name, torch.ones(len(self.targets)))
        if self.tasks is None:
            self.tasks = torch.zeros_like(self.targets)

    @property
    def counts(self) -> Tensor:
        """[3] what the loss is divided by, once summed over an update: supervised rows, real and matched positions."""
        return torch.tensor(
            [
                len(self.targets),
                len(self.state_positions),
                len(self.state_positions if self.pooled is None else self.pooled),
            ]
        )

    def to(self, device: torch.device) -> "Batch":
        return Batch(**{one.name: moved(getattr(self, one.name), device) for one in fields(self)})

    def without_targets(self) -> "Batch":
        """The same forward pass with nothing to learn from, for a rank that must keep pace with the others."""
        names = [
            "positions",
            "targets",
            "example_ids",
            "state_positions",
            "tasks",
            "pooled",
            "teacher_state_positions",
            "teacher_positions",
        ]
        present = {name: value for name in (*names, *FACTORS) if (value := getattr(self, name)) is not None}
        return replace(self, **{name: value[:0] for name, value in present.items()})


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    return value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value
