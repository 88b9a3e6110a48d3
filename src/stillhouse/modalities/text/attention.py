"""Attention that does no work across packed documents.

sdpa on a CPU computes every score and then masks, so its cost grows with the square of the whole pack. This back end
calls it once per document, on that document's corner of the mask, which keeps sliding windows as they are.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "stillhouse_sdpa"


def attend_by_document(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        model.set_attn_implementation(NAME)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, positions, width], and returns [batch, positions, heads, width]."""
    positions, length = options.get("position_ids"), query.shape[2]
    packed = positions is not None and positions.shape == (1, length) and len(query) == 1 and key.shape[2] == length
    if attention_mask is None or not packed or not query.is_cpu or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    bounds = [0, *((options["position_ids"][0].diff() != 1).nonzero()[:, 0] + 1).tolist(), length]
    sizes = [end - start for start, end in pairwise(bounds)]
    masks = [attention_mask[..., start:end, start:end] for start, end in pairwise(bounds)]
    documents = zip(query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *document, **options)[0] for document in documents], 1), None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
