"""Scores generated replies in the way that their references suggest: as classes, JSON, a number, calls or free text."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from stillhouse.config.text import TextSection
from stillhouse.data.words import repetition, rouge_l, words
from stillhouse.tasks.heads.scores import class_scores
from stillhouse.tasks.text.formats import Message
from stillhouse.tasks.text.structured import (
    INVALID,
    MARKED_NUMBER,
    JsonSchema,
    final_number,
    is_number,
    leaves,
    matching_choice,
    parse_json,
)

Counts = dict[str, tuple[float, float]]  # by metric: what is right, out of how much. A set's score pools both

MAIN_METRIC = {"class": "exact_match", "json": "field_accuracy", "number": "number_accuracy", "text": "rouge_l"}
USUAL_SHARE = 0.8  # so that a few odd references do not change the kind of score
CALLING_SHARE = 0.2  # of the replies; with more, the job is to call tools
LONGEST_CLASS = 60  # characters
OTHER = "(other)"  # a reply that is none of the classes


@dataclass
class Answer:
    """A generated reply beside its reference, both without their reasoning."""

    reference: str
    text: str
    ended: bool
    reference_calls: list[Message] = field(default_factory=list)
    calls: list[Message] = field(default_factory=list)
    prompt: str = ""


class Grader:
    """All that it decides follows from the references, so every model is scored alike on a set."""

    def __init__(self, answers: Sequence[Answer], settings: TextSection, choices: Sequence[str] = ()) -> None:
        self.answers = answers
        references = [answer.reference for answer in answers if not answer.reference_calls]
        self.schema = JsonSchema(settings.json_schema, "text.json_schema") if settings.json_schema else None
        implied = "class" if choices else "json" if self.schema else kind_of(references)
        self.kind = implied if settings.score == "auto" else settings.score
        classes = sorted({*choices, *references}, reverse=True) if self.kind == "class" else []
        self.classes = {_spelling(name): name for name in classes}  # one name for each spelling
        calling = len(answers) - len(references)
        self.has_calls = calling > 0
        self.metric = "call_accuracy" if calling > CALLING_SHARE * len(answers) else MAIN_METRIC[self.kind]

    def counts(self, answer: Answer) -> Counts:
        counts: Counts = {}
        if answer.reference_calls or answer.calls:
            counts |= _call_counts(answer.reference_calls, answer.calls)
        if answer.reference_calls:
            return counts | {"exact_match": (counts["call_accuracy"][0] == counts["call_accuracy"][1], 1)}
        if self.has_calls:
            counts["false_calls"] = (bool(answer.calls), 1)
        # A text of punctuation alone has no words, and must not equal every other such text.
        truth, said = (words(text) or text.split() for text in (answer.reference, answer.text))
        counts |= {"exact_match": (truth == said, 1), "rouge_l": (rouge_l(truth, said), 1)}
        if self.kind == "class":  # punctuation may be all that tells two apart, as for C and C#
            counts["exact_match"] = (self._class_of(answer.reference) == self._class_of(answer.text), 1)
        if self.kind == "number":
            wanted = final_number(answer.reference)
            is_right = answer.ended and wanted is not None and final_number(answer.text) == wanted
            counts["number_accuracy"] = (is_right, 1)
        if self.kind == "json":
            counts |= self._json_counts(answer)
        return counts

    def metrics(self) -> dict[str, Any]:
        answers = self.answers
        metrics: dict[str, Any] = {"generated": len(answers), "score": self.kind}
        metrics |= pooled(list(map(self.counts, answers)))
        plain = [answer for answer in answers if not answer.reference_calls]
        if half := len(plain) // 2:  # far apart, as neighbours may be branches of one conversation
            truths = [words(answer.reference) or answer.reference.split() for answer in plain]
            metrics["chance_rouge_l"] = fmean(map(rouge_l, truths, truths[half:] + truths[:half]))
        if self.kind == "class" and plain:
            metrics |= self._class_metrics(plain)
        return metrics | {
            f"baseline_{self.metric}": self.baseline(),
            "repetition": repetition(answer.text for answer in answers),
            "reference_repetition": repetition(answer.reference for answer in answers),
            "ended": fmean(answer.ended for answer in answers),
        }

    def baseline(self) -> float:
        """The main metric of a model that always gives the set's commonest reply."""
        calling = self.metric == "call_accuracy"
        pool = [answer for answer in self.answers if bool(answer.reference_calls) == calling] or self.answers
        spelt = [str(final_number(one.reference)) if self.kind == "number" else one.reference for one in pool]
        spelt = [repr(one.reference_calls) for one in pool] if calling else spelt
        usual = pool[spelt.index(Counter(spelt).most_common(1)[0][0])]
        guesses = [replace(one, text=usual.reference, calls=usual.reference_calls, ended=True) for one in self.answers]
        return pooled(list(map(self.counts, guesses))).get(self.metric, 0.0)

    def _json_counts(self, answer: Answer) -> Counts:
        """A field that only one side has is wrong."""
        value = parse_json(answer.text)
        wanted, given = leaves(parse_json(answer.reference)), leaves(value)
        right = sum(given.get(path) == leaf for path, leaf in wanted.items())
        counts: Counts = {
            "valid_json": (value is not INVALID, 1),
            "field_accuracy": (right, len(wanted | given)),
            "exact_match": (bool(wanted) and wanted == given, 1),
        }
        return counts | ({"fits_schema": (self.schema.fault(answer.text) is None, 1)} if self.schema else {})

    def _class_of(self, text: str) -> str:
        if _spelling(text) in self.classes:
            return self.classes[_spelling(text)]
        return matching_choice(text, list(self.classes.values())) or OTHER

    def _class_metrics(self, answers: Sequence[Answer]) -> dict[str, Any]:
        truths = [self._class_of(answer.reference) for answer in answers]
        said = [self._class_of(answer.text) for answer in answers]
        found = class_scores(truths, said, [1.0] * len(said))
        per_class = {name: scores for name, scores in found["per_class"].items() if name != OTHER}
        f1 = fmean(scores["f1"] for scores in per_class.values())
        return {"f1": f1, "per_class": per_class, "confusion": found["confusion"]}


