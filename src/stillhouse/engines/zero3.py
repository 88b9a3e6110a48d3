"""ZeRO stage 3: the weights are sharded too. They are gathered block by block, as under FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed import utils as state_by_name
from torch import Tensor, nn

from stillhouse.config.schema import Recipe
from stillhouse.engines.blocks import even_out_backward
from stillhouse.engines.fsdp import inference, shard
from stillhouse.engines.single import T
from stillhouse.engines.world import World
from stillhouse.engines.zero import Zero
from stillhouse.errors import InputError


class Zero3(Zero):
    in_step = True

    def __init__(self, recipe: Recipe, world: World, student: nn.Module) -> None:
        self.plain_linear = nn.functional.linear  # DeepSpeed replaces it for the whole process
        try:
            super().__init__(recipe, world, student)
        except InputError:
            nn.functional.linear = self.plain_linear
            raise
        # DeepSpeed gathers at every module, and wants all ranks to call the same ones. Here each block gathers for
        # all that is in it, and the root for the rest, the head included.
        units = [(student, self.layout.rest), *((block, list(block.parameters())) for block in self.layout.blocks)]
        for unit, weights in units:
            for weight in weights:
                deepspeed.zero.register_external_parameter(unit, weight)
        self._unhook(set(student.modules()) - {unit for unit, _ in units})

    @classmethod
    def load_dtype(cls, recipe: Recipe, trains: bool) -> torch.dtype | str:
        return "auto"  # the weights stay mapped from their file until their block is cast and sharded

    def place(self, module: nn.Module) -> nn.Module:
        even_out_backward(module)
        for block in self.layout.blocks:
            self._shard(block, list(block.parameters()))
        self._shard(module, self.layout.rest)
        for buffer in module.buffers():
            buffer.data = buffer.data.to(self.world.device)
        return module

    def _shard(self, module: nn.Module, weights: list[nn.Parameter]) -> None:
        self.cast(weights, copy=True)  # DeepSpeed writes to them, which would copy the mapped file for good
        deepspeed.zero.Init(module, config_dict_or_path=self.config, dtype=self.dtype)

    def add_teacher(self, module: nn.Module) -> None:
        self.wrapped.empty_partition_cache()  # what the student's start-up tests gathered makes room
        shard(self, module, teaches=True)

    def is_matrix(self, weight: Any) -> bool:
        return len(weight.ds_shape) > 1

    def masters(self) -> list[Tensor]:
        return self.wrapped.optimizer.fp32_partitioned_groups_flat

    def infer(
        self, work: Callable[..., T], *arguments: Any, teacher: nn.Module | None = None, alone: bool = False
    ) -> T:
        if teacher is not None:
            with inference(teacher, alone):
                return super().infer(work, *arguments, teacher=teacher)
        if alone:
            with self._gathered(), torch.no_grad(), self.autocast():
                return work(*arguments)
        return super().infer(work, *arguments)

    @contextmanager
    def _gathered(self) -> Iterator[None]:
        """The whole student, with nothing that would tell DeepSpeed how often it is called."""
        self.wrapped.empty_partition_cache()
        before = self._unhook(set(self.layout.blocks))
        with deepspeed.zero.GatheredParameters(list(self.student.parameters())):
            yield
        for hooks, content in before:
            hooks.clear()
            hooks.update(content)

    def _unhook(self, modules: set[nn.Module]) -> list[tuple[dict[int, Any], dict[int, Any]]]:
        """Removes DeepSpeed's hooks. Returns each table of hooks, with what it held."""
        owner = self.wrapped.optimizer.parameter_offload
        theirs = {handle.id for handle in (*owner.forward_hooks, *owner.backward_hooks)}
        tables = [(hooks, dict(hooks)) for one in modules for hooks in (one._forward_pre_hooks, one._forward_hooks)]
        for hooks, content in tables:
            for key in content.keys() & theirs:
                del hooks[key]
        return tables

    def whole(self, weight: nn.Parameter, key: str | None = None) -> Tensor:
        if weight.requires_grad:
            return super().whole(weight, key)
        with deepspeed.zero.GatheredParameters([weight]):
            return weight.detach().clone()

    def weights(self, root: nn.Module) -> dict[str, Tensor]:
        self.wrapped.empty_partition_cache()  # a prefetch may be under way
        return super().weights(root)

    def restore(self, read: Callable[[str], Tensor], names: list[str], scalars: dict[str, float], step: int) -> None:
        self.wrapped.empty_partition_cache()  # gathered copies would go stale
        super().restore(read, names, scalars, step)

    def set_state(self, weight: Any, value: Tensor, key: str | None = None) -> None:
        """DeepSpeed's own setters for whole tensors fail where the ranks do not divide the size."""
        size = weight.ds_tensor.numel()
        part = value.flatten()[self.world.rank * size : (self.world.rank + 1) * size]
        part = nn.functional.pad(part, (0, size - len(part)))
        if key:
            state_by_name.safe_set_local_optimizer_state(weight, part, key)
        else:
            state_by_name.safe_set_local_fp32_param(weight, part)
            weight.ds_tensor.data.copy_(part)

    def close(self) -> None:
        super().close()
        nn.functional.linear = self.plain_linear
