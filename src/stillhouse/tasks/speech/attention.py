"""The encoder's attention in bf16 on AMD processors.

There, sdpa multiplies with MKL, and is no faster in bf16 than in fp32. Plain matmuls go through oneDNN and use the
bf16 units, and one head's 1,500 x 1,500 scores stay in the cache. It rounds as `eager` does, and like `eager` keeps
the scores for the backward pass: 4.5 MB for each head, layer and clip.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from stillhouse.models.devices import cpu_capabilities
from stillhouse.models.matmul import uses_onednn

NAME = "stillhouse_by_head"


def attend_by_head(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and uses_onednn() and cpu_capabilities().get("avx512_bf16"):
        model.set_attn_implementation(NAME)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [clips, heads, positions, width], and returns [clips, positions, heads, width]."""
    suits = query.is_cpu and query.dtype == torch.bfloat16 and not module.is_decoder
    if not suits or attention_mask is not None or options["dropout"]:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    heads = zip((query * options["scaling"]).flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), strict=True)
    return torch.stack([(q @ k.T).softmax(-1) @ v for q, k, v in heads]).view_as(query).transpose(1, 2), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
