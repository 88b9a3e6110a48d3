"""Distillation between tokenizers, after GOLD (Patiño et al. 2025): both models' tokens are grouped into the shortest
spans that cover the same bytes. Where a span begins, both have read the same text, and their predictions are compared.

It also serves `teacher.prompt`, after which the teacher reads the same reply at other positions.
An example's details get "teacher": the teacher's `tokens` for the same row under its own template, where its last
`reply` starts, and `partners`: for each of the student's targets, the teacher's token that begins at the same byte.

It departs from GOLD in two ways. A token that only one model has counts for the longest shared spelling that it begins
with, where GOLD compares such tokens by rank. A span's later tokens get cross-entropy alone, where GOLD multiplies
their probabilities into the first's. With one tokenizer on both sides, this is the ordinary loss.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.spelling import match_spellings, spellings
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.text.encoding import TextEncoder
from stillhouse.tasks.text.formats import Chat
from stillhouse.tasks.text.questions import put_first
from stillhouse.tasks.text.spans import spans

NONE = 0  # as a partner: nothing predicts a first token


class Aligner:
    def __init__(self, student: TextEncoder, teacher: TextEncoder, prompt: str | None = None) -> None:
        self.student, self.teacher, self.prompt = student, teacher, prompt
        self.ours, self.theirs = spellings(student.tokenizer, "model"), spellings(teacher.tokenizer, "teacher")

    def fingerprint(self) -> list[Any]:
        return [self.teacher.fingerprint(), *filter(None, [self.prompt])]

    def match(self, widths: Sequence[int]) -> Match:
        sides = (self.student, self.teacher)
        ends = [{side.template.end_token, side.tokenizer.eos_token} for side in sides]
        return match_spellings([side.tokenizer for side in sides], [self.ours, self.theirs], ends, widths)

    def chat(self, example: Example, chat: Chat) -> Example:
        """Where the teacher's template makes several transcripts of a chat, the one that teaches most is taken."""
        if self.prompt:
            chat = replace(chat, messages=[dict(message) for message in chat.messages])
            put_first(chat.messages, self.prompt)
        options = []
        for rendered in self.teacher.template.tokenized(chat):
            tokens, supervised = rendered.tokens, self.teacher.targets(rendered)
            ours, theirs = _runs(example.supervised), _runs(supervised)
            pairs: list[tuple[slice, slice]] = []
            if len(ours) != len(theirs):  # replies are then known by their text
                texts = [self._text(tokens[run].tolist(), self.theirs).strip() for run in theirs]
                found = [self._text(example.tokens[run].tolist(), self.ours).strip() for run in ours]
                at = 0
                for run, text in zip(ours, found, strict=True):
                    if (n := next((n for n in range(at, len(texts)) if texts[n].startswith(text)), None)) is not None:
                        pairs, at = [*pairs, (run, theirs[n])], n + 1
            else:
                pairs = list(zip(ours, theirs, strict=True))
            options.append(self._paired(example, tokens.tolist(), pairs))
        return max(options, key=lambda option: np.count_nonzero(option.details["teacher"]["partners"]))

    def document(self, example: Example) -> Example:
        words = self.teacher.tokenizer
        prompt = words(f"{self.prompt}\n\n", add_special_tokens=False)["input_ids"] if self.prompt else []
        opening = self.teacher.start + prompt
        tokens = opening + self._written(example.tokens.tolist(), words.eos_token)
        paired = self._paired(example, tokens, [(slice(0, None), slice(len(opening) if prompt else 0, None))])
        paired.details["teacher"]["reply"] = 0
        return paired

    def sample(self, example: Example) -> Example:
        """The student has written the last reply anew."""
        start, before = int(example.supervised.argmax()), example.details["teacher"]
        if not before["reply"]:
            return self.document(example)
        reply = self._written(example.tokens[start:].tolist(), self.teacher.template.end_token)
        runs = slice(start, None), slice(before["reply"], None)
        return self._paired(example, before["tokens"][: before["reply"]] + reply, [runs])

    def _written(self, tokens: list[int], end: str) -> list[int]:
        """The student's tokens as the teacher would have written them."""
        text = self._text(tokens, self.ours).decode(errors="ignore")
        ended = not self.ours.get(tokens[-1], b"?")
        ids = self.teacher.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids["input_ids"] + [self.teacher.tokenizer.convert_tokens_to_ids(end)] * ended

    def _text(self, tokens: list[int], spelt: dict[int, bytes]) -> bytes:
        return b"".join(spelt.get(token, b"") for token in tokens)

    def _paired(self, example: Example, tokens: list[int], runs: list[tuple[slice, slice]]) -> Example:
        partners = np.full(len(example.tokens), NONE)
        for ours, theirs in runs:
            spelt = [self.ours.get(token, b"") for token in example.tokens[ours].tolist()]
            for own, partner in spans(spelt, [self.theirs[token] for token in tokens[theirs]]):
                partners[ours.start + own] = theirs.start + partner
        end = min(runs[-1][1].stop or len(tokens) if runs else 2, self.teacher.max_length)
        partners[partners >= end] = NONE
        tokens = (tokens + [self.teacher.tokenizer.eos_token_id] * 2)[: max(2, end)]
        teacher: dict[str, Any] = {"tokens": tokens, "partners": partners[example.supervised].tolist()}
        teacher["reply"] = min(runs[-1][1].start, len(tokens) - 1) if runs else 0
        return replace(example, details=example.details | {"teacher": teacher})


def as_teachers(example: Example) -> Example:
    """The same row in the teacher's tokens, with its last reply as the target."""
    teacher = example.details["teacher"]
    tokens = np.array(teacher["tokens"], np.int32)
    return replace(example, tokens=tokens, supervised=np.arange(len(tokens)) >= max(1, teacher["reply"]))


def add_teacher(batch: Batch, theirs: Batch, examples: Sequence[Example]) -> None:
    """`theirs` is the batch of the examples `as_teachers`."""
    starts = theirs.state_positions[[0, *accumulate(count for _, count in theirs.lengths[:-1])]]
    partners = torch.tensor([partner for example in examples for partner in example.details["teacher"]["partners"]])
    batch.teacher_inputs, batch.kd_mask = theirs.inputs, (partners != NONE).float()
    batch.teacher_positions = starts[batch.example_ids] + (partners - 1).clamp(min=0)


def _runs(supervised: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(supervised, prepend=False, append=False)).tolist()
    return list(map(slice, edges[::2], edges[1::2]))
