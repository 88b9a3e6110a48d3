"""Attention that does no work across packed documents or beyond a window, in memory that grows linearly.

On CUDA in 16 bits, this back end calls variable-length flash attention. Otherwise it calls sdpa, or the family's own
eager attention, once per document; where that needs a mask, once per block of a document's queries.

The pack's positions tell its layout. A document whose positions start at p > 0 has its first p tokens in common with
the pack's first document, and they stand there only.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from stillhouse.models.devices import on_host, to_device
from stillhouse.models.varlen import takes_window, varlen_attention
from stillhouse.tasks.text.masks import LazyMask, lazy_mask

NAME, EAGER = "stillhouse_sdpa", "stillhouse_eager"
WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
BY_NAME = ("minimax_m3",)  # under a back end of another name, these leave their sparse pattern out of the mask
BLOCK = 1024  # queries under one mask
GPU_MASK = 4096  # up to this many positions, one call under the whole mask costs CUDA less than many calls

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Any]]

_causal_in_packs: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def attend_by_document(model: Any) -> None:
    """Families with soft caps or sinks cannot use sdpa, so they keep their own formula."""
    name, family = model.config._attn_implementation, inspect.getmodule(type(model))
    takes_back_ends = hasattr(family, "ALL_ATTENTION_FUNCTIONS") and hasattr(family, "eager_attention_forward")
    if name in ("sdpa", "eager") and takes_back_ends and not model.config.model_type.startswith(BY_NAME):
        model.set_attn_implementation(NAME if name == "sdpa" else EAGER)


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


@lru_cache(maxsize=1)  # by identity: every layer gets the same tensor
def pack_of(positions: Tensor) -> Pack:
    values = on_host(positions)[0].tolist()
    bounds = [0, *(n for n in range(1, len(values)) if values[n] != values[n - 1] + 1), len(values)]
    shared = [0, *(values[start] for start in bounds[1:-1])]
    lengths = [count + end - start for count, (start, end) in zip(shared, pairwise(bounds), strict=True)]
    offsets = [0, *accumulate(lengths)]
    pack = Pack(bounds, lengths, to_device(torch.tensor(offsets, dtype=torch.int32), positions.device), None, None)
    if any(shared):
        whole = [
            n for count, span in zip(shared, pairwise(bounds), strict=True) for n in (*range(count), *range(*span))
        ]
        own = [
            n for count, (start, end) in zip(shared, pairwise(offsets), strict=True) for n in range(start + count, end)
        ]
        pack.whole, pack.own = (to_device(torch.tensor(one), positions.device) for one in (whole, own))
    return pack


@torch.compiler.disable  # it branches on the lengths of the pack's documents
def _attention(
    attend: Callable[..., tuple[Tensor, Any]],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Takes [batch, heads, positions, width], and returns [batch, positions, heads, width]."""
    if (slots := options.get("slots")) is not None:  # generation, with its own cache
        return slots.attend(query, key, value, attention_mask, options), None
    kernel, mask, length = partial(attend, module, **options), attention_mask, query.shape[2]
    if not isinstance(mask, LazyMask) or "whole" in vars(mask):  # the model may have changed one that it has built
        return kernel(query, key, value, mask)
    positions = options.get("position_ids")
    if key.shape[2] != length or options.get("position_bias") is not None or not _is_causal(module, mask, positions):
        return kernel(query, key, value, mask.block(slice(0, length), slice(0, mask.shape[3])))

    is_pack = positions is not None and positions.shape == (1, length) and len(query) == 1 and not mask.is_padded
    pack = pack_of(positions) if is_pack else None
    if pack and attend is _sdpa:
        output = _without_mask(kernel, (query, key, value), pack, mask.window, options)
        if output is not None:
            return output, None
    bounds = pack.bounds if pack and (not query.is_cuda or length > GPU_MASK) else [0, length]
    return _under_mask(kernel, (query, key, value), mask, bounds), None


def _is_causal(module: nn.Module, mask: LazyMask, positions: Tensor | None) -> bool:
    """Reading the answer makes the host wait. For the packs that it has made, a layer's first answer holds."""
    if positions is None or on_host(positions) is positions:
        return mask.is_causal
    if module not in _causal_in_packs:
        _causal_in_packs[module] = mask.is_causal
    return _causal_in_packs[module]


