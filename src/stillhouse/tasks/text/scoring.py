"""Scores generated replies against the references. They show what the loss cannot, such as a student that loops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.words import repetition, rouge_l, words

SAMPLES = 3


@dataclass
class Answer:
    reference: str
    text: str
    ended: bool


def reply_start(example: Example) -> int:
    """Where the last run of targets starts: 1 in a document."""
    return int(np.flatnonzero(~example.supervised)[-1]) + 1


def last_reply(example: Example, stops: Collection[int], max_length: int) -> int | None:
    """Where the last reply starts. None for a document, which has no prompt, and for a reply that was cut."""
    start = reply_start(example)
    cut = len(example.tokens) >= max_length and example.tokens[-1] not in stops
    return start if 1 < start < len(example.tokens) and not cut else None


def score_replies(examples: Sequence[Example], answers: Sequence[Answer | None]) -> dict[str, Any]:
    rows = [(example, answer) for example, answer in zip(examples, answers, strict=True) if answer]
    if not rows:
        return {}
    metrics = _metrics([answer for _, answer in rows])
    if any(example.task for example, _ in rows):
        metrics["tasks"] = {
            task or "main": _metrics([answer for example, answer in rows if example.task == task])
            for task in sorted({example.task for example, _ in rows})
        }
    samples = [{"reference": said.reference, "reply": said.text} for _, said in rows[:SAMPLES]]
    return metrics | {"samples": samples}


def _metrics(answers: Sequence[Answer]) -> dict[str, Any]:
    # A text of punctuation alone has no words, and must not equal every other such text.
    truths = [words(answer.reference) or answer.reference.split() for answer in answers]
    said = [words(answer.text) or answer.text.split() for answer in answers]
    metrics = {
        "generated": len(answers),
        "exact_match": fmean(truth == guess for truth, guess in zip(truths, said, strict=True)),
        "rouge_l": fmean(map(rouge_l, truths, said)),
    }
    if half := len(truths) // 2:  # far apart, as neighbours may be branches of one conversation
        metrics["chance_rouge_l"] = fmean(map(rouge_l, truths, truths[half:] + truths[:half]))
    return metrics | {
        "repetition": repetition(answer.text for answer in answers),
        "reference_repetition": repetition(answer.reference for answer in answers),
        "ended": fmean(answer.ended for answer in answers),
    }
