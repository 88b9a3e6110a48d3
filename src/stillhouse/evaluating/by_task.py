"""Validation's answers as predictions, for each kind of model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.errors import InputError
from stillhouse.evaluating.predictions import Predictions, prediction_row, reply_predictions
from stillhouse.losses.chunked import LazyLogits
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.classify import Classify
from stillhouse.tasks.heads.dot_brackets import read_pairs
from stillhouse.tasks.heads.embed import RELEVANT, Embed, search_sets
from stillhouse.tasks.heads.pairs import Pairs, pair_scores
from stillhouse.tasks.heads.scores import ranked, relevant
from stillhouse.tasks.heads.tag import Tag
from stillhouse.tasks.heads.words import ENTITY_TAG, entities
from stillhouse.tasks.speech.scoring import whole_recordings
from stillhouse.tasks.speech.task import Speech
from stillhouse.tasks.text.grading import Answer, Counts
from stillhouse.tasks.text.task import Text
from stillhouse.tasks.vision.task import VisionLanguage
from stillhouse.training.trainer import Trainer

ROWS = 128  # whose logits exist at a time


def predictions_of(trainer: Trainer, examples: Sequence[Example], answers: Sequence[Any]) -> Predictions:
    """Every rank must call it. Where nothing was generated, a prediction is the likeliest token at each target."""
    task = trainer.task
    if isinstance(task, HeadTask):
        return _of_head(task, examples, answers)
    if isinstance(task, Speech):
        return _of_transcripts(task, examples, answers)
    replies: list[tuple[Example, Answer]] = []
    if isinstance(task, Text):
        replies = [(example, one) for example, own in zip(examples, answers, strict=True) for one in own]
    if isinstance(task, VisionLanguage):
        replies = [(one, _about_images(task, one, said)) for one, said in zip(examples, answers, strict=True) if said]
    if replies:
        return reply_predictions([one for one, _ in replies], [answer for _, answer in replies], task.recipe.text)
    return _of_tokens(trainer)


def _about_images(task: VisionLanguage, example: Example, said: Any) -> Answer:
    prompt = task.tokenizer.decode(example.tokens[: example.details["prompt"]].tolist(), skip_special_tokens=True)
    return Answer(example.details["answer"], said.text.strip(), said.ended, prompt=prompt.strip())


def _of_transcripts(task: Speech, examples: Sequence[Example], heard: Sequence[str]) -> Predictions:
    """In a script without spaces, the errors are those of characters. The baseline writes nothing."""
    rows = []
    for example, text in zip(*whole_recordings(examples, heard), strict=True):
        details = example.details
        errors, length = task.scorer.errors(details["text"], text, details["language"], details["goal"])
        counts: Counts = {"wer": (errors, length or min(1, errors))}
        rows.append(prediction_row(example, details["audio"].get("path", ""), details["text"], text, counts))
    return Predictions(rows, "wer", baseline=1.0)


def _of_head(task: HeadTask, examples: Sequence[Example], answers: Sequence[Any]) -> Predictions:
    gains = _gains(examples, answers) if isinstance(task, Embed) else {}
    rows = []
    for example, answer in zip(examples, answers, strict=True):
        label, counts = example.details.get("label"), Counts()
        text, fields = task.describe(example, answer)
        reference: Any = task.reference(example)
        prediction: Any = text
        if isinstance(label, float):
            reference, prediction = label, fields.get("label", fields.get("similarity"))
        elif isinstance(task, Classify) and label is not None:
            counts = {"accuracy": (reference == text or {*reference.split(", ")} == {*text.split(", ")}, 1)}
        elif isinstance(task, Tag) and label is not None:
            counts = _tag_counts(task.names_in(label), fields["tags"])
        elif isinstance(task, Pairs) and label is not None:
            counts = {"f1": (pair_scores(read_pairs(label), answer)[2], 1)}
        elif label == RELEVANT and (query := example.details["texts"][0]) in gains:
            counts = {"ndcg_10": (gains.pop(query), 1)}
        row = prediction_row(example, task.shown(example), reference, prediction, counts)
        rows.append(row | ({"confidence": fields["confidence"]} if "confidence" in fields else {}))
    if isinstance(task, Classify | Tag | Pairs):
        return Predictions(rows, "f1" if any("f1" in row["scores"] for row in rows) else "accuracy")
    return Predictions(rows, "ndcg_10" if any("ndcg_10" in row["scores"] for row in rows) else "spearman")


def _tag_counts(truth: list[str], guess: list[str]) -> Counts:
    counts: Counts = {"accuracy": (sum(map(str.__eq__, truth, guess)), len(truth))}
    if any(map(ENTITY_TAG.fullmatch, (*truth, *guess))):
        wanted, found = set(entities(truth)), set(entities(guess))
        counts["f1"] = (2 * len(wanted & found), len(wanted) + len(found))
    return counts


def _gains(examples: Sequence[Example], answers: Sequence[np.ndarray]) -> dict[str, float]:
    """Each query's nDCG@10."""
    searched = [number for number, example in enumerate(examples) if example.details.get("label") == RELEVANT]
    if not searched:
        return {}
    queries, passages, pairs = search_sets([examples[n] for n in searched], [answers[n] for n in searched])
    found = ranked(np.stack([*queries.values()]), np.stack([*passages.values()]), relevant(queries, passages, pairs))
    return dict(zip(queries, found["ndcg_10"].tolist(), strict=True))


def _of_tokens(trainer: Trainer) -> Predictions:
    """The baseline always guesses the set's commonest token."""
    task, objective = trainer.task, trainer.objective
    examples, rows, seen = next(iter(trainer.splits.validation.values())), [], Counter[int]()

    def guess(batch: Batch) -> Tensor:
        hidden, head = objective.read(batch, batch.inputs)[0], objective.hook.head()
        if head is None:
            raise InputError(f"--predictions does not apply to a {task.name} model. Remove it.")
        logits = LazyLogits(hidden, head)
        return torch.cat([logits[start : start + ROWS].argmax(-1) for start in range(0, len(hidden), ROWS)])

    with trainer.evaluating():
        for example in (examples[number] for number in range(len(examples))):
            batch = task.collate([example], None).to(trainer.world.device)
            targets, guesses = batch.targets.tolist(), trainer.engine.infer(guess, batch).tolist()
            texts = [task.tokenizer.decode(ids) for ids in (example.tokens.tolist(), targets, guesses)]
            right = sum(map(int.__eq__, targets, guesses))
            rows.append(prediction_row(example, texts[0], texts[1], texts[2], {"accuracy": (right, len(targets))}))
            seen.update(targets)
    return Predictions(rows, "accuracy", max(seen.values()) / seen.total())
