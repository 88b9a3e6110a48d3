"""A cache with a slot for each row, so that rows join and leave a batch one by one (continuous batching).

Prompts are read end to end, without padding. What a prompt has in common with another row's is copied, not computed
again. The model runs without a cache of its own, and its attention layers call `Slots.attend`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import DynamicCache

from stillhouse.models.devices import to_device

SPARE = 64  # positions by which a cache grows at a time
PASS_TOKENS = 1024  # of prompts, in one forward pass
CPU_BLOCK = 32  # slots that attend together
UNKNOWN_OPTIONS = ("position_bias", "softcap", "s_aux")


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    return int(np.append(np.not_equal(first[:length], second[:length]), True).argmax())


def on_device(values: Sequence[int], device: torch.device) -> Tensor:
    return to_device(torch.tensor(values, dtype=torch.long), device)


@dataclass
class _Span:
    """Positions of a slot that a pass computes. Those before them are first copied from `source`, if there is one."""

    slot: int
    start: int
    end: int
    source: int | None


class Slots:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.windows = [getattr(layer, "sliding_window", None) for layer in DynamicCache(config=model.config).layers]
        self.is_faithful = True  # every layer so far has asked for plain attention, once in a pass
        self._prompts: list[Sequence[int]] = []  # by slot, without the opening
        self._lengths: list[int] = []
        self._stores: dict[int, list[Tensor]] = {}  # by layer: keys and values [slots, heads, positions, width]
        self._opening: dict[int, list[Tensor]] = {}  # by layer: keys and values [heads, positions, width]
        self._offset = 0  # the opening's length

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def token_bytes(self) -> int:
        return sum(store[0, :, 0].nbytes for pair in self._stores.values() for store in pair)

    @property
    def can_set_apart(self) -> bool:
        """Attention over two stores needs the scores themselves, which 16 bits would round too coarsely."""
        return not any(self.windows) and all(values.dtype.itemsize >= 4 for _, values in self._stores.values())

    def set_apart(self, opening: Sequence[int]) -> None:
        """Stores once what all later prompts begin with."""
        self.add([opening])
        self._opening = {n: [one[0, :, : len(opening)].clone() for one in pair] for n, pair in self._stores.items()}
        self._prompts, self._lengths, self._stores, self._offset = [], [], {}, len(opening)

    def add(self, prompts: Sequence[Sequence[int]]) -> None:
        """Reads each prompt into a new slot, after the others."""
        passes: list[list[_Span]] = []
        room = 0
        for prompt in prompts:
            own = prompt[self._offset :]
            known = [common_length(own[:-1], other) for other in self._prompts]
            start = max(known, default=0)
            source = known.index(start) if start else None
            while start < len(own):
                if not room:
                    passes.append([])
                    room = PASS_TOKENS
                end = min(len(own), start + room)
                passes[-1].append(_Span(len(self), start, end, source))
                start, source, room = end, None, room - (end - start)
            self._prompts.append(own)
            self._lengths.append(len(own))
        for spans in passes:
            ids = [token for span in spans for token in self._prompts[span.slot][span.start : span.end]]
            places = [place for span in spans for place in range(span.start, span.end)]
            device = self.model.device
            self._forward(on_device(ids, device)[None], on_device(places, device)[None], spans)

    def step(self, tokens: Tensor) -> Tensor:
        """Appends a token to each slot, and returns the logits after it [slots, vocab]."""
        places = on_device(self._lengths, tokens.device)
        self._lengths = [length + 1 for length in self._lengths]
        return self._forward(tokens[:, None], places[:, None], [])[:, -1]

    def keep(self, kept: Sequence[int]) -> list[int]:
        """Frees the other slots. The last rows move into the gaps; returns each slot's former number."""
        moving = [slot for slot in kept if slot >= len(kept)]
        order = [slot if slot in kept else moving.pop() for slot in range(len(kept))]
        for slot, former in enumerate(order):
            if slot != former:
                for pair in self._stores.values():
                    for store in pair:
                        store[slot, :, : self._lengths[former]] = store[former, :, : self._lengths[former]]
        self._prompts, self._lengths = [self._prompts[n] for n in order], [self._lengths[n] for n in order]
        return order

    def _forward(self, ids: Tensor, places: Tensor, spans: list[_Span]) -> Tensor:
        rows, length = ids.shape
        self._spans, self._places, self._layer = spans, places, 0
        self._masks: dict[Any, Tensor] = {}
        # transformers hands a mask of four dimensions on as it is.
        self._given = ids.new_ones((), dtype=torch.bool).expand(rows, 1, length, length)
        inputs = {"input_ids": ids, "position_ids": places + self._offset, "attention_mask": self._given}
        logits = self.model(**inputs, use_cache=False, logits_to_keep=1, slots=self).logits
        self.is_faithful &= self._layer == len(self.windows)
        return logits

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """Takes [batch, heads, positions, width], and returns [batch, positions, heads, width]."""
        layer, self._layer = self._layer, self._layer + 1
        self.is_faithful &= mask is self._given and all(options.get(name) is None for name in UNKNOWN_OPTIONS)
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotating them widens them
        stores, window = self._room(layer, (key, value)), self.windows[layer % len(self.windows)]
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        if not self._spans:
            return self._attend_last(layer, query, (key, value), window, scale)
        outputs, lengths = [], [span.end - span.start for span in self._spans]
        for span, asking, *new in zip(
            self._spans, *(one.split(lengths, 2) for one in (query, key, value)), strict=True
        ):
            for store, states in zip(stores, new, strict=True):
                if span.source is not None:
                    store[span.slot, :, : span.start] = store[span.source, :, : span.start]
                store[span.slot, :, span.start : span.end] = states[0]
            seen = [store[span.slot, :, : span.end] for store in stores]
            if self._opening:
                seen = [torch.cat(parts, 1) for parts in zip(self._opening[layer], seen, strict=True)]
            keys, values = (one.repeat_interleave(query.shape[1] // len(one), 0)[None] for one in seen)
            sees = self._span_mask(span, window)
            outputs.append(scaled_dot_product_attention(asking, keys, values, sees, scale=scale).transpose(1, 2))
        return torch.cat(outputs, 1)

    def _attend_last(
        self, layer: int, query: Tensor, new: Sequence[Tensor], window: int | None, scale: float
    ) -> Tensor:
        """One position of each slot. Neighbours are often of like length, so a CPU reads less a block at a time."""
        rows = len(query)
        if window not in self._masks:
            self._masks[window] = _mask(self._places, max(self._lengths), window, query.dtype)[:, None]
        for store, states in zip(self._stores[layer], new, strict=True):
            store[:rows].scatter_(2, self._places[:, None, None].expand_as(states), states)
        outputs, size = [], CPU_BLOCK if query.is_cpu else rows
        for start in range(0, rows, size):
            block = slice(start, min(rows, start + size))
            longest = max(self._lengths[block])
            keys, values = (store[block, :, :longest] for store in self._stores[layer])
            mask = self._masks[window][block, ..., :longest]
            outputs.append(self._attend_block(layer, query[block], keys, values, mask, scale))
        return torch.cat(outputs).reshape(rows, 1, query.shape[1], -1)

    def _attend_block(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
    ) -> Tensor:
        """The query heads that share a key head stand in for positions."""
        query = query.reshape(*keys.shape[:2], -1, query.shape[-1])
        if not self._opening:
            return scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        (opening_keys, opening_values), query = self._opening[layer], query * scale
        scores = torch.einsum("rhgw,hpw->rhgp", query, opening_keys), query @ keys.mT + mask
        early, late = torch.cat(scores, -1).softmax(-1).split([self._offset, keys.shape[2]], -1)
        return late @ values + torch.einsum("rhgp,hpw->rhgw", early, opening_values)

    def _span_mask(self, span: _Span, window: int | None) -> Tensor:
        name = span.start, span.end, window
        if name not in self._masks:
            places = torch.arange(self._offset + span.start, self._offset + span.end, device=self._places.device)
            self._masks[name] = _mask(places[None], self._offset + span.end, window, self._stores[0][1].dtype)[None]
        return self._masks[name]

    def _room(self, layer: int, new: Sequence[Tensor]) -> list[Tensor]:
        """The layer's stores, enlarged if need be. Zeros fill them, as no mask would hide a NaN."""
        rows, longest, old = len(self), max(self._lengths), self._stores.get(layer, [])
        if not old or rows > old[0].shape[0] or longest > old[0].shape[2]:
            self._stores[layer] = [one.new_zeros(rows, one.shape[1], longest + SPARE, one.shape[3]) for one in new]
            for store, earlier in zip(self._stores[layer], old, strict=False):
                kept = earlier[:rows, :, :longest]
                store[: len(kept), :, : kept.shape[2]] = kept
        return self._stores[layer]


def _mask(places: Tensor, length: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[rows, queries, length], to add to the scores of the queries at `places` [rows, queries]."""
    distances = places[..., None] - torch.arange(length, device=places.device)
    hidden = (distances < 0) | (distances >= (window or length))
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