def _sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """Only flash attention takes grouped queries. Without it, CUDA would fall to the kernel that keeps every score."""
    groups = getattr(module, "num_key_value_groups", 1)
    is_grouped = mask is None and groups > 1 and key.shape[-1] == value.shape[-1] <= 256
    if is_grouped and query.is_cuda and query.shape[2] > 1 and not _flash_dtype(query, value, options):
        key, value = repeat_kv(key, groups), repeat_kv(value, groups)
    return sdpa_attention_forward(module, query, key, value, mask, **options)


def _without_mask(kernel: Kernel, tensors: Any, pack: Pack, window: int | None, options: Any) -> Tensor | None:
    """None where a mask is needed, or is faster."""
    query, _, value = tensors
    longest, dtype = max(pack.lengths), _flash_dtype(query, value, options)
    hides = window is not None and longest > window
    if hides and not (dtype and takes_window() and options.get("sliding_window") == window):
        return None
    if query.is_cuda and not dtype and pack.whole is None and pack.bounds[-1] <= GPU_MASK:
        return None
    rows = [one[0].transpose(0, 1) for one in tensors]  # [positions, heads, width]
    rows = rows if pack.whole is None else [one.index_select(0, pack.whole) for one in rows]
    if dtype:
        q, k, v = (one.to(dtype).contiguous() for one in rows)
        output = varlen_attention(q, k, v, pack.offsets, longest, options.get("scaling"), window if hides else None)[
            None
        ]
    else:
        documents = zip(*(one.transpose(0, 1)[None].split(pack.lengths, 2) for one in rows), strict=True)
        output = torch.cat([kernel(q, k, v, None)[0] for q, k, v in documents], 1)
    return output if pack.own is None else output.index_select(1, pack.own)


def _under_mask(kernel: Kernel, tensors: Any, mask: LazyMask, bounds: list[int]) -> Tensor:
    """A long document's blocks are computed again in the backward pass, so that no mask or score is kept for it."""

    def attend(query: Tensor, key: Tensor, value: Tensor, queries: slice, keys: slice) -> Tensor:
        return kernel(query, key, value, mask.block(queries, keys))[0]

    size = BLOCK if not tensors[0].is_cuda or bounds[-1] > GPU_MASK else GPU_MASK
    lengths, outputs = [end - start for start, end in pairwise(bounds)], []
    for start, query, key, value in zip(bounds, *(one.split(lengths, 2) for one in tensors), strict=False):
        is_long = query.shape[2] > size and torch.is_grad_enabled()
        run = partial(checkpoint, attend, use_reentrant=False) if is_long else attend
        for number, block in enumerate(query.split(size, 2)):
            first, end = number * size, number * size + block.shape[2]
            seen = max(0, first + 1 - mask.window) if mask.window else 0
            places = slice(start + first, start + end), slice(start + seen, start + end)
            outputs.append(run(block, key[:, :, seen:end], value[:, :, seen:end], *places))
    return torch.cat(outputs, 1)


def _own_eager(module: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, Any]:
    family: Any = inspect.getmodule(type(module).forward)
    return family.eager_attention_forward(module, *tensors, **options)


def _flash_dtype(query: Tensor, value: Tensor, options: dict[str, Any]) -> torch.dtype | None:
    """The dtype in which flash attention can do this, if any. It needs an Ampere or later."""
    if not query.is_cuda or options.get("dropout") or options.get("softcap") or options.get("s_aux") is not None:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    fits = query.shape[-1] == value.shape[-1] <= 128 and query.shape[-1] % 8 == 0
    built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    able = built and torch.cuda.get_device_capability(query.device) >= (8, 0)
    return dtype if dtype.itemsize == 2 and fits and able else None


AttentionInterface.register(NAME, partial(_attention, _sdpa))
AttentionInterface.register(EAGER, partial(_attention, _own_eager))
AttentionMaskInterface.register(NAME, partial(lazy_mask, sdpa_mask))
AttentionMaskInterface.register(EAGER, partial(lazy_mask, eager_mask))
