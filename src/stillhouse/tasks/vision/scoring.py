"""Scores generated answers against the references, task by task, each beside its majority class."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any

from stillhouse.data.words import rouge_l, words

UNDEFINED = "undefined"  # as the value of a field, it is neither learnt nor scored
OTHER = "(other)"  # an answer that names no class, or several
MOST_CLASSES, MOST_CLASS_WORDS = 50, 4
YES_NO_SHARE = 0.8  # so that a few odd references do not change the kind of score
AVERAGED = ("f1", "average_precision", "rouge_l")  # over the tasks that have them

Metrics = dict[str, Any]


@dataclass
class Answer:
    text: str
    yes: float  # the probability that it begins with "yes" rather than "no"
    confidence: float = 1.0  # the geometric mean of its tokens' probabilities
    ended: bool = True


def score_tasks(
    tasks: Sequence[str], references: Sequence[str], answers: Sequence[Answer], kinds: Mapping[str, str | None]
) -> Metrics:
    """`accuracy` is over the answers that can be right or wrong: free text counts only if there is nothing else."""
    scored = {}
    for task in sorted(set(tasks)):
        rows = [number for number, name in enumerate(tasks) if name == task]
        truths = [references[number] for number in rows]
        kind = kinds.get(task) or ("text" if task == "description" else kind_of(truths))
        metrics = SCORERS[kind](truths, [answers[number] for number in rows])
        scored[task or "main"] = {"score": kind, "examples": len(rows), **metrics}
    named = {"tasks": scored} if any(tasks) else {}
    if len(scored) == 1:
        return {name: value for name, value in next(iter(scored.values())).items() if name != "examples"} | named
    closed = [metrics for metrics in scored.values() if metrics["score"] != "text"] or list(scored.values())
    counts = [metrics["examples"] for metrics in closed]
    overall = {name: fmean([metrics[name] for metrics in closed], counts) for name in ("accuracy", "majority_accuracy")}
    for name in AVERAGED:
        if values := [metrics[name] for metrics in scored.values() if name in metrics]:
            overall[name] = fmean(values)
    return overall | named


def kind_of(references: Sequence[str]) -> str:
    if fmean(bool(re.match(r"\W*(yes|no)\s*($|[^\w\s])", text, re.IGNORECASE)) for text in references) >= YES_NO_SHARE:
        return "yes_no"
    patterns = {tuple(fields_of(text)) for text in references}
    if len(patterns) == 1 and len(patterns.pop()) > 1:
        return "fields"
    classes = {tuple(words(text)) for text in references}
    most_words = MOST_CLASS_WORDS if 2 * len(classes) <= len(references) else 2  # short sentences seldom repeat
    return "class" if len(classes) <= MOST_CLASSES and max(map(len, classes)) <= most_words else "text"


def fields_of(text: str) -> dict[str, str]:
    """`weather: clear; road: highway` as a mapping. Line breaks and commas may separate the fields too."""
    _, *pieces = re.split(r"(?:^|[;,.\n])\s*([^\W\d][\w ]{0,30}):", text)
    return {
        " ".join(words(name)): " ".join(words(value)) for name, value in zip(pieces[::2], pieces[1::2], strict=True)
    }


def average_precision(truths: Sequence[bool], scores: Sequence[float]) -> float:
    """The sum of precision times the gain in recall, over the thresholds. Equal scores pass one together."""
    total, found, seen = 0.0, 0, 0
    for _, tied in groupby(sorted(zip(scores, truths, strict=True), reverse=True), lambda pair: pair[0]):
        hits = [truth for _, truth in tied]
        found, seen = found + sum(hits), seen + len(hits)
        total += sum(hits) * found / seen
    return total / found


def _yes_no(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    expected, given = [words(text) for text in references], [words(answer.text) for answer in answers]
    truths, said = ([one[0] if one[:1] in (["yes"], ["no"]) else OTHER for one in side] for side in (expected, given))
    hits = sum(truth == guess == "yes" for truth, guess in zip(truths, said, strict=True))
    positives, claimed = truths.count("yes"), said.count("yes")
    metrics = _counted(truths, said) | {
        "precision": hits / max(1, claimed),
        "yes_share": positives / len(truths),
    }
    if positives:
        metrics |= {"recall": hits / positives, "f1": 2 * hits / (positives + claimed)}
        probabilities = [answer.yes for answer in answers]
        metrics["average_precision"] = average_precision([truth == "yes" for truth in truths], probabilities)
    if described := [rouge_l(truth[1:], guess[1:]) for truth, guess in zip(expected, given, strict=True) if truth[1:]]:
        metrics["rouge_l"] = fmean(described)
    return metrics


def _class(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    truths = [" ".join(words(text)) for text in references]
    texts, classes = [" ".join(words(answer.text)) for answer in answers], set(truths)
    exact = fmean(truth == text for truth, text in zip(truths, texts, strict=True))
    return _counted(truths, [_named(text, classes) for text in texts]) | {"exact_match": exact}


def _fields(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    """An answer is right if all its fields are. One that lacks a field's name is searched for the field's classes."""
    expected = [{name: value for name, value in fields_of(text).items() if value != UNDEFINED} for text in references]
    fields, right, usual = {}, [bool(one) for one in expected], [bool(one) for one in expected]
    for name in dict.fromkeys(name for one in expected for name in one):
        rows = [number for number, one in enumerate(expected) if name in one]
        truths = [expected[number][name] for number in rows]
        texts = [fields_of(answers[n].text).get(name, " ".join(words(answers[n].text))) for n in rows]
        said = [_named(text, set(truths)) for text in texts]
        fields[name] = {"examples": len(rows)} | _counted(truths, said)
        for number, truth, guess in zip(rows, truths, said, strict=True):
            right[number] &= truth == guess
            usual[number] &= truth == fields[name]["majority_class"]
    return {"accuracy": fmean(right), "majority_accuracy": fmean(usual), "fields": fields}


def _text(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    pairs = [(words(text), words(answer.text)) for text, answer in zip(references, answers, strict=True)]
    commonest = Counter(tuple(truth) for truth, _ in pairs).most_common(1)[0][1]
    return {
        "accuracy": fmean(truth == guess for truth, guess in pairs),
        "majority_accuracy": commonest / len(pairs),
        "rouge_l": fmean(rouge_l(truth, guess) for truth, guess in pairs),
    }


def _named(answer: str, classes: set[str]) -> str:
    """The one class that the answer mentions. "Partly cloudy" does not also mention "cloudy", nor does "not cloudy"."""
    found = []
    for name in sorted(classes, key=lambda name: (-len(name), name)):
        answer = f" {answer} ".replace(f" not {name} ", " | ") if f"not {name}" not in classes else answer
        if f" {name} " in f" {answer} ":
            found.append(name)
            answer = f" {answer} ".replace(f" {name} ", " | ")
    return found[0] if len(found) == 1 else OTHER


def _counted(truths: Sequence[str], said: Sequence[str]) -> Metrics:
    """`confusion[reference][answer]` is a count."""
    pairs, classes = Counter(zip(truths, said, strict=True)), sorted(set(truths))
    majority = max(classes, key=Counter(truths).__getitem__)
    columns = sorted({*classes, *said}, key=lambda name: (name == OTHER, name))
    return {
        "accuracy": sum(pairs[name, name] for name in classes if name != OTHER) / len(truths),
        "majority_class": majority,
        "majority_accuracy": truths.count(majority) / len(truths),
        "confusion": {truth: {guess: pairs[truth, guess] for guess in columns} for truth in classes},
    }


SCORERS = {"yes_no": _yes_no, "class": _class, "fields": _fields, "text": _text}
