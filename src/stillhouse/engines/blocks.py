"""Divides a model for sharding: into blocks, each gathered while it runs, and the rest, gathered throughout.

Gathering is a collective, so a block must be something that every rank calls. What one rank may skip and another
not (a vision tower, layers under LayerDrop) belongs to the rest. Experts are inside their block.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class Layout:
    blocks: list[nn.Module]
    rest: list[nn.Parameter]


def lay_out(root: Any) -> Layout:
    """`root.model` is a transformers model, perhaps inside PEFT's."""
    model = root.model
    found = list(_stacked(model, model.config))
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    found = [block for block in found if type(block).__name__ in named] or found
    uses = _uses(root)
    # A weight that is tied to one elsewhere must be whole in both places.
    blocks = [block for block in found if (own := _uses(block)) and all(uses[key] == own[key] for key in own)]
    taken = {id(weight) for block in blocks for weight in block.parameters()}
    return Layout(blocks, [weight for weight in root.parameters() if id(weight) not in taken])


def even_out_backward(root: Any) -> None:
    """Makes the backward pass reach the first block on every rank, and not only where a trained tower fed it."""

    def needing_gradient(_: nn.Module, __: Any, output: Tensor) -> None:
        if torch.is_grad_enabled():
            output.requires_grad_()

    model = root.model
    if any(_skippable(module, model.config) for module in model.modules()):
        model.get_input_embeddings().register_forward_hook(needing_gradient)


def _stacked(module: nn.Module, config: Any) -> Iterator[nn.Module]:
    """The members of the outermost module lists."""
    if _skippable(module, config):
        return
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _stacked(child, config)


def _skippable(module: nn.Module, config: Any) -> bool:
    towers = tuple(type(tower) for name in ("vision_config", "audio_config") if (tower := getattr(config, name, None)))
    return isinstance(getattr(module, "config", None), towers) or bool(getattr(module, "layerdrop", 0))


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))
