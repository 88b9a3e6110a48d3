"""Faster fp32 matmuls on AMD processors.

torch multiplies with MKL, which leaves AVX-512 unused on AMD's. oneDNN, which torch also ships, uses it: about twice
the speed on an EPYC, with the same result to rounding. The choice follows from the processor, not from a timing, so
that a resumed run rounds as it did before. STILLHOUSE_ONEDNN=0 or 1 overrides it.
"""

import os
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.models.devices import cpu_capabilities

SMALLEST = 2**23  # multiplications; below this, setting up oneDNN's kernel costs more than it saves
BLOCK = 2048  # rows


@cache
def uses_onednn() -> bool:
    if not (torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")):
        return False
    if choice := os.environ.get("STILLHOUSE_ONEDNN"):
        return choice != "0"
    cpu = cpu_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def _suits(rows: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    plain = rows.is_cpu and rows.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and rows.numel() * len(weight) >= SMALLEST and uses_onednn()


def matmul(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, for use where no gradient is recorded."""
    if _suits(rows, weight):
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(rows, dense, bias, "none", [], "")
    return nn.functional.linear(rows, weight, bias)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`. oneDNN cannot add in place, so it takes a block at a time, which stays in the cache."""
    if not _suits(left, right.T):
        total.addmm_(left, right)
        return
    weight = right.T.contiguous()
    for part, rows in zip(total.split(BLOCK), left.split(BLOCK), strict=True):
        part += matmul(rows, weight)


def is_linear_in_name_only(module: nn.Module) -> bool:
    """Some subclasses of `nn.Linear` take their inputs in groups, or return a router's choices."""
    if (
        not isinstance(module, nn.Linear)
        or type(module).forward is nn.Linear.forward
        or "weight" not in module._parameters
    ):
        return False
    try:
        with torch.no_grad():
            output = module(module.weight.new_ones(1, 3, module.in_features))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return True
    return not isinstance(output, Tensor) or output.shape != (1, 3, module.out_features)


def speed_up(model: nn.Module) -> None:
    """Routes the model's linear layers through `matmul`."""
    if uses_onednn():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    linear = _Linear.apply if _suits(input, layer.weight) else nn.functional.linear
    return linear(input, layer.weight, layer.bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return matmul(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        flat = incoming.flatten(0, -2)
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            matmul(incoming, weight.T) if for_rows else None,
            matmul(flat.T, rows.flatten(0, -2).T) if for_weight else None,
            flat.sum(0) if for_bias else None,
        )
