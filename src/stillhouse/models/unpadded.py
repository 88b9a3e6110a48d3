"""BERT and its kin without work on padding. The loss and its gradient are those of the plain forward pass.

Given `layout=`, the layers see a batch's real tokens end to end, as [1, tokens, width]. Only attention pads them
again, in a few buckets of like length. Without that argument the model runs as it always does.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stillhouse.errors import InputError
from stillhouse.models.classifier import AVERAGING

NAME = "stillhouse_unpadded"
# A bucket's shortest text, as a share of its longest. On a GPU one call costs less than several small ones.
LIKE_LENGTH = 0.65


@dataclass
class Layout:
    shape: tuple[int, int]  # texts and length, as they were padded
    real: Tensor  # [tokens] their positions in that shape, flattened
    firsts: Tensor | None  # [texts] each text's first token, if the head reads no other
    buckets: list[Tensor]  # each [texts, length] bool: the real tokens
    padded: Tensor  # the token at each position of the buckets, which lie end to end
    back: Tensor  # [tokens] the reverse


def suits(config: Any) -> bool:
    plain = not (getattr(config, "is_decoder", False) or getattr(config, "chunk_size_feed_forward", 0))
    return config.model_type in AVERAGING and plain


def layout_of(mask: Tensor, first_only: bool) -> Layout:
    """`mask` [texts, length] has its padding on the right."""
    lengths = mask.sum(1).tolist()
    starts = torch.tensor([0, *accumulate(lengths)][:-1])
    groups: list[list[int]] = []
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        if not groups or (mask.is_cpu and lengths[text] < LIKE_LENGTH * lengths[groups[-1][0]]):
            groups.append([])
        groups[-1].append(text)
    buckets, tokens = [], []
    for texts in groups:
        places = torch.arange(lengths[texts[0]])
        buckets.append(places < torch.tensor([lengths[text] for text in texts])[:, None])
        tokens.append((starts[texts][:, None] + places * buckets[-1]).flatten())
    padded, real = torch.cat(tokens), torch.cat([bucket.flatten() for bucket in buckets]).nonzero()[:, 0]
    back, device = real[padded[real].argsort()], mask.device
    return Layout(
        (len(lengths), mask.shape[1]),
        mask.flatten().nonzero()[:, 0],
        starts.to(device) if first_only else None,
        [bucket.to(device) for bucket in buckets],
        padded.to(device),
        back.to(device),
    )


def prepare(model: Any) -> None:
    """Lets the model take `layout=`."""
    family = AVERAGING[model.config.model_type]
    stack = model.base_model.get_submodule(family["layers"].partition(".")[0])
    model.set_attn_implementation(NAME)
    stack.register_forward_pre_hook(_unpad, with_kwargs=True)
    stack.register_forward_hook(_pad, with_kwargs=True)
    _FirstTokens(model.base_model.get_submodule(family["layers"])[-1], family["attention_norm"])


def is_prepared(model: Any) -> bool:
    return model.config._attn_implementation == NAME


def check(model: Any, inputs: dict[str, Tensor], first_only: bool) -> None:
    """Compares both ways on the first input, beside a shorter copy of it."""
    inputs = {name: value[[0, 0]] for name, value in inputs.items()}
    mask = inputs["attention_mask"]
    mask[0, max(1, int(mask[0].sum()) // 2) :] = 0
    plain, fast = (model(**inputs, **extra)[0].float() for extra in ({}, {"layout": layout_of(mask, first_only)}))
    if plain.ndim == 3:
        plain, fast = plain[mask.bool()], fast[mask.bool()]
    exact = not torch.is_autocast_enabled(mask.device.type)
    if (fast - plain).norm() > (1e-3 if exact else 0.1) * plain.norm() + 1e-6:
        raise InputError(f"{type(model).__name__} answers differently without its padding. Set model.attention=sdpa.")


class _FirstTokens:
    """Where the head reads each text's first token, the last layer's feed-forward block runs on no other."""

    def __init__(self, layer: nn.Module, norm: str) -> None:
        self.firsts: Tensor | None = None
        layer.register_forward_pre_hook(self.note, with_kwargs=True)  # also when checkpointing runs the layer again
        layer.get_submodule(norm).register_forward_pre_hook(self.select)

    def note(self, _: nn.Module, arguments: tuple, options: dict[str, Any]) -> None:
        self.firsts = options["layout"].firsts if "layout" in options else None

    def select(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        return None if self.firsts is None else arguments[0].index_select(1, self.firsts)


def _unpad(_: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
    if "layout" not in options:
        return None
    states = arguments[0] if arguments else options.pop("hidden_states")
    return (states.flatten(0, 1).index_select(0, options["layout"].real)[None], *arguments[1:]), options


def _pad(_: nn.Module, arguments: tuple, options: dict[str, Any], output: Any) -> None:
    if "layout" not in options:
        return
    layout, tokens = options["layout"], output.last_hidden_state[0]
    if layout.firsts is None:
        states = tokens.new_zeros(layout.shape[0] * layout.shape[1], tokens.shape[-1])
        output.last_hidden_state = states.index_copy(0, layout.real, tokens).unflatten(0, layout.shape)
    else:
        output.last_hidden_state = tokens[:, None]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, positions, width], and returns [batch, positions, heads, width]."""
    if (layout := options.pop("layout", None)) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    sizes = [bucket.numel() for bucket in layout.buckets]
    parts = [one.squeeze(0).transpose(0, 1).index_select(0, layout.padded).split(sizes) for one in (query, key, value)]
    outputs = []
    for real, *rows in zip(layout.buckets, *parts, strict=True):
        q, k, v = (one.unflatten(0, real.shape).transpose(1, 2) for one in rows)
        output = nn.functional.scaled_dot_product_attention(
            q, k, v, real[:, None, None], options.get("dropout", 0.0), scale=options.get("scaling")
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.back)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
