"""A vision tower, as a part whose output can be cached. A piece is a frame.

Many models have a connector between the tower and the language model, which LoRA reaches. There the features are the
connector's input, and the connector runs in every pass.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.loading import ModelSource
from stillhouse.tasks.frozen_encoder import FrozenEncoder, Tensors
from stillhouse.tasks.text.packing import padded
from stillhouse.tasks.text.rejoining import Rejoiner
from stillhouse.tasks.vision.encoding import REVISION, pictures_of
from stillhouse.tasks.vision.processing import Processor

CONNECTORS = ("connector", "multi_modal_projector")
FEATURES = "tower_features"  # our own argument, which `take_features` turns into transformers' `mm_encoder_outputs`
OWN = ("states", "stacked")  # of a frame's entry; the rest are inputs that say where its tokens lie
IDLE = ("text_config", "dtype", "transformers_version", "_name_or_path", "architectures", "use_cache")


class VisionTower(FrozenEncoder):
    name = "vision tower"

    def __init__(self, processors: dict[str, Processor], rejoiner: Rejoiner | None) -> None:
        """`processors` has the student's under "model", and the teacher's."""
        super().__init__()
        self.processors, self.processor, self.rejoiner = processors, processors["model"], rejoiner

    def module(self, model: Any) -> nn.Module:
        """All that is neither the language model nor the connector."""
        body = _body(model)
        others = {body.get_decoder(), _connector(body)}
        return nn.ModuleDict({name: one for name, one in body.named_children() if others.isdisjoint(one.modules())})

    def settings(self, source: ModelSource) -> Any:
        config = source.config.to_dict()
        parts = [config.pop("vision_config"), config]
        shape = [{name: value for name, value in part.items() if name not in IDLE} for part in parts]
        return [REVISION, shape, self.processors[source.key].settings()]

    def pieces(self, example: Example) -> list[Any]:
        details = example.details
        frames = details.get("frames", [])
        return [[details["media"][which]["digest"], number, details["pixels"]] for which, number, _ in frames]

    def decode(self, example: Example, numbers: Sequence[int]) -> list[Tensors]:
        return [self.processor.pixels([picture]) for picture in pictures_of(example, numbers)]

    def run(self, model: Any, decoded: Sequence[Tensors]) -> list[Tensors]:
        return [_features(_body(model), inputs) for inputs in decoded]

    def collate_without_media(self, examples: Sequence[Example]) -> Batch:
        batch = _collate(examples, self.processor)
        if self.rejoiner:
            self.rejoiner.add_teacher(batch, examples, partial(_collate, processor=self.processors["teacher"]))
        return batch

    def inputs(self, features: Sequence[Tensors]) -> dict[str, Any]:
        if not features:
            return {}
        layout = {name: torch.cat([one[name] for one in features]) for name in features[0] if name not in OWN}
        return layout | {FEATURES: features}


def _collate(examples: Sequence[Example], processor: Processor) -> Batch:
    batch = padded(examples, processor.tokenizer.eos_token_id)
    batch.inputs |= processor.inputs(batch.inputs["input_ids"], [])
    return batch


def take_features(model: Any) -> None:
    """Lets the model take FEATURES in place of pixels."""

    def convert(body: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if (features := options.pop(FEATURES, None)) is not None:
            options["mm_encoder_outputs"] = connected(body, features)
        return arguments, options

    _body(model).register_forward_pre_hook(convert, with_kwargs=True)


def connected(model: Any, features: Sequence[Tensors]) -> dict[str, Any]:
    """What `get_image_features` would have given: for some models one tensor, for most a list."""
    connector = _connector(_body(model))
    also = list(inspect.signature(connector.forward).parameters)[1:] if connector else []  # Mistral 3's takes the sizes
    given = [[one[name] for name in ("states", *also) if name in one] for one in features]
    if connector and len({one["states"].shape[1:] for one in features}) == 1:
        given = [list(map(torch.cat, zip(*given, strict=True)))]
    tokens = [connector(*arguments) if connector else arguments[0] for arguments in given]
    output = torch.cat(tokens) if "stacked" in features[0] else [one.flatten(0, -2) for one in tokens]
    return {"image": BaseModelOutputWithPooling(pooler_output=output)}


def _features(body: Any, inputs: Tensors) -> Tensors:
    taken, connector = [], _connector(body)
    hook = connector and connector.register_forward_pre_hook(lambda _, arguments: taken.append(arguments[0]))
    try:
        output = body.get_image_features(**inputs, return_dict=True).pooler_output
    finally:
        if hook:
            hook.remove()
    stacked = isinstance(output, torch.Tensor)
    states = torch.cat(taken or ([output] if stacked else list(output)))
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind := states.device.type) else None
    entry = {name: value for name, value in inputs.items() if "pixel" not in name} | {"states": states.to(dtype)}
    return entry | {"stacked": torch.ones(1)} if stacked else entry


def _body(model: Any) -> Any:
    return (model.get_base_model() if hasattr(model, "get_base_model") else model).base_model


def _connector(body: Any) -> Any:
    return next((getattr(body, name) for name in CONNECTORS if hasattr(body, name)), None)
