"""The ranks of a run, and the few things that they do together outside an engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from stillhouse.errors import InputError, StillhouseError
from stillhouse.recipe.schema import Recipe

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU."""
        if self.size > 1:
            values = values.to(self.device, copy=True)
            distributed.all_reduce(values)
        return values.cpu()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = work()
            except StillhouseError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, StillhouseError):
            raise outcome
        return outcome


@contextmanager
def join_world(recipe: Recipe) -> Iterator[World]:
    """Also resolves `engine.precision` for the device."""
    world = World(choose_device(recipe.engine.device))
    recipe.engine.precision = choose_precision(recipe.engine.precision, world.device)
    yield world


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, found in present.items() if found))
    if not present[name]:
        raise InputError(f"engine.device is {name}, but torch finds no such device. Check its build, or use auto.")
    return torch.device(name)


def choose_precision(name: Any, device: torch.device) -> Any:
    """Never bf16 on a CPU by default: without units for it, its products can be 100 times slower than fp32's."""
    if device.type != "cuda":
        return "fp32" if name == "auto" else name
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and not native:
        raise InputError("engine.precision is bf16, which this GPU lacks. Use fp16 or fp32.")
    return name if name != "auto" else "bf16" if native else "fp16"
