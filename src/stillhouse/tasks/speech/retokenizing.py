"""Lets a multilingual Whisper teach an English-only one, whose tokenizer is another.

The teacher reads the same text in its own tokens, after its own prompt. The two are compared wherever a token begins
at the same byte for both; the student's other tokens are learnt by cross-entropy.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.spelling import match_spellings, spellings
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.speech.processors import Processors
from stillhouse.tasks.speech.prompts import END
from stillhouse.tasks.text.spans import spans

NONE = 0  # as a partner: nothing predicts a first token


class Retokenizer:
    def __init__(self, student: Processors, teacher: Processors, max_length: int) -> None:
        self.student, self.teacher, self.max_length = student, teacher, max_length
        self.ours, self.theirs = spellings(student.tokenizer, "model"), spellings(teacher.tokenizer, "teacher")
        ids, controls = teacher.prompts.ids, student.prompts.controls
        self.controls = {n: [ids[token]] for token, n in student.prompts.ids.items() if n in controls and token in ids}
        self.controls[student.prompts.start] = teacher.prompts("en", "transcribe", timed=True)

    def match(self, widths: Sequence[int]) -> Match:
        tokenizers = [self.student.tokenizer, self.teacher.tokenizer]
        return match_spellings(tokenizers, [self.ours, self.theirs], [{END}, {END}], widths)

    def rejoin(self, example: Example) -> tuple[Example, np.ndarray]:
        """The example in the teacher's tokens, and [student's length] each token's partner among those."""
        tokens: list[int] = []
        partners: list[int] = []
        for is_control, run in groupby(example.tokens.tolist(), self.controls.__contains__):
            if is_control:
                for token in run:
                    partners.append(len(tokens))
                    tokens += self.controls[token]
                continue
            spelt = [self.ours[token] for token in run]
            text = b"".join(spelt).decode(errors="ignore")  # previous text may begin within a character
            words = self.teacher.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            paired = dict(spans(spelt, [self.theirs[word] for word in words]))
            partners += [len(tokens) + paired[n] if n in paired else NONE for n in range(len(spelt))]
            tokens += words
        tokens = tokens[: self.max_length]
        theirs = replace(example, tokens=np.array(tokens, np.int32), supervised=np.arange(len(tokens)) > 0)
        return theirs, np.where(np.array(partners) < len(tokens), partners, NONE)

    def add_teacher(self, batch: Batch, examples: Sequence[Example], collate: Callable[[list[Example]], Batch]) -> None:
        """`collate` makes a batch of the teacher's examples as it made `batch` of the student's."""
        retokenized, partners = zip(*map(self.rejoin, examples), strict=True)
        batch.teacher_inputs = collate(list(retokenized)).inputs
        of_targets = [own[example.supervised] for own, example in zip(partners, examples, strict=True)]
        places = torch.from_numpy(np.concatenate(of_targets))
        length = batch.teacher_inputs["decoder_input_ids"].shape[1]
        batch.kd_mask = (places != NONE).float()
        batch.teacher_positions = batch.example_ids * length + (places - 1).clamp(min=0)
