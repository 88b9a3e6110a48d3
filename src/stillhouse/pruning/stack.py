"""One stack of transformer layers in a model, and where its neurons and heads end.

No family of models is described here. A model is built without weights from a changed configuration, and the tensors
whose shapes then differ are the ones to prune.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from stillhouse.errors import InputError, first_line
from stillhouse.models.matmul import is_linear_in_name_only
from stillhouse.pruning.shape import Shape

LINEAR = (nn.Linear, Conv1D)


class Unprunable(InputError):
    def __init__(self, config: Any, reason: str) -> None:
        super().__init__(
            f"This {config.model_type} model cannot be shrunk in that way: {reason}. Use --size, which prunes what "
            "can be pruned, or distil into a smaller model of its family."
        )
        self.reason = reason


def parts_of(config: Any) -> list[str | None]:
    """A model's stacks, in the order in which they run."""
    if config.model_type == "whisper":
        is_classifier = any(name.endswith("Classification") for name in config.architectures or ())
        return ["encoder"] if is_classifier else ["encoder", "decoder"]
    return ["vision", None] if hasattr(config, "vision_config") else [None]


class Stack:
    def __init__(self, model: Any, part: str | None) -> None:
        self.model, self.part, self.shape = model, part, Shape(model.config, part)
        encoder = None
        if part in ("encoder", "decoder"):
            encoder = model.get_encoder()
        elif hasattr(model.config, "vision_config") and model.get_encoder("image") is not model:
            encoder = model.get_encoder("image")
        is_encoder = part in ("encoder", "vision")
        self.before: nn.Module | None = None if is_encoder else encoder  # runs first, whatever this stack loses
        inside_encoder = set(encoder.modules()) if encoder else set()
        lists = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList)
            and len(module) == self.shape.depth
            and (module in inside_encoder) == is_encoder
        }
        if not lists:
            raise Unprunable(model.config, f"it has no list of {self.shape.depth} separate layers")
        blocks = [name for name, modules in lists.items() if isinstance(modules[0], GradientCheckpointingLayer)]
        self.name = max(blocks or lists, key=lambda name: count_parameters(lists[name]))
        self.layers = lists[self.name]

    def projections(self, axis: str, size: int) -> list[dict[str, int]]:
        """For each layer, the linear map that reads its neurons or heads: its name, and its inputs at that size."""
        smaller = skeleton(self.model, self.shape.resized(axis, size)).get_submodule(self.name)
        found = []
        for layer, small in zip(self.layers, smaller, strict=True):
            maps = {name: one for name, one in small.named_modules() if isinstance(one, LINEAR)}
            inputs = {name: columns(one).shape[1] for name, one in maps.items()}
            fewer = {name: n for name, n in inputs.items() if n != columns(layer.get_submodule(name)).shape[1]}
            if any(is_linear_in_name_only(layer.get_submodule(name)) for name in fewer):
                break
            if len(fewer) > 1 or (not fewer and count_parameters(small) != count_parameters(layer)):
                break
            found.append(fewer)
        if len(found) < len(self.layers) or not any(found):
            reasons = {
                "ffn_width": "its layers do not have one dense feed-forward block each",
                "heads": "its configuration ties the number of heads to the model's width",
            }
            raise Unprunable(self.model.config, reasons[axis])
        return found


def skeleton(model: Any, config: Any) -> Any:
    """A model of the same class, without weights."""
    try:
        config.validate()
        with torch.device("meta"):
            return type(model)(config)
    except Exception as error:  # each model's configuration raises its own kinds
        raise Unprunable(model.config, first_line(error)) from error


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def columns(projection: Any) -> Tensor:
    """Its weight as [outputs, inputs]."""
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight


@contextmanager
def replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own


def states_of(output: Any) -> Tensor:
    """A layer returns its hidden states alone, or first among other things."""
    if isinstance(output, dict):
        raise InputError("This model's layers do not return their hidden states first, so it cannot be shrunk.")
    return output if isinstance(output, Tensor) else output[0]


def with_states(output: Any, states: Tensor) -> Any:
    return states if isinstance(output, Tensor) else (states, *output[1:])
