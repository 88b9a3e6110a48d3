"""FSDP2: weights, gradients and the optimizer's state are sharded by rows, and a block is gathered while it runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from stillhouse.config.schema import Recipe
from stillhouse.engines.blocks import even_out_backward, lay_out
from stillhouse.engines.single import Engine, T
from stillhouse.errors import InputError


class Fsdp(Engine):
    in_step = True

    @classmethod
    def load_dtype(cls, recipe: Recipe, trains: bool) -> torch.dtype | str:
        return "auto"  # the weights stay mapped from their file until their block is cast and sharded

    def place(self, module: nn.Module) -> nn.Module:
        even_out_backward(module)
        return shard(self, module, teaches=False)

    def add_teacher(self, module: nn.Module) -> None:
        shard(self, module, teaches=True)

    def infer(
        self, work: Callable[..., T], *arguments: Any, teacher: nn.Module | None = None, alone: bool = False
    ) -> T:
        with inference(self.student if teacher is None else teacher, alone):
            return super().infer(work, *arguments, teacher=teacher)

    def gradients(self) -> list[Tensor]:
        return [cast(DTensor, gradient).to_local() for gradient in super().gradients()]

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        own = torch.tensor(super().gradient_norm(gradients), dtype=torch.float64)
        return math.sqrt(self.world.sum(own.square()).item())

    def whole(self, weight: nn.Parameter, key: str | None = None) -> Tensor:
        tensor = super().whole(weight, key).to(self.world.device)
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def load(self, weight: nn.Parameter, value: Tensor, state: dict[str, Tensor], step: int) -> None:
        like = cast(DTensor, weight)

        def part(whole: Tensor) -> Tensor:
            if whole.shape != weight.shape:  # such as a scalar, which every rank holds
                return whole
            return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to(weight.device)

        super().load(weight, part(value), {key: part(tensor) for key, tensor in state.items()}, step)


def shard(engine: Engine, root: nn.Module, teaches: bool) -> nn.Module:
    """Block by block, so that no rank ever holds the whole model.

    The student's loss reads the teacher's head after the teacher's forward pass, so a teacher's rest stays whole.
    """
    device, layout = engine.world.device, lay_out(root)
    if scalars := [name for name, weight in root.named_parameters() if weight.ndim == 0]:
        raise InputError(f"FSDP2 cannot shard the scalar weight {scalars[0]}. Use ddp, or ZeRO stage 1 or 2.")
    options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (engine.world.size,))}
    if engine.dtype == torch.bfloat16:  # halves what is gathered; in fp16 the gradients of such copies could overflow
        options["mp_policy"] = MixedPrecisionPolicy(engine.dtype, torch.float32, cast_forward_inputs=False)
    if engine.recipe.engine.offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    for block in layout.blocks:
        engine.cast(block.parameters())
        fully_shard(block, **options)
    engine.cast(layout.rest, copy=True)  # one tensor left in place would keep the whole file mapped
    fully_shard(root, ignored_params=set(layout.rest) if teaches else None, **options)
    for unit in _units(root):
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        _reduce_unused_weights(unit)
    for module in root.modules():
        if hasattr(module, "generate"):  # on seeing this mark, transformers generates in step with the other ranks
            module._is_fsdp_managed_module = False  # type: ignore[assignment]
    return root


@contextmanager
def inference(root: Any, alone: bool) -> Iterator[None]:
    """Around a forward pass that no backward pass follows. With `alone`, the whole model is gathered first."""
    blocks = _units(root)[1:] if alone else []
    if blocks:
        with torch.no_grad():
            root(lambda: None)  # FSDP2 takes the first module that it sees used for the root
    for block in blocks:
        block.set_reshard_after_forward(False, recurse=False)
        block.unshard()
    yield
    for block in blocks:
        block.set_reshard_after_forward(True, recurse=False)
    _forget_pass(root)


def _forget_pass(root: Any) -> None:
    """Reshards, and forgets the order of calls, which only a backward pass would clear."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    for unit in _units(root):  # torch 2.10
        unit.reshard()
        if group := unit._get_fsdp_state()._fsdp_param_group:
            group._post_forward_indices.clear()
    root._get_fsdp_state()._comm_ctx.post_forward_order.clear()


def _reduce_unused_weights(unit: Any) -> None:
    """As zeros. Otherwise ranks that used different weights would reduce buffers of different sizes."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif group := unit._get_fsdp_state()._fsdp_param_group:  # torch 2.10
        reduce = group.post_backward

        def with_zeros(*arguments: Any) -> None:
            for weight in (getattr(one, "_unsharded_param", None) for one in group.fsdp_params):
                if weight is not None and weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            reduce(*arguments)

        group.post_backward = with_zeros


def _units(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]
