"""Scores generated answers against the references, task by task, each beside its majority class."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Any

from stillhouse.data.words import rouge_l, words
from stillhouse.tasks.heads.scores import of_counts

UNDEFINED = "undefined"  # as the value of a field, it is neither learnt nor scored
OTHER = "(other)"  # an answer that names no class, or several
MOST_CLASSES, MOST_CLASS_WORDS = 50, 4
MOST_FIELDS, LONGEST_NAME = 20, 80  # with MOST_CLASSES, they bound a row of metrics
FIELD_NAME = re.compile(r"(?:^|[;,.|\n]|\s[-\u2013\u2014]\s)\s*([^\W\d][\w ]{0,30}):")
USUAL_SHARE = 0.8  # so that a few odd references do not change the kind of score
AVERAGED = ("f1", "average_precision", "rouge_l")  # over the tasks that have them

Metrics = dict[str, Any]


@dataclass
class Answer:
    text: str
    yes: float  # the probability that it, or its first field, begins with "yes" rather than "no"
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
    return overall | _averaged(scored.values()) | named


def kind_of(references: Sequence[str]) -> str:
    if _is_yes_no(references):
        return "yes_no"
    if field_names(references):
        return "fields"
    classes = {tuple(words(text)) for text in references}
    most_words = MOST_CLASS_WORDS if 2 * len(classes) <= len(references) else 2  # short sentences seldom repeat
    return "class" if len(classes) <= MOST_CLASSES and max(map(len, classes)) <= most_words else "text"


def field_names(references: Sequence[str]) -> list[str]:
    """The names that nearly all the references have, if there are several, or if the one is a yes or no.

    A colon in a description makes no field.
    """
    rows = list(map(fields_of, references))
    counts = Counter(name for fields in rows for name in fields)
    names = [name for name, count in counts.items() if count >= USUAL_SHARE * len(references)]
    is_decision = len(names) == 1 and _is_yes_no([fields[names[0]] for fields in rows if names[0] in fields])
    return names if len(names) > 1 or is_decision else []


def fields_of(text: str, names: Collection[str] | None = None) -> dict[str, str]:
    """`weather: clear; road: highway` as a mapping. Line breaks and commas may separate the fields too."""
    found = [(" ".join(words(match[1])), match) for match in FIELD_NAME.finditer(text)]
    found = [(name, match) for name, match in found if names is None or name in names]
    ends = [*(match.start() for _, match in found[1:]), len(text)]
    return {name: text[match.end() : end].strip() for (name, match), end in zip(found, ends, strict=False)}


def average_precision(truths: Sequence[bool], scores: Sequence[float]) -> float:
    """The sum of precision times the gain in recall, over the thresholds. Equal scores pass one together."""
    total, found, seen = 0.0, 0, 0
    for _, tied in groupby(sorted(zip(scores, truths, strict=True), reverse=True), lambda pair: pair[0]):
        hits = [truth for _, truth in tied]
        found, seen = found + sum(hits), seen + len(hits)
        total += sum(hits) * found / seen
    return total / found


def _decisions(references: Sequence[str], answers: Sequence[Answer]) -> tuple[list[str], list[str]]:
    def decision(text: str) -> str:
        return next((word for word in words(text)[:1] if word in ("yes", "no")), OTHER)

    return list(map(decision, references)), [decision(answer.text) for answer in answers]


def _classes(references: Sequence[str], answers: Sequence[Answer]) -> tuple[list[str], list[str]]:
    truths = [" ".join(words(text)) for text in references]
    classes = sorted(set(truths), key=lambda name: (-len(name), name))
    return truths, [_named(" ".join(words(answer.text)), classes) for answer in answers]


def _yes_no(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    expected, given = [words(text) for text in references], [words(answer.text) for answer in answers]
    truths, said = _decisions(references, answers)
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
    exact = fmean(words(truth) == words(answer.text) for truth, answer in zip(references, answers, strict=True))
    return _counted(*_classes(references, answers)) | {"exact_match": exact}


def _fields(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    """Each field is scored by its own kind. An answer is right if all its fields are, free text aside.

    An answer that lacks a field's name is searched for the field's classes.
    """
    counts = Counter(name for text in references for name in fields_of(text))
    names = [name for name, _ in counts.most_common(MOST_FIELDS)]
    names = [name for name in names if counts[name] > 1 or len(references) < 10]  # not a colon in a description
    expected = [fields_of(text, names) for text in references]
    given = [fields_of(answer.text, names) for answer in answers]
    fields: dict[str, Metrics] = {}
    right: dict[int, bool] = {}
    usual: dict[int, bool] = {}
    for name in names:
        rows = [n for n, one in enumerate(expected) if name in one and words(one[name]) != [UNDEFINED]]
        if not rows:
            continue
        truths = [expected[n][name] for n in rows]
        said = [replace(answers[n], text=given[n].get(name, answers[n].text)) for n in rows]
        kind = _field_kind(truths)
        fields[name] = {"score": kind, "examples": len(rows)} | SCORERS[kind](truths, said)
        if name != names[0]:  # `Answer.yes` is about the first field
            fields[name].pop("average_precision", None)
        if kind != "text":
            for number, truth, guess in zip(rows, *CLASSES[kind](truths, said), strict=True):
                right[number] = right.get(number, True) and truth == guess != OTHER
                usual[number] = usual.get(number, True) and truth == fields[name]["majority_class"]
    if not right:
        return _text(references, answers) | {"fields": fields}
    metrics = {
        "accuracy": sum(right.values()) / len(references),
        "majority_accuracy": sum(usual.values()) / len(references),
    }
    return metrics | _averaged(fields.values()) | {"fields": fields}


def _averaged(parts: Collection[Metrics]) -> Metrics:
    found = {name: [part[name] for part in parts if name in part] for name in AVERAGED}
    return {name: fmean(values) for name, values in found.items() if values}


def _field_kind(values: Sequence[str]) -> str:
    if _is_yes_no(values):
        return "yes_no"
    classes = {tuple(words(value)) for value in values}
    return "class" if len(classes) <= MOST_CLASSES and max(map(len, classes)) <= MOST_CLASS_WORDS else "text"


def _is_yes_no(references: Sequence[str]) -> bool:
    return (
        fmean(bool(re.match(r"\W*(yes|no)\s*($|[^\w\s])", text, re.IGNORECASE)) for text in references) >= USUAL_SHARE
    )


def _text(references: Sequence[str], answers: Sequence[Answer]) -> Metrics:
    pairs = [(words(text), words(answer.text)) for text, answer in zip(references, answers, strict=True)]
    commonest = Counter(tuple(truth) for truth, _ in pairs).most_common(1)[0][1]
    return {
        "accuracy": fmean(truth == guess for truth, guess in pairs),
        "majority_accuracy": commonest / len(pairs),
        "rouge_l": fmean(rouge_l(truth, guess) for truth, guess in pairs),
    }


def _named(answer: str, classes: Sequence[str]) -> str:
    """The one class that the answer mentions. "Partly cloudy" does not also mention "cloudy", nor does "not cloudy".

    `classes` has the longest first.
    """
    found = []
    for name in (name for name in classes if name in answer):
        answer = f" {answer} ".replace(f" not {name} ", " | ") if f"not {name}" not in classes else answer
        if f" {name} " in f" {answer} ":
            found.append(name)
            answer = f" {answer} ".replace(f" {name} ", " | ")
    return found[0] if len(found) == 1 else OTHER


def _counted(truths: Sequence[str], said: Sequence[str]) -> Metrics:
    """`confusion[reference][answer]` is a count. It and `per_class` name the commonest classes only."""
    support, claimed = Counter(truths), Counter(said)
    hits = Counter(truth for truth, guess in zip(truths, said, strict=True) if truth == guess != OTHER)
    ranked = sorted(support, key=lambda name: (-support[name], name))
    shown = {name: name for name in ("yes", "no")} | {name: name[:LONGEST_NAME] for name in ranked[:MOST_CLASSES]}
    pairs = Counter(
        (shown.get(truth, OTHER), shown.get(guess, OTHER)) for truth, guess in zip(truths, said, strict=True)
    )
    rows, columns = (
        sorted(names, key=lambda name: (name == OTHER, name))
        for names in ({truth for truth, _ in pairs}, {name for pair in pairs for name in pair})
    )
    per_class = {
        shown[name]: of_counts(hits[name], support[name], claimed[name])
        for name in sorted(ranked[:MOST_CLASSES])
        if name != OTHER
    }
    return {
        "accuracy": hits.total() / len(truths),
        "majority_class": shown[ranked[0]],
        "majority_accuracy": support[ranked[0]] / len(truths),
        "per_class": per_class,
        "confusion": {truth: {guess: pairs[truth, guess] for guess in columns} for truth in rows},
    }


SCORERS = {"yes_no": _yes_no, "class": _class, "fields": _fields, "text": _text}
CLASSES = {"yes_no": _decisions, "class": _classes}
