"""A modality from outside the package: T5, on rows with a `source` and a `target`. Importing this file adds it."""

from statistics import fmean
from typing import ClassVar

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from stillhouse.batch import Batch, moved
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem
from stillhouse.tasks import Task


class Translation(Task):
    """An example's tokens are the source's and then the target's, which are the supervised ones."""

    name = "translation"
    auto_class = AutoModelForSeq2SeqLM
    scores: ClassVar = {"word_errors": 1}
    not_cacheable = None  # an example's inputs are fixed, so a teacher can be cached

    def __init__(self, recipe, student, teacher):
        super().__init__(recipe, student, teacher)
        self.tokenizer = student.processor(AutoTokenizer)
        self.teacher_tokenizer = teacher and teacher.processor(AutoTokenizer)
        self.limit = self.limit_length(512)

    @classmethod
    def accepts(cls, config):
        return config.model_type == "t5"

    def fingerprint(self):
        return [self.name, 1, self.tokenizer.backend_tokenizer.to_str(), self.limit]

    def encode(self, records, task):
        for record in records:
            source, target = (self._ids(str(record.fields.get(name, ""))) for name in ("source", "target"))
            if not (source[1:] and target[1:]) or len(source + target) > self.limit:
                yield Problem(record.file, record.line, f"it needs a source and a target, within {self.limit} tokens")
                continue
            tokens = np.array(source + target, np.int32)
            supervised = np.arange(len(tokens)) >= len(source)
            yield Example(tokens, supervised, record.file, record.line, group_of(str(source)))

    def collate(self, examples, epoch):
        targets = [torch.tensor(one.tokens[one.supervised]).long() for one in examples]
        labels = pad_sequence(targets, batch_first=True, padding_value=-1)
        start = torch.full((len(labels), 1), self.student.config.decoder_start_token_id)
        inputs = self._sources([one.tokens[~one.supervised] for one in examples])
        inputs |= {"decoder_input_ids": torch.cat([start, labels[:, :-1].clamp(min=0)], 1), "use_cache": False}
        positions = (labels.flatten() >= 0).nonzero()[:, 0]
        example_ids, lengths = positions // labels.shape[1], [(len(one), len(one)) for one in targets]
        return Batch(inputs, positions, torch.cat(targets), example_ids, state_positions=positions, lengths=lengths)

    def generate(self, model, examples):
        return self._translate(model, [one.tokens[~one.supervised] for one in examples], 16)

    def score(self, examples, answers):
        truths = [self.tokenizer.decode(one.tokens[one.supervised], skip_special_tokens=True) for one in examples]
        pairs = zip(truths, answers, strict=True)
        return {"word_errors": fmean(len(set(truth.split()) ^ set(answer.split())) for truth, answer in pairs)}

    def predict(self, model, inputs, max_new_tokens):
        return zip(inputs, self._translate(model, list(map(self._ids, inputs)), max_new_tokens), strict=True)

    def _ids(self, text):
        return [*self.tokenizer(text, add_special_tokens=False)["input_ids"], self.tokenizer.eos_token_id]

    def _sources(self, sources):
        ids = pad_sequence([torch.tensor(one).long() for one in sources], batch_first=True, padding_value=-1)
        return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}

    def _translate(self, model, sources, most):
        written = model.generate(**moved(self._sources(sources), model.device), max_new_tokens=most, do_sample=False)
        return self.tokenizer.batch_decode(written, skip_special_tokens=True)
