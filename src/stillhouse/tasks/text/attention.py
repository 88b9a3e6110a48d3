"""Attention that does no work across packed documents.

Under one mask, sdpa's cost grows with the square of the whole pack. This back end calls variable-length flash
attention on CUDA in 16 bits, and sdpa once per document on a CPU.

The pack's positions tell its layout. A document whose positions start at p > 0 has its first p tokens in common with
the pack's first document, and they stand there only.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "stillhouse_sdpa"
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")


def attend_by_document(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(NAME)


def sees_whole(config: Any, length: int) -> bool:
    """Whether no window hides any of a document of this length."""
    return all(length <= (getattr(config, name, None) or length) for name in WINDOWS)


@dataclass
class Pack:
    bounds: list[int]  # where each document starts in the pack, and where the last one ends
    lengths: list[int]  # with the shared tokens
    offsets: Tensor  # [documents + 1] the running sum of `lengths`
    whole: Tensor | None  # the pack's positions that make up the whole documents; None if nothing is shared
    own: Tensor | None  # the reverse


@lru_cache(maxsize=1)  # by identity: every layer gets the same tensor, and reading it makes a GPU wait
def _pack(positions: Tensor) -> Pack:
    values = positions[0].tolist()
    bounds = [0, *(n for n in range(1, len(values)) if values[n] != values[n - 1] + 1), len(values)]
    shared = [0, *(values[start] for start in bounds[1:-1])]
    lengths = [count + end - start for count, (start, end) in zip(shared, pairwise(bounds), strict=True)]
    offsets = [0, *accumulate(lengths)]
    pack = Pack(bounds, lengths, positions.new_tensor(offsets, dtype=torch.int32), None, None)
    if any(shared):
        whole = [
            n for count, span in zip(shared, pairwise(bounds), strict=True) for n in (*range(count), *range(*span))
        ]
        own = [
            n for count, (start, end) in zip(shared, pairwise(offsets), strict=True) for n in range(start + count, end)
        ]
        pack.whole, pack.own = positions.new_tensor(whole), positions.new_tensor(own)
    return pack


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, positions, width], and returns [batch, positions, heads, width]."""
    positions, length = options.get("position_ids"), query.shape[2]
    packed = positions is not None and positions.shape == (1, length) and len(query) == 1 and key.shape[2] == length
    if attention_mask is None or not packed or options.get("use_cache") or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    pack = _pack(positions)
    causal = attention_mask.dtype == torch.bool and getattr(module, "is_causal", False) and len(pack.lengths) > 1
    if not (causal and sees_whole(module.config, max(pack.lengths))):  # each document gets its corner of the mask
        if not query.is_cpu:
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        corners = [attention_mask[..., start:end, start:end] for start, end in pairwise(pack.bounds)]
        return _by_document(module, (query, key, value), corners, [mask.shape[-1] for mask in corners], options), None

    rows = [one[0].transpose(0, 1) for one in (query, key, value)]  # [positions, heads, width]
    rows = rows if pack.whole is None else [one.index_select(0, pack.whole) for one in rows]
    if dtype := _flash_dtype(query, value, options):
        (q, k, v), longest = (one.to(dtype).contiguous() for one in rows), max(pack.lengths)
        how: dict[str, Any] = {
            "scale": options.get("scaling"),
            "window_size": (-1, 0),
            "enable_gqa": k.shape[1] != q.shape[1],
        }
        output = cast(Tensor, varlen_attn(q, k, v, pack.offsets, pack.offsets, longest, longest, **how))[None]
    elif query.is_cpu or pack.whole is not None:
        heads = [one.transpose(0, 1)[None] for one in rows]
        output = _by_document(module, heads, [None] * len(pack.lengths), pack.lengths, options)
    else:  # on a GPU, one call under the mask costs less than many
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return output if pack.own is None else output.index_select(1, pack.own), None


def _by_document(module: nn.Module, tensors: Any, masks: list[Any], lengths: list[int], options: Any) -> Tensor:
    documents = zip(*(one.split(lengths, 2) for one in tensors), masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *document, **options)[0] for document in documents], 1)


def _flash_dtype(query: Tensor, value: Tensor, options: dict[str, Any]) -> torch.dtype | None:
    """The dtype in which flash attention can do this, if any. It needs an Ampere or later."""
    if not query.is_cuda or options.get("dropout") or options.get("softcap") or options.get("s_aux") is not None:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    fits = query.shape[-1] == value.shape[-1] <= 128 and query.shape[-1] % 8 == 0
    built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    able = built and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return dtype if dtype.itemsize == 2 and fits and able else None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
