"""Attention masks that are built only in the blocks that are asked for.

A whole mask has a value for each pair of positions: a billion at 32,000 tokens.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.masking_utils import causal_mask_function, eager_mask, find_packed_sequence_indices, sdpa_mask

from stillhouse.models.devices import on_host, to_device


class LazyMask(Tensor):
    """[batch, 1, length, length]. A model that computes with it, rather than handing it on, gets the whole mask."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, make: Callable[..., Any], options: dict[str, Any]) -> "LazyMask":
        shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
        dtype = options["dtype"] if make is eager_mask else torch.bool
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=options["device"])

    def __init__(self, make: Callable[..., Any], options: dict[str, Any]) -> None:
        self.make, self.options = make, options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments, options = tree_map_only(cls, lambda mask: mask.whole, (arguments, options or {}))
        return operation(*arguments, **options)

    @cached_property
    def whole(self) -> Tensor:
        return self.make(**self.options)

    def block(self, queries: slice, keys: slice) -> Tensor:
        lengths = {"q_length": queries.stop - queries.start, "kv_length": keys.stop - keys.start}
        return self.make(**self.options | lengths | {"q_offset": queries.start, "kv_offset": keys.start})

    @property
    def window(self) -> int | None:
        """No position sees more than this many."""
        return self.options.get("local_size")

    @property
    def is_padded(self) -> bool:
        return self.options.get("attention_mask") is not None

    @cached_property
    def is_causal(self) -> bool:
        """Whether no position sees the next one, and the model has laid no pattern of its own over the mask."""
        if self.options.get("use_vmap"):
            return False
        sees = self.options.get("mask_function", causal_mask_function)
        rows = torch.arange(self.shape[0], device=self.device)[:, None]
        places = torch.arange(self.shape[2] - 1, device=self.device)[None]
        return not sees(rows, 0, places, places + 1).any()


def lazy_mask(make: Callable[..., Any], **options: Any) -> Tensor | None:
    """For transformers' `AttentionMaskInterface`. `make` is its `sdpa_mask` or `eager_mask`."""
    length, padding = options["q_length"], options.get("attention_mask")
    if length != options["kv_length"] or length == 1 or options.get("q_offset") or options.get("kv_offset"):
        return make(**options)  # a step of generation, or cross-attention
    may_skip = make is sdpa_mask and options.get("allow_is_causal_skip", True)
    if may_skip and length < (options.get("local_size") or length + 1) and (padding is None or padding.all()):
        return make(**options)  # None: sdpa is causal by itself
    return LazyMask(make, options)


def _documents_of(positions: Tensor) -> Tensor | None:
    """transformers reads the positions to see whether a row is a pack. Where the host has them, it need not wait."""
    found = find_packed_sequence_indices(on_host(positions))
    return None if found is None else to_device(found, positions.device)


masking_utils.find_packed_sequence_indices = _documents_of
