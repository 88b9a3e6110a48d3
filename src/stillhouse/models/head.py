"""Runs a model up to its output head, so that the loss can apply the head itself, to the rows that it needs."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError


@dataclass
class Head:
    """logits = cap * tanh(scale * (hidden @ weight.T + bias) / cap)"""

    weight: Tensor  # [vocab, width]
    bias: Tensor | None  # [vocab]
    scale: float = 1.0
    cap: float | None = None

    def finish(self, raw: Tensor) -> Tensor:
        """The linear layer's output [rows, vocab] as logits, in at least fp32."""
        return widened(self.adjust(raw))

    def adjust(self, raw: Tensor) -> Tensor:
        """As `finish`, but what needs no arithmetic keeps its dtype."""
        if self.cap is not None:
            return self.cap * torch.tanh(widened(raw) * (self.scale / self.cap))
        return raw if self.scale == 1 else widened(raw) * self.scale


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Hook(Protocol):
    """A model's forward pass, as far as the states that predict its targets. It is no module."""

    width: int

    def __call__(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        """Those states [positions, width], and the model's output."""

    def head(self) -> Head | None:
        """The linear layer that turns them into logits, if there is one."""

    def calibrate(self, inputs: dict[str, Any]) -> None:
        """Tests the loaded model, before any other use."""


class HeadHook:
    """A model's forward pass, stopped at its last linear `layer`: by default, the output embeddings."""

    def __init__(self, model: Any, layer: Any = None) -> None:
        self.model = model
        self.layer = model.get_output_embeddings() if layer is None else layer
        if getattr(self.layer, "weight", None) is None:
            raise InputError(f"{type(model).__name__} has no linear output head, so it cannot be trained here.")
        if others := [name for name, _ in self.layer.named_parameters(recurse=False) if name not in ("weight", "bias")]:
            raise InputError(f"{type(model).__name__}'s output head has a weight `{others[0]}`, so it is not linear.")
        self.vocabulary, self.width = self.layer.weight.shape
        # ESM keeps its bias beside the linear layer, not in it.
        parent = next(module for module in model.modules() if any(child is self.layer for child in module.children()))
        beside = getattr(self.layer, "bias", None) is None and isinstance(getattr(parent, "bias", None), nn.Parameter)
        self.bias_owner = parent if beside else self.layer
        # ERNIE-RNA's head never calls its linear layer, but multiplies this module's output by the layer's weight.
        self.transform = getattr(parent, "transform", None) if "multimolecule" in type(parent).__module__ else None
        self.scale: float = 1.0
        self.cap: float | None = None

    def head(self) -> Head:
        """Call this inside the wrapper's forward pass, where sharded weights are whole."""
        weight = self.layer.weight
        if hasattr(self.layer, "get_delta_weight"):  # an earlier adapter with LoRA on the head
            weight = weight + self.layer.get_delta_weight("default")
        return Head(weight, getattr(self.bias_owner, "bias", None), self.scale, self.cap)

    def __call__(self, inputs: dict[str, Any], rows: int = 0) -> tuple[Tensor, Any]:
        """The head's input [positions, width] and the model's output, whose logits cover the first `rows` only."""
        taken = []

        def take(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][..., :rows, :]

        if self.transform is None:
            hook = self.layer.register_forward_pre_hook(take)
        else:
            hook = self.transform.register_forward_hook(lambda module, _, output: take(module, (output,)))
        with hook:
            output = self.model(**inputs)
        if len(taken) != 1:
            raise InputError(f"{type(self.model).__name__} does not call its head once, so it cannot be trained here.")
        return taken[0].flatten(0, -2), output

    def logits(self, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        """[positions, vocab]; no other position's are made. A scale or a cap applies once it is calibrated."""
        hidden, head = self(inputs)[0][positions], self.head()
        return head.finish(nn.functional.linear(hidden, head.weight, head.bias))

    def calibrate(self, inputs: dict[str, Any]) -> None:
        """Measures what the model does after its head, by passing known values through; then checks real logits."""
        small, huge = 0.25, 1e9
        bias = self.head().bias if self.bias_owner is not self.layer else None

        def known_values(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            values = torch.tensor([[[small], [huge]]], device=output.device).repeat(1, 1, output.shape[-1])
            return values if bias is None else values - bias

        low, high = small, huge
        if self.transform is None:
            with self.layer.register_forward_hook(known_values):
                low, high = self(inputs)[1].logits[0, :, 0].tolist()
        if high < 1e-4 * huge * low:
            self.cap, low = high, high * math.atanh(min(low / high, 1 - 1e-7))
        self.scale = 1.0 if math.isclose(low, small, rel_tol=1e-5) else low / small

        hidden, output = self(inputs, rows=4)
        theirs, head = output.logits[0].float(), self.head()
        raw = nn.functional.linear(hidden[: len(theirs)], head.weight, head.bias)
        ours = head.finish(raw)
        tolerance = (1e-4 if raw.dtype == torch.float32 else 5e-2) * theirs.abs().max().item()
        if not theirs.isfinite().all():
            raise InputError("The model's logits are not finite. Check its weights, or set engine.precision=fp32.")
        if ours.shape != theirs.shape or (ours - theirs).abs().max() > tolerance:
            raise InputError(
                f"{type(self.model).__name__} changes its logits in a way other than a bias, a scale or a soft cap. "
                "Its loss would be wrong here, so it cannot be used."
            )


class FinalStateHook:
    """For an encoder alone: its final states stand in for the head's input."""

    def __init__(self, model: Any) -> None:
        self.model, self.width = model, model.config.hidden_size

    def head(self) -> Head | None:
        return None

    def __call__(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = self.model(**inputs)
        return output.last_hidden_state.flatten(0, -2), output

    def calibrate(self, inputs: dict[str, Any]) -> None:
        if not self(inputs)[0].isfinite().all():
            raise InputError("The model's states are not finite. Check its weights, or set engine.precision=fp32.")
