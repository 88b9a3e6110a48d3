"""Greedy decoding with the prompts that training uses.

Whisper's own `generate` gives the same tokens, but takes one task for a whole batch, and needs tables in
generation_config.json that many fine-tuned checkpoints lack.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.tasks.speech.prompts import Prompts
from stillhouse.tasks.text.generation import Reply, log_probabilities


def listen(model: Any, features: Tensor) -> Any:
    """The encoder's output for [clips, bins, frames]."""
    encoder = model.get_encoder()
    return encoder(features.to(model.device, encoder.conv1.weight.dtype))


def detect_languages(model: Any, heard: Any, prompts: Prompts) -> list[str]:
    """The likeliest language of each clip."""
    starts = torch.full((len(heard[0]), 1), prompts.start, device=model.device)
    logits = model(encoder_outputs=heard, decoder_input_ids=starts, use_cache=False).logits[:, 0]
    return [list(prompts.languages)[n] for n in logits[:, list(prompts.languages.values())].argmax(-1).tolist()]


def detect_language(model: Any, heard: Any, prompts: Prompts) -> str:
    return detect_languages(model, heard, prompts)[0]


def decode(model: Any, heard: Any, starts: Sequence[Sequence[int]], prompts: Prompts, most: int) -> list[list[int]]:
    """At most `most` tokens after each clip's start, without end-of-text."""
    return [reply.content for reply in transcribe(model, heard, starts, prompts, most)]


def transcribe(model: Any, heard: Any, starts: Sequence[Sequence[int]], prompts: Prompts, most: int) -> list[Reply]:
    """Clips that have ended leave the batch, so one that loops does not hold the others up."""
    settings = model.generation_config
    never = torch.zeros(model.config.vocab_size, dtype=torch.bool, device=model.device)
    never[[n for n in (*prompts.controls, *(settings.suppress_tokens or ())) if n < len(never)]] = True
    never[prompts.end] = False
    banned = never.clone()
    banned[[n for n in settings.begin_suppress_tokens or () if n < len(never)]] = True

    ids, states, cache = torch.tensor(starts, device=model.device), heard[0], None
    rows = replies = [Reply() for _ in starts]
    for _ in range(most):
        output = model(encoder_outputs=(states,), decoder_input_ids=ids, cache=cache, use_cache=True)
        logits = output.logits[:, -1].masked_fill(banned, -torch.inf)
        chosen = logits.argmax(-1)
        for reply, token, score in zip(rows, chosen.tolist(), log_probabilities(logits, chosen), strict=True):
            if not reply.ended:
                reply.add(token, score, [prompts.end])
        ids, cache, banned = chosen[:, None], output.cache, never
        if not (live := [row for row, reply in enumerate(rows) if not reply.ended]):
            break
        if 2 * len(live) <= len(rows):  # leaving costs a copy of the cache, so rows leave in groups
            kept = torch.tensor(live, device=model.device)
            cache.batch_select_indices(kept)
            ids, states, rows = ids[kept], states[kept], [rows[row] for row in live]
    return replies
