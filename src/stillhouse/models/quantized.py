"""Frozen linear layers held in 4 or 8 bits, in bitsandbytes' formats: NF4 (QLoRA, Dettmers et al. 2023) and int8 rows.

Only the weights are rounded: each is unpacked for its matmul, forward and backward. bitsandbytes' own layers are
not used. Its 8-bit one also rounds the inputs, by columns that depend on the rest of the batch, and on some CPUs its
4-bit one repacks itself during validation into a form that passes no gradient.
"""

import logging
import sys
from collections import Counter
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stillhouse.errors import InputError
from stillhouse.models.matmul import matmul

log = logging.getLogger(__name__)

BLOCK = 64  # NF4 weights that share a scale


@cache
def bitsandbytes() -> Any:
    """The library, or None. Call this before PEFT adapts a model, which imports it wherever it is installed.

    On some CPUs its import downloads a kernel from the hub and runs it. That kernel is of no use here.
    """
    if find_spec("bitsandbytes") is None:
        return None
    chatter, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], chatter.disabled = None, True  # type: ignore[assignment]
    try:
        return import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        chatter.disabled = False


def quantize(model: Any, bits: int, dtype: torch.dtype) -> None:
    """In place and a layer at a time, so weights that are mapped from their file are never all in memory.

    The head stays as it is, as the loss reads its weight; so do tied weights and routers. Those become `dtype`.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    head, waiting = model.get_output_embeddings(), []
    for name, layer in model.named_modules():
        kind = {nn.Linear: QuantizedLinear, Conv1D: QuantizedConv1D}.get(type(layer))
        if kind and layer is not head and uses[id(layer.weight)] == 1 and not name.endswith((".router", ".gate")):
            waiting.append((layer, layer.weight.detach().T if kind.transposed else layer.weight.detach()))
            del layer.weight
            layer.__class__ = kind  # it stays the kind of layer that PEFT and the model's own code expect
            layer.reserve(waiting[-1][1].shape, bits, dtype)
    if not waiting:
        raise InputError(f"{type(model).__name__} has no linear layer to quantise. Remove the key `quantize`.")
    # All the room is reserved first. Buffers made between the temporaries would keep those from being given back.
    while waiting:
        layer, weight = waiting.pop()
        layer.pack(weight)
    if any("experts" in name and weight.ndim == 3 for name, weight in model.named_parameters()):
        log.warning("This model's routed experts are not quantised, so little memory is saved.")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype, copy=True)  # one tensor left in place would keep the whole file mapped


def count_weights(model: nn.Module) -> int:
    """With those of quantised layers, which are not parameters."""
    packed = sum(layer.shape.numel() for layer in model.modules() if isinstance(layer, _Packed))
    return packed + sum(weight.numel() for weight in model.parameters())


class _Packed(nn.Module):
    """Codes and scales are integer buffers, which engines move but never cast, train or save."""

    transposed = False
    codes: Tensor
    scales: Tensor  # fp32, seen as int32
    bias: Any

    def reserve(self, shape: torch.Size, bits: int, dtype: torch.dtype) -> None:
        """`shape` is [outputs, inputs]."""
        self.shape, self.bits, self.dtype, count = shape, bits, dtype, shape.numel()
        codes = torch.empty(shape, dtype=torch.int8) if bits == 8 else torch.empty(-(-count // 2), 1, dtype=torch.uint8)
        scales = torch.empty(shape[0] if bits == 8 else -(-count // BLOCK), dtype=torch.int32)
        self.register_buffer("codes", codes, persistent=False)
        self.register_buffer("scales", scales, persistent=False)

    def pack(self, weight: Tensor) -> None:
        functional, weight = bitsandbytes().functional, weight.float().contiguous()
        if self.bits == 4:
            codes, state = functional.quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
            scales = state.absmax
        else:
            codes, scales, _ = functional.int8_vectorwise_quant(weight)
        self.codes.copy_(codes)
        self.scales.view(torch.float32).copy_(scales)

    def unpack(self, dtype: torch.dtype) -> Tensor:
        scales, operations = self.scales.view(torch.float32), torch.ops.bitsandbytes
        if self.bits == 8:
            return operations.int8_vectorwise_dequant(self.codes, scales).to(dtype)
        # As one row: blocks run on from row to row, whatever the layer's width.
        return operations.dequantize_4bit(self.codes, scales, BLOCK, "nf4", (1, self.shape.numel()), dtype).view(
            self.shape
        )

    @property
    def weight(self) -> Any:
        """For code that reads the weight without calling the layer."""
        weight = self.unpack(self.dtype)
        return weight.T if self.transposed else weight

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        rows = input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input
        output = _Matmul.apply(rows, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)


class QuantizedLinear(_Packed, nn.Linear):  # type: ignore[override]  # its weight is read-only
    pass


class QuantizedConv1D(_Packed, Conv1D):
    transposed = True


class _Matmul(torch.autograd.Function):
    """Plain autograd would keep every unpacked weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: _Packed) -> Tensor:
        ctx.layer = layer
        return matmul(rows, layer.unpack(rows.dtype))

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return matmul(incoming, ctx.layer.unpack(incoming.dtype).T), None
