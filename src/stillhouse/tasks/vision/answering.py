"""Answers to a batch of prompts, each with the probability that it begins with "yes" rather than "no"."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList

from stillhouse.batch import moved
from stillhouse.data.example import Example
from stillhouse.data.words import words
from stillhouse.tasks.text.generation import GREEDY, Choose, greedy
from stillhouse.tasks.vision.encoding import frames_of, in_own_pixels, pictures_of
from stillhouse.tasks.vision.frozen_encoder import FEATURES, VisionTower, connected
from stillhouse.tasks.vision.scoring import FIELD_NAME, Answer


def answer(
    model: Any, tower: VisionTower, examples: Sequence[Example], stops: list[int], most: int, choose: Choose = greedy
) -> list[Answer]:
    """Each example's last reply is generated anew, from the tokens before it."""
    processor, tokenizer = tower.processor, tower.processor.tokenizer
    prompts = [torch.from_numpy(example.tokens[: example.details["prompt"]]).long() for example in examples]
    ids = pad_sequence(prompts, batch_first=True, padding_value=stops[0], padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, prompts)), batch_first=True, padding_side="left")
    known = tower.known(examples) or []
    pictures = [] if known else [picture for example in examples for picture in pictures_of(example)]
    inputs = {"input_ids": ids, "attention_mask": mask} | processor.inputs(ids, pictures) | tower.inputs(known)
    inputs = moved(inputs, model.device)
    if known:
        inputs["mm_encoder_outputs"] = connected(model, inputs.pop(FEATURES))
    yes, no = (_openings(tokenizer, word) for word in ("yes", "no"))
    odds: list[Tensor] = []  # for each step, [batch]
    best: list[Tensor] = []  # likewise: the chosen token's log-probability

    def note(_: Tensor, logits: Tensor) -> Tensor:
        odds.append(logits[:, yes].float().logsumexp(-1) - logits[:, no].float().logsumexp(-1))
        tokens = choose(logits.float(), list(range(len(logits))))[:, None]
        best.append(logits.float().log_softmax(-1).gather(1, tokens)[:, 0])
        return torch.full_like(logits, -torch.inf).scatter(1, tokens, 0.0)

    config = model.config.get_text_config()
    room = (getattr(config, "max_position_embeddings", None) or 2**31) - ids.shape[1]
    outputs = model.generate(
        **inputs,
        max_new_tokens=min(most, room),
        **GREEDY,
        eos_token_id=stops,
        pad_token_id=stops[0],
        suppress_tokens=[model.config.image_token_id],
        logits_processor=LogitsProcessorList([note]),
    )[:, ids.shape[1] :].tolist()
    answers, chosen = [], torch.stack(best, 1)
    for row, output in enumerate(outputs):
        step = _deciding_step(tokenizer, output)
        text = tokenizer.decode([token for token in output if token not in stops]).strip()
        text = in_own_pixels(processor, text, frames_of(examples[row]), examples[row].details.get("pixels", 0))
        end = next((step + 1 for step, token in enumerate(output) if token in stops), None)
        confidence = chosen[row, :end].mean().exp().item()
        answers.append(Answer(text, odds[step][row].cpu().double().sigmoid().item(), confidence, end is not None))
    return answers


def _deciding_step(tokenizer: Any, output: list[int]) -> int:
    """That of the first token that is not blank, after a field's name if the answer begins with one."""
    text = tokenizer.decode(output)
    named = FIELD_NAME.match(text)
    start = named.end() if named and words(named[1]) not in (["yes"], ["no"]) else 0
    return next((step for step in range(len(output)) if tokenizer.decode(output[: step + 1])[start:].strip()), 0)


def _openings(tokenizer: Any, word: str) -> list[int]:
    """The first token that is not blank, of each spelling of the word."""
    spellings = [space + form for space in ("", " ") for form in (word, word.title())]
    encoded = tokenizer(spellings, add_special_tokens=False)["input_ids"]
    return sorted({next(token for token in tokens if tokenizer.decode([token]).strip()) for tokens in encoded})
