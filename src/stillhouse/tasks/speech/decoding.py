"""Greedy decoding with the prompts that training uses.

Whisper's own `generate` gives the same tokens, but takes one task for a whole batch, and needs tables in
generation_config.json that many fine-tuned checkpoints lack.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.tasks.speech.prompts import Prompts
from stillhouse.tasks.text.generation import Reply, generate


def listen(model: Any, features: Tensor) -> Any:
    """The encoder's output for [clips, bins, frames]."""
    encoder = model.get_encoder()
    return encoder(features.to(model.device, encoder.conv1.weight.dtype))


def detect_languages(model: Any, heard: Any, prompts: Prompts) -> list[str]:
    """The likeliest language of each clip."""
    starts = torch.full((len(heard[0]), 1), prompts.start, device=model.device)
    logits = model(encoder_outputs=heard, decoder_input_ids=starts, use_cache=False).logits[:, 0]
    return [list(prompts.languages)[n] for n in logits[:, list(prompts.languages.values())].argmax(-1).tolist()]


def transcribe(model: Any, heard: Any, starts: Sequence[Sequence[int]], prompts: Prompts, most: int) -> list[Reply]:
    """At most `most` tokens after each clip's start."""
    settings, size = model.generation_config, model.config.vocab_size
    never = [n for n in (*prompts.controls, *(settings.suppress_tokens or ())) if n < size and n != prompts.end]
    not_first = [n for n in settings.begin_suppress_tokens or () if n < size]

    def encoded(numbers: list[int], _: Tensor) -> dict[str, Any]:
        return {"encoder_states": heard[0][numbers]}

    return generate(model, starts, [prompts.end], most, media=encoded, banned=never, banned_first=not_first)
