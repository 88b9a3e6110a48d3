"""Answers to a batch of prompts, each with the probability that it begins with "yes" rather than "no"."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stillhouse.batch import moved
from stillhouse.data.example import Example
from stillhouse.data.words import words
from stillhouse.tasks.text.generation import Choose, generate, greedy
from stillhouse.tasks.vision.encoding import frames_of, in_own_pixels, pictures_of
from stillhouse.tasks.vision.frozen_encoder import FEATURES, VisionTower, connected
from stillhouse.tasks.vision.scoring import FIELD_NAME, Answer


def answer(
    model: Any, tower: VisionTower, examples: Sequence[Example], stops: list[int], most: int, choose: Choose = greedy
) -> list[Answer]:
    """Each example's last reply is generated anew, from the tokens before it."""
    processor, tokenizer = tower.processor, tower.processor.tokenizer
    yes, no = (_openings(tokenizer, word) for word in ("yes", "no"))
    odds: list[list[Tensor]] = [[] for _ in examples]  # of yes against no, at each step

    def pictures(numbers: list[int], ids: Tensor) -> dict[str, Any]:
        some = [examples[number] for number in numbers]
        known = tower.known(some) or []
        decoded = [] if known else [picture for example in some for picture in pictures_of(example)]
        inputs = moved(processor.inputs(ids.cpu(), decoded) | tower.inputs(known), model.device)
        if known:
            inputs["mm_encoder_outputs"] = connected(model, inputs.pop(FEATURES))
        return inputs

    def noting_odds(logits: Tensor, numbers: list[int]) -> Tensor:
        for number, value in zip(numbers, logits[:, yes].logsumexp(-1) - logits[:, no].logsumexp(-1), strict=True):
            odds[number].append(value)
        return choose(logits, numbers)

    prompts = [example.tokens[: example.details["prompt"]].tolist() for example in examples]
    banned = [model.config.image_token_id]
    replies = generate(model, prompts, stops, most, choose=noting_odds, media=pictures, banned=banned)
    answers = []
    for example, reply, own in zip(examples, replies, odds, strict=True):
        first = _deciding_step(tokenizer, reply.tokens)
        text = tokenizer.decode(reply.content).strip()
        text = in_own_pixels(processor, text, frames_of(example), example.details.get("pixels", 0))
        answers.append(Answer(text, own[first].cpu().double().sigmoid().item(), reply.confidence, reply.ended))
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
