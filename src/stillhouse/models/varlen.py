"""Causal flash attention within each document of a pack. torch's function for it changed after 2.10."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

OPTIONS = frozenset(inspect.signature(varlen_attn).parameters)


def takes_window() -> bool:
    return "window_size" in OPTIONS


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, scale: float | None, window: int | None
) -> Any:
    """Takes and returns [positions, heads, width]. `offsets` are int32."""
    options: dict[str, Any] = {"is_causal": True}
    if takes_window():
        options = {"window_size": (window - 1 if window else -1, 0)}
    if "scale" in OPTIONS:
        options["scale"] = scale
    elif scale not in (None, query.shape[-1] ** -0.5):
        query = query * (scale * query.shape[-1] ** 0.5)
    groups = query.shape[1] // key.shape[1]
    if "enable_gqa" in OPTIONS:
        options["enable_gqa"] = groups > 1
    elif groups > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return varlen_attn(query, key, value, offsets, offsets, longest, longest, **options)
