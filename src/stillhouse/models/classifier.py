"""transformers' models with a classification head: where the head is, how a new one starts, and how it pools."""

import copy
import logging
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource, load_model

BERT = {
    "layers": "encoder.layer",
    "attention_norm": "attention.output.LayerNorm",
    "zero": ("attention.self.query", "attention.self.key", "output.dense"),
    "identity": ("attention.self.value", "attention.output.dense"),
}
DISTILBERT = {
    "layers": "transformer.layer",
    "attention_norm": "sa_layer_norm",
    "zero": ("attention.q_lin", "attention.k_lin", "ffn.lin2"),
    "identity": ("attention.v_lin", "attention.out_lin"),
}
# The families that classify by their first token, and whose layers can be made to average.
AVERAGING: dict[str, Any] = dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), BERT)
AVERAGING["distilbert"] = DISTILBERT
AVERAGE_GAIN = 6.0  # of each of two matrices: the mean outweighs the first token's own state 36 times
HIDDEN_GAIN = 0.5  # keeps tanh nearly linear on states of unit variance


def load_for_head(source: ModelSource, auto_class: Any, dtype: Any, may_lack: Callable[[Any, str], bool]) -> Any:
    """Without transformers' table of the old head's weights and the new one's. Any others that lack are an error."""

    def is_no_report(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(is_no_report)
    try:
        return load_model(source, auto_class, dtype, may_lack)
    finally:
        logger.removeFilter(is_no_report)


def _unwrapped(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def body_of(model: Any) -> nn.Module:
    """The pretrained part. Whisper's classifier holds the encoder alone."""
    model = _unwrapped(model)
    return model.encoder if model.base_model is model and hasattr(model, "encoder") else model.base_model


def head_modules(model: Any) -> dict[str, nn.Module]:
    """What follows the body, by name."""
    model = _unwrapped(model)
    body = body_of(model)
    return {} if body is model else {name: child for name, child in model.named_children() if child is not body}


def output_layer(model: Any) -> nn.Linear:
    """The layer that makes the logits. Where PEFT keeps a trained copy of it, that copy."""
    modules = [layer for module in head_modules(model).values() for layer in module.modules()]
    layers = [layer for layer in modules if isinstance(layer, nn.Linear)]
    layers = [layer for layer in layers if layer.out_features == model.config.num_labels]
    if not layers:
        raise InputError(f"{type(model).__name__} does not end in a linear layer, so it cannot be used here.")
    return layers[-1]


def is_of_head(model: Any, name: str) -> bool:
    """Whether a pretrained checkpoint may lack this parameter. BERT's pooler is in the body, and serves the head."""
    return name.partition(".")[0] in head_modules(model) or "pooler" in name.split(".")


def start_head(model: Any, new: Collection[str]) -> None:
    """`new` names the parameters that the checkpoint lacked.

    New layers before the last one are rotations, which lose nothing of the features that it is then fitted to.
    Dropout there would mostly add noise: the features of all rows share a large mean.
    """
    last = output_layer(model)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and (layer is last or f"{name}.weight" in new):
            weight = torch.empty(layer.weight.shape)
            nn.init.normal_(weight, std=0.02) if layer is last else nn.init.orthogonal_(weight, HIDDEN_GAIN)
            layer.weight.data = weight.to(layer.weight.dtype)
            if layer.bias is not None:
                layer.bias.data = torch.zeros_like(layer.bias)
    for module in head_modules(model).values():
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0


def add_averaging_layer(model: Any) -> list[str]:
    """Appends a layer that attends evenly to all tokens, so that the first token's state becomes their mean.

    BERT's classifier reads the first token, and a sentence encoder was trained for the mean: on Banking77, a
    regression from 5 rows a class gets 73% on the one and 80% on the other. With this layer the model is still of
    transformers' own class. Returns the parameters that must now start anew.
    """
    family = AVERAGING[model.config.model_type]
    layers = body_of(model).get_submodule(family["layers"])
    assert isinstance(layers, nn.ModuleList)
    layer = copy.deepcopy(layers[-1], {id(model.config): model.config})
    for name, module in layer.named_modules():
        if isinstance(module, nn.LayerNorm):
            module.reset_parameters()
        elif name in family["zero"] or name in family["identity"]:
            assert isinstance(module, nn.Linear)
            gain = AVERAGE_GAIN if name in family["identity"] else 0.0
            module.weight.data = gain * torch.eye(*module.weight.shape, dtype=module.weight.dtype)
            module.bias.data = torch.zeros_like(module.bias)
        if hasattr(module, "layer_idx"):
            module.layer_idx = len(layers)
    layers.append(layer)
    model.config.num_hidden_layers = len(layers)
    return [name for name, _ in model.named_parameters() if "pooler" in name.split(".")]


def shorten_window(model: Any, positions: int) -> None:
    """Whisper pads each clip to 30 s, which costs time and dilutes the mean. This keeps its first positions."""
    encoder = model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    model.config.max_source_positions = encoder.max_source_positions = positions
