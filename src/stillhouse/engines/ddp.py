"""Data parallelism: every rank holds everything, and gradients are reduced once per update."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stillhouse.config.schema import Recipe
from stillhouse.engines.single import Engine, T
from stillhouse.engines.world import World

SYNC_BUFFERS = "forward_sync_buffers"
if SYNC_BUFFERS not in inspect.signature(DistributedDataParallel).parameters:  # as in torch 2.10
    SYNC_BUFFERS = "broadcast_buffers"


class _WithSpare(nn.Module):
    """One weight that is never used. Without any, DDP tells the user on every rank to stop looking for them."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.root, self.spare = root, nn.Parameter(torch.zeros(1, device=next(root.parameters()).device))

    def forward(self, *arguments: Any) -> Any:
        return self.root(*arguments)


class Ddp(Engine):
    averages = True

    def __init__(self, recipe: Recipe, world: World, student: nn.Module) -> None:
        super().__init__(recipe, world, student)
        # Which weights are used can differ by rank: a micro-batch without images, an expert without tokens.
        options: dict[str, Any] = {"find_unused_parameters": True, "gradient_as_bucket_view": True, SYNC_BUFFERS: False}
        self.wrapped = DistributedDataParallel(_WithSpare(student), **options)

    def accumulate(self, work: Callable[..., tuple[Tensor, T]], *arguments: Any, last: bool) -> T:
        with nullcontext() if last else self.wrapped.no_sync():
            with self.autocast():
                loss, result = self.wrapped(work, *arguments)
            (loss * self.scaling.loss_scale).backward()
        return result

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=False)  # they are views of DDP's buckets; new ones would be a second copy