def _spelling(name: str) -> str:
    """Without case, a full stop, and the difference between `a_b` and `a b`."""
    return " ".join(name.casefold().replace("_", " ").split()).removesuffix(".")


def kind_of(references: Sequence[str]) -> str:
    def usually(test: Callable[[str], Any]) -> bool:
        return bool(references) and fmean(bool(test(text)) for text in references) >= USUAL_SHARE

    if usually(lambda text: isinstance(parse_json(text), dict | list)):
        return "json"
    if 2 * len({*references}) <= len(references) and usually(lambda text: len(text) <= LONGEST_CLASS):
        return "class"
    return "number" if usually(lambda text: MARKED_NUMBER.search(text) or is_number(text)) else "text"


def pooled(rows: Sequence[Counts]) -> dict[str, float]:
    scores = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        if total := sum(row[name][1] for row in rows if name in row):
            scores[name] = sum(row[name][0] for row in rows if name in row) / total
    return scores


def _call_counts(wanted: list[Message], given: list[Message]) -> Counts:
    """Calls match in any order. One too many is as wrong as one too few."""

    def matched(key: Callable[[Message], Any]) -> tuple[int, int]:
        left = [key(call["function"]) for call in given]
        for call in wanted:
            if (own := key(call["function"])) in left:
                left.remove(own)
        return len(given) - len(left), max(len(wanted), len(given))

    return {
        "call_accuracy": matched(lambda function: (function["name"], leaves(function["arguments"]))),
        "call_name_accuracy": matched(lambda function: function["name"]),
    }
