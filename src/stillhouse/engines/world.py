"""The ranks of a run, and the few things that they do together outside an engine."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from stillhouse.config.engine import launcher_number
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError, StillhouseError, first_line
from stillhouse.terminal import silenced

T = TypeVar("T")
# gloo raises plain RuntimeErrors.
LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Timed out waiting")


class LostRank(StillhouseError):
    """Another rank died or fell silent. The cause is in that rank's own error, if it has one."""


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
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except StillhouseError as error:
                outcome[0] = error
        if self.size > 1:
            distributed.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], StillhouseError):
            raise outcome[0]
        return outcome[0]


@contextmanager
def join_world(recipe: Recipe, rendezvous: str = "env://") -> Iterator[World]:
    """Joins the launcher's ranks, or the process group that the program has."""
    engine, joined = recipe.engine, distributed.is_available() and distributed.is_initialized()
    rank, size = (distributed.get_rank(), distributed.get_world_size()) if joined else _launched(recipe, rendezvous)
    grouped = size > 1 or engine.kind != "ddp"
    world = World(choose_device(engine.device, grouped), rank, size)
    if not grouped:
        yield world
        return
    quiet = silenced() if rank > 0 else nullcontext()
    try:
        with quiet, _local_rank(), _group(world, None if joined else rendezvous, engine.timeout):
            yield world
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or LOST.search(str(error))):
            raise
        reason = re.sub(r"^\[\S+\] ", "", first_line(error))  # without the place in gloo's source
        raise LostRank(
            f"Lost contact with another rank: {reason}\nIf that rank failed, its own message says why; if "
            "it is only slow, raise engine.timeout. The same command resumes from the last checkpoint."
        ) from error


def _launched(recipe: Recipe, rendezvous: str) -> tuple[int, int]:
    rank, size = launcher_number("RANK") or 0, recipe.engine.world_size()
    if size > 1 and launcher_number("WORLD_SIZE") is None:
        raise InputError(
            "engine.ranks starts ranks for `train`, `check` and `cache` only. Remove it, and start them with torchrun."
        )
    needed = ("RANK", "MASTER_ADDR", "MASTER_PORT") if size > 1 and rendezvous == "env://" else ()
    if missing := [name for name in needed if not os.environ.get(name)]:
        raise InputError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start with torchrun, or unset it.")
    if rank >= size:
        raise InputError(f"This is rank {rank}, but WORLD_SIZE is {size}. Start with torchrun, or fix either.")
    return rank, size


@contextmanager
def _group(world: World, rendezvous: str | None, timeout: int) -> Iterator[None]:
    if rendezvous is None:
        yield
        return
    cuda = world.device.type == "cuda"
    meeting: dict[str, Any] = {"init_method": rendezvous} if world.size > 1 else {"store": distributed.HashStore()}
    distributed.init_process_group(
        "nccl" if cuda else "gloo",
        rank=world.rank,
        world_size=world.size,
        timeout=timedelta(seconds=timeout),
        device_id=world.device if cuda else None,
        **meeting,
    )
    ended_well = False
    try:
        yield
        ended_well = True
    finally:
        if ended_well or not cuda or world.size == 1:  # NCCL's shutdown would wait for ranks that are still at work
            distributed.destroy_process_group()


@contextmanager
def _local_rank() -> Iterator[None]:
    """DeepSpeed needs one. Left behind, it would make other libraries take this process for a launched one."""
    missing = "LOCAL_RANK" not in os.environ
    os.environ.setdefault("LOCAL_RANK", "0")
    try:
        yield
    finally:
        if missing:
            del os.environ["LOCAL_RANK"]


def choose_device(name: str, grouped: bool = False) -> torch.device:
    """In a process group, each rank takes the GPU of its LOCAL_RANK. MPS has no collectives."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and not grouped, "cpu": True}
    if name == "auto":
        name = next(kind for kind, found in present.items() if found)
    if name == "mps" and grouped:
        raise InputError("engine.device is mps, which cannot be shared or sharded. Use cpu, or one rank with ddp.")
    if not present[name]:
        raise InputError(f"engine.device is {name}, but torch finds no such device. Check its build, or use auto.")
    if name != "cuda" or not grouped:
        return torch.device(name)
    local = launcher_number("LOCAL_RANK") or 0
    if local >= torch.cuda.device_count():
        raise InputError(f"Local rank {local} has no GPU: there are {torch.cuda.device_count()}. Start fewer ranks.")
    torch.cuda.set_device(local)
    return torch.device(name, local)


def choose_precision(name: Any, device: torch.device) -> Any:
    """Never bf16 on a CPU by default: without units for it, its matmuls can be 100 times slower than fp32's."""
    if device.type != "cuda":
        return "fp32" if name == "auto" else name
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and not native:
        raise InputError("engine.precision is bf16, which this GPU lacks. Use fp16 or fp32.")
    return name if name != "auto" else "bf16" if native else "fp16"
