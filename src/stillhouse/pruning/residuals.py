"""Finds, by perturbing a layer, which of its linear maps write into the residual stream, and where the sum shows."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stillhouse.pruning.stack import LINEAR, columns, states_of
from stillhouse.pruning.stream import Stream


@dataclass
class Writer:
    """A linear map of a layer, and a place that holds `scale * its output + the rest`. Both go by name in the layer.

    The place is the input of a norm, the layer's output (""), or the map's own output where it is added to nothing.
    """

    name: str
    place: str
    scale: float = 1.0

    def watch(self, layer: nn.Module, take: Callable[[Tensor], None]) -> RemovableHandle:
        module = layer.get_submodule(self.place)
        if self.place in ("", self.name):
            return module.register_forward_hook(lambda _, __, output: take(states_of(output)))
        return module.register_forward_pre_hook(lambda _, arguments: take(arguments[0]))


def find_writers(stream: Stream, example: int, pruned: Collection[str]) -> list[Writer]:
    """Those of the stream's next layer, in the order in which they run. The `pruned` maps are always among them."""
    layer = stream.stack.layers[stream.layer]
    leaves = {name: module for name, module in layer.named_modules() if not any(module.children())}
    norms = [name for name, module in leaves.items() if type(module).__name__.endswith("Norm")]
    maps = [name for name, module in layer.named_modules() if isinstance(module, LINEAR)]
    plain = _trace(stream, example, [Writer(name, name) for name in maps] + [Writer("", name) for name in (*norms, "")])
    width, order, writers = plain[""][0].shape[-1], list(plain), []
    for name in order:
        if name not in maps or len(plain[name]) > 1:
            continue
        writer = None
        if len(columns(layer.get_submodule(name))) == width:
            later = [place for place in order[order.index(name) :] if place not in maps and len(plain[place]) == 1]
            writer = _follow(stream, example, name, later, plain)
        if writer or name in pruned:
            writers.append(writer or Writer(name, name))
    return writers


def _follow(
    stream: Stream, example: int, name: str, places: list[str], plain: dict[str, list[Tensor]]
) -> Writer | None:
    """Adds noise to the map's output. It is a writer if the first place that changes gets a multiple of that noise."""
    output = plain[name][0]
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.device)
    noise *= max(plain[""][0].abs().max().item(), 1.0)  # far above the rounding of 16 bits
    module = stream.stack.layers[stream.layer].get_submodule(name)
    with module.register_forward_hook(lambda _, __, output: output + noise.to(output.dtype)):
        moved = _trace(stream, example, [Writer("", place) for place in places])
    for place in places:
        change = moved[place][0] - plain[place][0]
        if change.any():
            if change.numel() != noise.numel() or change.shape[-1] != noise.shape[-1]:
                return None
            change = change.view_as(noise)
            scale = ((change * noise).sum() / noise.square().sum()).item()
            is_multiple = (change - scale * noise).norm() < 0.02 * change.norm()
            return Writer(name, place, 1.0 if abs(scale - 1) < 2e-3 else scale) if is_multiple else None
    return None


def _trace(stream: Stream, example: int, watched: list[Writer]) -> dict[str, list[Tensor]]:
    """What passes each place, in the order of the first passing."""
    seen: dict[str, list[Any]] = {}

    def take(place: str, values: Tensor) -> None:
        seen.setdefault(place, []).append(values.to(torch.float32, copy=True))

    with ExitStack() as held:
        for one in watched:
            held.enter_context(one.watch(stream.stack.layers[stream.layer], partial(take, one.place)))
        stream.run(example)
    return seen
