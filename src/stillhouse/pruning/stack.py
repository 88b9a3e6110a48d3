"""One stack of transformer layers, and the smaller model that is left when layers and neurons are taken from it.

No family of models is described here. The smaller model is built from a changed configuration, and the weights whose
shapes then differ are the ones to cut.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from stillhouse.errors import InputError, first_line

WIDTH_SETTINGS = ("n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size", "hidden_dim")
LAYER_NUMBERS = ("mlp_only_layers", "cross_attention_layers", "full_attn_idxs", "attn_layer_indices")


@dataclass
class Cut:
    """What stays."""

    layers: list[int]
    neurons: dict[int, Tensor]  # by the teacher's layer number: [width], ascending. Empty: all of them


class Shape:
    """A stack's settings in a model's configuration. `part` is "encoder" or "decoder" where a model has both."""

    def __init__(self, config: Any, part: str | None) -> None:
        self.config, self.part = config, part
        own = self._own(config)
        self.depth_key = f"{part}_layers" if part else "num_hidden_layers"
        self.depth: int = getattr(own, self.depth_key)
        keys = [f"{part}_ffn_dim"] if part else WIDTH_SETTINGS
        self.width_key = next((key for key in keys if key in own.to_dict()), None)
        # GPT-2 and its kin leave the setting empty for the usual four times.
        self.width: Any = self.width_key and (getattr(own, self.width_key) or 4 * own.hidden_size)

    def check(self, layers: int | None, width: int | None) -> None:
        what = f"the model's {self.part}" if self.part else "the model"
        if layers is not None and not 1 <= layers <= self.depth:
            raise InputError(f"--layers is {layers}, and {what} has {self.depth}. Choose from 1 to {self.depth}.")
        if width is not None and not isinstance(self.width, int):
            raise InputError(f"--ffn-width: a {self.config.model_type} model has no one such setting. Use --layers.")
        if width is not None and not 1 <= width <= self.width:
            raise InputError(f"--ffn-width is {width}, and {what} has {self.width}. Choose from 1 to {self.width}.")

    def smaller(self, layers: list[int], width: int | None) -> Any:
        """The configuration with only these layers, each of the kind that it was."""
        config = copy.deepcopy(self.config)
        own = self._own(config)
        for name, value in list(vars(own).items()):
            if name in LAYER_NUMBERS and value:
                setattr(own, name, [layers.index(layer) for layer in value if layer in layers])
            elif "layer" in name and isinstance(value, list | tuple) and len(value) == self.depth:
                setattr(own, name, [value[layer] for layer in layers])
            elif name in ("first_k_dense_replace", "max_window_layers") and value:
                setattr(own, name, sum(layer < value for layer in layers))
        setattr(own, self.depth_key, len(layers))
        if width and self.width_key:
            setattr(own, self.width_key, width)
        return config

    def _own(self, config: Any) -> Any:
        return config if self.part else config.get_text_config()


class Stack:
    def __init__(self, model: Any, shape: Shape) -> None:
        self.model, self.shape = model, shape
        # What runs before the stack, and is the same whatever is cut: Whisper's encoder, or a vision tower.
        tower = model.get_encoder("image") if hasattr(model.config, "vision_config") else model
        self.before = model.get_encoder() if shape.part == "decoder" else None if tower is model else tower
        within = set((model.get_encoder() if shape.part == "encoder" else model).modules())
        within -= set(self.before.modules() if self.before else ())
        lists = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) == shape.depth and module in within
        }
        if not lists:
            raise self.refusal(f"it has no list of {shape.depth} separate layers")
        self.name = max(lists, key=lambda name: sum(weight.numel() for weight in lists[name].parameters()))
        self.layers = lists[self.name]

    def refusal(self, reason: str) -> InputError:
        return InputError(
            f"This {self.model.config.model_type} model cannot be shrunk in that way: {reason}. Try --layers or "
            "--ffn-width alone, or distil into a smaller model of its family."
        )

    def projections(self) -> list[nn.Module]:
        """For each layer, the linear map that takes its feed-forward neurons back to the model's width."""
        narrower = self._skeleton(list(range(len(self.layers))), self.shape.width - 1).get_submodule(self.name)
        found = []
        for layer, narrow in zip(self.layers, narrower, strict=True):
            pairs = zip(layer.modules(), narrow.modules(), strict=True)
            own = [
                old
                for old, new in pairs
                if isinstance(old, nn.Linear | Conv1D) and columns(old).shape[1] != columns(new).shape[1]
            ]
            if len(own) != 1 or columns(own[0]).shape[1] != self.shape.width:
                raise self.refusal("its layers do not have one dense feed-forward block each")
            found += own
        return found

    def student(self, cut: Cut) -> Any:
        """A model to save, not to run. It shares the teacher's tensors where they are whole."""
        width = len(cut.neurons[cut.layers[0]]) if cut.neurons else None
        student, old, weights = self._skeleton(cut.layers, width), self.model.state_dict(), {}
        for name, wanted in student.state_dict().items():
            source, neurons = name, None
            if name.startswith(f"{self.name}."):
                number, rest = name.removeprefix(f"{self.name}.").split(".", 1)
                layer = cut.layers[int(number)]
                source, neurons = f"{self.name}.{layer}.{rest}", cut.neurons.get(layer)
            weight = old.get(source)
            if weight is not None and neurons is not None:
                weight = _narrowed(weight, wanted.shape, neurons, self.shape.width)
            if weight is None or weight.shape != wanted.shape:
                raise self.refusal(f"the smaller model's {name} has no counterpart in it")
            weights[name] = weight
        student.load_state_dict(weights, assign=True)
        student.tie_weights()
        if (settings := getattr(self.model, "generation_config", None)) is not None:
            student.generation_config = copy.deepcopy(settings)
            if self.shape.part == "decoder" and getattr(settings, "alignment_heads", None):
                student.generation_config.alignment_heads = self._alignment_heads(cut.layers)
        return student

    def _alignment_heads(self, layers: list[int]) -> list[list[int]]:
        """Whisper's word timestamps read these. If none is left, all heads of the later half, as Whisper's default."""
        old, heads = self.model.generation_config.alignment_heads, self.model.config.decoder_attention_heads
        left = [[layers.index(layer), head] for layer, head in old if layer in layers]
        return left or [[layer, head] for layer in range(len(layers) // 2, len(layers)) for head in range(heads)]

    def _skeleton(self, layers: list[int], width: int | None) -> Any:
        try:
            with torch.device("meta"):
                return type(self.model)(self.shape.smaller(layers, width))
        except Exception as error:  # each model's configuration raises its own kinds
            raise self.refusal(first_line(error)) from error


def columns(projection: Any) -> Tensor:
    """Its weight as [outputs, inputs]."""
    return projection.weight.T if isinstance(projection, Conv1D) else projection.weight


def _narrowed(weight: Tensor, wanted: torch.Size, neurons: Tensor, width: int) -> Tensor:
    for axis, (old, new) in enumerate(zip(weight.shape, wanted, strict=True)):
        if old != new and old % width == 0:  # twice the width: the gate and the value in one matrix
            kept = torch.cat([neurons + start for start in range(0, old, width)])
            weight = weight.index_select(axis, kept.to(weight.device))
    return weight
