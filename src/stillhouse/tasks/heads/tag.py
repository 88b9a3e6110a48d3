"""Taggers: a class for each word of a text, or for each letter of a sequence. It sits on the word's first token."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stillhouse.batch import Batch
from stillhouse.data.columns import WORDS
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models.head import Head
from stillhouse.models.saved_head import saved_keys
from stillhouse.tasks.heads import cells, scores, words
from stillhouse.tasks.heads.classes import ClassTask
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.heads.preprocessors import Details
from stillhouse.tasks.heads.regression import fit_head
from stillhouse.tasks.heads.viterbi import TagScheme

log = logging.getLogger(__name__)

FITTED_WORDS = 20_000


class Tag(ClassTask):
    """Details have the text, its "words" as places in it, and as the label a tag for each.

    A text over the length limit becomes several examples, each with its "start" in the whole.
    """

    name = head = "tag"
    pools = False
    head_keys = ("head.labels", "head.init", "head.viterbi")
    fields = ("text", "tokens", "tags", "spans", "task", "difficulty")
    scores = {"f1": -1, "accuracy": -1}  # noqa: RUF012
    metric = "f1"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for key, one in {"model": self.preprocessor, "teacher": self.teacher_preprocessor}.items():
            if one and not (one.letters or one.processor.is_fast):
                raise InputError(
                    f"{key}.name: tagging needs a tokenizer.json, which knows each token's place. Add one."
                )

    def examples(self, record: Record, columns: Columns) -> Iterator[Example | Problem]:
        text, places, tags = self._read(record, columns)
        if not places:
            raise UnusableRow("it has no words")
        parts = list(self._windows(text, places, tags, 0, len(places)))
        if len(parts) > 1 and tags:
            yield Problem(
                record.file, record.line, f"it is over data.max_length, so it is {len(parts)} examples", cut=True
            )
        group = self.example(record, {"texts": [text]}, np.zeros(1), 1).group
        for details in parts:
            tokens, size, _ = self.preprocessor.measure(details)
            yield replace(self.example(record, details, tokens, size), group=group)

    def _read(self, record: Record, columns: Columns) -> tuple[str, words.Places, list[str] | None]:
        cell = record.fields.get(columns.inputs[0])
        tags = record.fields.get(columns.labels[0]) if columns.labels else None
        letters = self.preprocessor.letters
        if columns.inputs[0] in WORDS or isinstance(cell, list):
            text, places = words.joined(words.as_list(cell))
            if not letters:
                text = self.preprocessor.text(text, columns.inputs[0])
                return text, places, None if cells.is_empty(tags) else words.checked(tags, places)
            cell = text
        text = self.preprocessor.text(cell, columns.inputs[0])
        if cells.is_empty(tags):
            return text, [(n, n + 1) for n in range(len(text))] if letters else words.split(text), None
        return text, *words.tagged(text, tags, letters)

    def _windows(
        self, text: str, places: words.Places, tags: list[str] | None, first: int, end: int
    ) -> Iterator[Details]:
        """Halves the words until both models can read each part."""
        start, stop = places[first][0], places[end - 1][1]
        readers = filter(None, (self.preprocessor, self.teacher_preprocessor))
        if end - first > 1 and any(len(one.ids(text[start:stop])) > one.max_length for one in readers):
            middle = (first + end) // 2
            yield from self._windows(text, places, tags, first, middle)
            yield from self._windows(text, places, tags, middle, end)
            return
        details = {"texts": [text[start:stop]], "start": start}
        details["words"] = [[begin - start, finish - start] for begin, finish in places[first:end]]
        yield details | ({"label": tags[first:end]} if tags else {})

    def learn_labels(self, splits: Splits) -> None:
        super().learn_labels(splits)
        if self.training and all(name.isdecimal() for name in self.classes):
            log.warning("The tags are numbers, so they are scored by word. For entity F1, name them in head.labels.")
        if self.training and self.recipe.head.viterbi is None:
            self.derive({"head.viterbi": self._spells_entities(splits)})

    def _spells_entities(self, splits: Splits) -> bool:
        """By the training rows' tags or, where there are none, as the teacher's did."""
        rows = [self.names_in(label) for label in self.labels_of(splits.train) if label]
        if self.teacher and not rows:
            return bool(saved_keys(self.teacher).get("head.viterbi"))
        return TagScheme(self.classes).is_followed_by(rows)

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        texts, places = [one.details["texts"][0] for one in examples], [one.details["words"] for one in examples]
        inputs, positions = self.preprocessor.with_words(texts, places)
        targets, known = self._targets(examples)
        owners = torch.arange(len(examples)).repeat_interleave(torch.tensor(list(map(len, places))))
        batch = Batch(inputs, positions, targets, owners, positions)
        batch.ce_mask, batch.lengths = known, [(len(one), len(one)) for one in places]
        batch.class_weights = torch.stack(list(map(self.weights_of, examples)))[owners, targets]
        if self.teacher_preprocessor:
            own, batch.teacher_positions = self.teacher_preprocessor.with_words(texts, places)
            batch.teacher_inputs, batch.teacher_state_positions = dict.fromkeys(inputs) | own, batch.teacher_positions
        return batch

    def _targets(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        rows = [one.details.get("label") or [None] * len(one.details["words"]) for one in examples]
        return self.numbers_of([tag for row in rows for tag in row])

    def fit_head(
        self, examples: Sequence[Example], features: Tensor, teacher_logits: Tensor | None, head: Head
    ) -> tuple[Tensor, Tensor] | None:
        if not examples:
            return None
        numbers, known = self._targets(examples)
        targets = self.with_teacher_targets(
            functional.one_hot(numbers, len(self.classes)) * known[:, None], teacher_logits, known == 0
        )
        some = torch.linspace(0, len(targets) - 1, min(len(targets), FITTED_WORDS)).long()
        loss = partial(functional.cross_entropy, reduction="sum")
        return fit_head(features[some], targets[some], loss, head.bias is not None)

    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Any]:
        """Each word's tag with its probability."""
        scheme = TagScheme(self.classes) if self.recipe.head.viterbi else None
        parts = rows.log_softmax(-1).split([len(example.details["words"]) for example in examples])
        answers = []
        for example, part in zip(examples, parts, strict=True):
            log_probs = part.numpy(force=True)
            numbers = scheme.decode(log_probs, not example.details["start"]) if scheme else log_probs.argmax(-1)
            chosen = zip(numbers, log_probs, strict=True)
            answers.append([(self.classes[number], math.exp(row[number])) for number, row in chosen])
        return answers

    def joined(self, examples: Sequence[Example], answers: Sequence[Any]) -> tuple[Example, Any]:
        text, places = "", []
        for details in (example.details for example in examples):
            text = text.ljust(details["start"]) + details["texts"][0]
            places += [[details["start"] + start, details["start"] + end] for start, end in details["words"]]
        whole = replace(examples[0], details={"texts": [text], "words": places})
        return whole, [word for answer in answers for word in answer]

    def describe(self, example: Example, answer: Any) -> tuple[str, dict[str, Any]]:
        tags, probabilities = [tag for tag, _ in answer], [probability for _, probability in answer]
        text, places = example.details["texts"][0], example.details["words"]
        fields: dict[str, Any] = {"tokens": self._words(example), "tags": tags}
        fields["confidence"] = round(float(np.exp(np.log(probabilities).mean())), 4)
        if any(map(words.ENTITY_TAG.fullmatch, self.classes)):
            fields["entities"] = [
                {"start": places[first][0], "end": places[last][1], "label": kind}
                | {"text": text[places[first][0] : places[last][1]]}
                | {"probability": round(min(probabilities[first : last + 1]), 4)}
                for kind, first, last in words.entities(tags)
            ]
        return self._marked(example, tags), fields

    def _words(self, example: Example) -> list[str]:
        return [example.details["texts"][0][start:end] for start, end in example.details["words"]]

    def _marked(self, example: Example, tags: Sequence[str]) -> str:
        """`[Ann Lee](person) left`, a dot-bracket string, or `Ann/NOUN left/VERB`."""
        text, places = example.details["texts"][0], example.details["words"]
        if any(map(words.ENTITY_TAG.fullmatch, self.classes)):
            for kind, first, last in reversed(words.entities(tags)):
                start, end = places[first][0], places[last][1]
                text = f"{text[:start]}[{text[start:end]}]({kind}){text[end:]}"
            return text
        if self.preprocessor.letters and all(len(name) == 1 for name in self.classes):
            return "".join(tags)
        return " ".join(f"{word}/{tag}" for word, tag in zip(self._words(example), tags, strict=False))

    def reference(self, example: Example) -> str:
        return self._marked(example, self.names_in(example.details["label"])) if "label" in example.details else ""

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        if "label" not in examples[0].details:
            return {}
        truths = [self.names_in(example.details["label"]) for example in examples]
        guesses = [[tag for tag, _ in answer] for answer in answers]
        surest = [
            max((p for wanted, (tag, p) in zip(truth, answer, strict=True) if tag != wanted), default=0.0)
            for truth, answer in zip(truths, answers, strict=True)
        ]
        metrics = scores.tag_scores(list(map(self._words, examples)), truths, guesses)
        return metrics | {"mistakes": self.mistakes(examples, answers, surest)}
