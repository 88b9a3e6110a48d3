"""Greedy decoding or beam search, with the prompts that training uses.

Whisper's own `generate` gives the same tokens, but takes one task for a whole batch, and needs tables in
generation_config.json that many fine-tuned checkpoints lack.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, WhisperTimeStampLogitsProcessor

from stillhouse.tasks.speech.prompts import Prompts
from stillhouse.tasks.text.generation import GREEDY, Choose, Reply, generate, greedy


def listen(model: Any, features: Tensor) -> Any:
    """The encoder's output for [clips, bins, frames]."""
    encoder = model.get_encoder()
    return encoder(features.to(model.device, encoder.conv1.weight.dtype))


def detect_languages(model: Any, heard: Any, prompts: Prompts) -> list[str]:
    """The likeliest language of each clip."""
    starts = torch.full((len(heard[0]), 1), prompts.start, device=model.device)
    logits = model(encoder_outputs=heard, decoder_input_ids=starts, use_cache=False).logits[:, 0]
    return [list(prompts.languages)[n] for n in logits[:, list(prompts.languages.values())].argmax(-1).tolist()]


def transcribe(
    model: Any,
    heard: Any,
    starts: Sequence[Sequence[int]],
    prompts: Prompts,
    most: int,
    timed: bool = False,
    beams: int = 1,
) -> list[Reply]:
    """At most `most` tokens after each clip's start. If `timed`, timestamps open and close each cue."""
    settings, size = model.generation_config, model.config.vocab_size
    controls = prompts.controls.difference(prompts.timestamps if timed else ())
    never = [n for n in (*controls, *(settings.suppress_tokens or ())) if n < size and n != prompts.end]
    not_first = [n for n in settings.begin_suppress_tokens or () if n < size]
    rules = _timestamp_rules(settings, prompts, len(starts[0])) if timed else None
    if beams > 1:
        search = GenerationConfig(
            **GREEDY | {"num_beams": beams},
            max_new_tokens=most,
            eos_token_id=prompts.end,
            pad_token_id=prompts.end,
            suppress_tokens=never,
            begin_suppress_tokens=not_first or None,
        )
        return _beam_search(model, heard, starts, search, rules)

    def encoded(numbers: list[int], _: Tensor) -> dict[str, Any]:
        return {"encoder_states": heard[0][numbers]}

    choose = _greedy_under(rules, starts) if rules else greedy
    return generate(
        model, starts, [prompts.end], most, choose=choose, media=encoded, banned=never, banned_first=not_first
    )


def _timestamp_rules(settings: Any, prompts: Prompts, prompt_length: int) -> Any:
    """Whisper's: timestamps come in pairs, never go back, and win when together they outweigh every word."""
    tables: Any = SimpleNamespace(
        no_timestamps_token_id=prompts.timestamps[0] - 1,
        eos_token_id=prompts.end,
        max_initial_timestamp_index=getattr(settings, "max_initial_timestamp_index", None),
    )
    return WhisperTimeStampLogitsProcessor(tables, prompt_length)


def _greedy_under(rules: Any, starts: Sequence[Sequence[int]]) -> Choose:
    written = list(map(list, starts))

    def choose(logits: Tensor, numbers: list[int]) -> Tensor:
        tokens = greedy(rules(torch.tensor([written[number] for number in numbers]), logits), numbers)
        for number, token in zip(numbers, tokens.tolist(), strict=True):
            written[number].append(token)
        return tokens

    return choose


def _beam_search(model: Any, heard: Any, starts: Sequence[Sequence[int]], settings: Any, rules: Any) -> list[Reply]:
    """By transformers' general `generate`, since Whisper's own would put its prompt in place of ours."""
    rows: Any = GenerationMixin.generate(
        model.get_base_model() if hasattr(model, "get_base_model") else model,
        encoder_outputs=heard,
        decoder_input_ids=torch.tensor(starts, device=model.device),
        generation_config=settings,
        logits_processor=LogitsProcessorList([rules] if rules else []),
    )
    replies, end = [], settings.eos_token_id
    for row in rows[:, len(starts[0]) :].tolist():
        replies.append(Reply(row[: row.index(end) + 1], ended=True) if end in row else Reply(row))
    return replies
