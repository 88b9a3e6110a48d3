"""The head and the loss, a chunk of rows at a time, so that the full [rows, vocab] logits never exist.

A chunk's logits are freed before the next chunk's are made, so its gradients are computed at once, in the forward
pass; the backward pass only scales them. No chunk holds a collective: ranks may have different numbers of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from stillhouse.models.head import Head
from stillhouse.models.matmul import add_matmul, matmul

# Logits per matmul, and per run of the element-wise loss, which keeps about ten such tensors alive.
# On a CPU the small runs stay in its cache.
CPU_CHUNK, CPU_RUN = 2**24, 2**19
GPU_CHUNK, GPU_RUN = 2**26, 2**25

# (student logits, teacher logits or None, which rows these are) -> [rows, terms], with the loss in column 0
RowLoss = Callable[[Tensor, Tensor | None, slice], Tensor]


class Logits(Protocol):
    def __getitem__(self, rows: slice, /) -> Tensor:
        """[rows, vocab]. A tensor will do, where it is small enough to exist."""


@dataclass
class LazyLogits:
    hidden: Tensor  # [rows, width]
    head: Head

    def __getitem__(self, rows: slice) -> Tensor:
        weight = self.head.weight
        return self.head.adjust(matmul(self.hidden[rows].to(weight.dtype), weight, self.head.bias))


def chunked_loss(student: LazyLogits, teacher: Logits | None, row_loss: RowLoss, terms: int) -> tuple[Tensor, Tensor]:
    """The sum of the rows' losses, with a gradient, and all their terms [rows, terms], without."""
    head = student.head
    # Gradient mode is always off inside a Function's forward, so it is read here.
    return _ChunkedLoss.apply(
        student.hidden, head.weight, head.bias, head, teacher, row_loss, terms, torch.is_grad_enabled()
    )


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        teacher: Logits | None,
        row_loss: RowLoss,
        terms: int,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        sizes = (CPU_CHUNK, CPU_RUN) if device == "cpu" else (GPU_CHUNK, GPU_RUN)
        chunk_rows, run_rows = (max(1, size // len(weight)) for size in sizes)
        # Zeros, never None, even without rows: every rank must give its reduction the same gradients.
        grad_hidden, grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=exact) if training and needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        table = hidden.new_zeros(len(hidden), terms, dtype=exact)

        with torch.autocast(device, enabled=False):
            cast_weight, cast_bias = weight.to(dtype), None if bias is None else bias.to(dtype)
            for start in range(0, len(hidden), chunk_rows):
                chunk = slice(start, start + chunk_rows)
                rows = hidden[chunk].to(dtype)
                outputs = matmul(rows, cast_weight, cast_bias)  # [chunk, vocab]; overwritten by its own gradient
                teacher_logits = None if teacher is None else teacher[chunk]
                for offset in range(0, len(rows), run_rows):
                    run = slice(offset, min(offset + run_rows, len(rows)))
                    which = slice(start + run.start, start + run.stop)
                    part = outputs[run].detach().requires_grad_(training)
                    target = None if teacher_logits is None else teacher_logits[run]
                    with torch.set_grad_enabled(training):
                        values = row_loss(head.adjust(part), target, which)
                        total = values[:, 0].sum()
                    table[which] = values
                    if training:
                        outputs[run] = torch.autograd.grad(total, part)[0]
                if grad_hidden is not None:
                    grad_hidden[chunk] = matmul(outputs, cast_weight.T)
                if grad_weight is not None and dtype == torch.bfloat16:
                    grad_weight += outputs.T @ rows
                elif grad_weight is not None:  # in fp16 this sum could overflow, and no loss scale would reach it
                    add_matmul(grad_weight, outputs.T.to(exact), rows.to(exact))
                if grad_bias is not None:
                    grad_bias += outputs.sum(0, dtype=exact)
                del outputs, teacher_logits, part, target, total, values  # or two chunks would be alive at once

        ctx.gradients = grad_hidden, grad_weight, grad_bias
        ctx.mark_non_differentiable(table)
        return table[:, 0].sum(), table

    @staticmethod
    def backward(ctx: Any, incoming: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if gradient is None else gradient.mul_(incoming) for gradient in ctx.gradients]
        del ctx.gradients  # scaled in place, so a second backward pass must fail
        return *gradients, None, None, None, None, None
