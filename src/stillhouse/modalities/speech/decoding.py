"""Greedy decoding with the prompts that training uses.

Whisper's own `generate` gives the same tokens, but takes one task for a whole batch, and needs tables in
generation_config.json that many fine-tuned checkpoints lack.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.modalities.speech.prompts import Prompts


def listen(model: Any, features: Tensor) -> Any:
    """The encoder's output for [clips, bins, frames]."""
    encoder = model.get_encoder()
    return encoder(features.to(model.device, encoder.conv1.weight.dtype))


def detect_language(model: Any, heard: Any, prompts: Prompts) -> str:
    """The likeliest language of one clip."""
    start = torch.tensor([[prompts.start]], device=model.device)
    logits = model(encoder_outputs=heard, decoder_input_ids=start, use_cache=False).logits[0, 0]
    return list(prompts.languages)[int(logits[list(prompts.languages.values())].argmax())]


def decode(model: Any, heard: Any, starts: Sequence[Sequence[int]], prompts: Prompts, most: int) -> list[list[int]]:
    """At most `most` tokens after each clip's start, without end-of-text."""
    settings = model.generation_config
    never = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=model.device)
    never[[n for n in (*prompts.controls, *(settings.suppress_tokens or ())) if n < len(never)]] = True
    never[prompts.end] = False
    banned = never.clone()
    banned[[n for n in settings.begin_suppress_tokens or () if n < len(never)]] = True

    ids, cache = torch.tensor(starts, device=model.device), None
    ended = torch.zeros(len(ids), dtype=torch.bool, device=model.device)
    columns = [ids[:, :0]]
    while len(columns) <= most and not ended.all():
        output = model(encoder_outputs=heard, decoder_input_ids=ids, cache=cache, use_cache=True)
        chosen = output.logits[:, -1].masked_fill(banned, -torch.inf).argmax(-1)
        ended |= chosen == prompts.end
        ids, cache, banned = chosen.masked_fill(ended, prompts.end)[:, None], output.cache, never
        columns.append(ids)
    return [[token for token in row if token != prompts.end] for row in torch.cat(columns, 1).tolist()]
