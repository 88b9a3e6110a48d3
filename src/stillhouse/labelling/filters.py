"""Judges each answer by the filters, and says which questions get another try."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from stillhouse.data.records import Problem
from stillhouse.data.words import repetition
from stillhouse.errors import InputError
from stillhouse.labelling.inputs import Inputs
from stillhouse.labelling.journal import Journal
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import Fields, Label, Question

VERSION = 1  # of a row's `labelled`

Fault = tuple[str, str]  # a filter's name, and the reason
Check = Callable[[Fields], bool | str]


@dataclass
class Filters:
    max_repetition: float
    min_confidence: float
    max_wer: float | None
    check: Check | None = None

    def __post_init__(self) -> None:
        for flag, share in {"--max-repetition": self.max_repetition, "--min-confidence": self.min_confidence}.items():
            if not 0 <= share <= 1:
                raise InputError(f"{flag} is {share}. Give a share between 0 and 1.")
        if self.max_wer is not None and not 0 <= self.max_wer <= 1:
            raise InputError(f"--max-wer is {self.max_wer}. Give a share between 0 and 1, such as 0.1 for 10%.")

    def fault(self, label: Label, metrics: Fields, options: LabelOptions) -> Fault | None:
        """The first filter that rejects it, the user's check aside."""
        if label.problem:
            return "unusable", label.problem
        if "refusal" in label.fields:
            return "refused", label.fields["refusal"]
        if metrics["repetition"] > self.max_repetition:  # before the next, since a loop is also cut off
            return "repetition", f"{metrics['repetition']:.0%} of its word 4-grams are repeats; see --max-repetition"
        if not label.ended:
            return "cut_off", "the answer had not ended at --max-new-tokens or the model's last position"
        if not (label.text or label.fields.get("tool_calls")):
            return "empty", "the answer is empty"
        if "malformed" in label.fields:
            return "malformed", label.fields["malformed"]
        if options.choices and label.text not in options.choices:
            return "choices", "the answer is none of the choices"
        if options.schema and (reason := options.schema.fault(label.text)):
            return "schema", reason
        if self.min_confidence and metrics.get("confidence", 0) < self.min_confidence:
            return "confidence", f"its confidence is {metrics.get('confidence', 0)}, under {self.min_confidence}"
        if self.max_wer is not None and metrics.get("wer", 0) > self.max_wer:
            return "wer", f"its WER is {metrics['wer']}, over {self.max_wer}"
        return None


@dataclass
class Attempt:
    """One answer to a question. A long recording has several rows."""

    rows: list[Fields]
    faults: list[Fault | None]
    errors: int = 0  # against the reference, if there is one
    words: int = 0

    @property
    def deserves_retry(self) -> bool:
        return all(fault and fault[0] != "unusable" for fault in self.faults)


class Review:
    def __init__(self, inputs: Inputs, journal: Journal, filters: Filters, credit: Fields) -> None:
        """`credit` names the model."""
        self.inputs, self.journal, self.filters, self.credit = inputs, journal, filters, credit
        self.reader = inputs.reader
        self._checked: dict[tuple[str, int, str, int], Fault | None] = {}  # the user's check may be slow

    def due(self, retry: int) -> Iterator[tuple[str, Question]]:
        """The questions that lack this try and need it, each once. Try 0 is greedy, and later ones are sampled."""
        seen = set()
        for item in self.inputs:
            if isinstance(item, Problem):
                continue
            key, question = item
            name = _try_key(key, retry)
            if name in self.journal.places or name in seen:
                continue
            if retry and not (_try_key(key, retry - 1) in self.journal.places and self.best(*item).deserves_retry):
                continue
            seen.add(name)
            yield name, replace(question, seed=int(key[:7], 16) + retry) if retry else question

    def best(self, key: str, question: Question) -> Attempt:
        """The first try that passes, or else the last."""
        attempt = self._judged(key, question)
        for name in (_try_key(key, retry + 1) for retry in range(self.reader.options.retries)):
            if not attempt.deserves_retry or name not in self.journal.places:
                break
            attempt = self._judged(name, question)
        return attempt

    def _judged(self, key: str, question: Question) -> Attempt:
        labels, compared, attempt = self.journal.labels(key), Fields(), Attempt([], [])
        if question.reference and not all(label.problem for label in labels):
            attempt.errors, attempt.words = self.reader.errors(question, labels)
            compared = {"wer": round(attempt.errors / max(1, attempt.words), 4)}
            compared |= {"reference": question.reference} if len(labels) == 1 else {}
        for part, label in enumerate(labels):
            metrics = {} if label.confidence is None else {"confidence": round(label.confidence, 4)}
            metrics["repetition"] = round(repetition([label.text]), 4)
            row = question.rest | self.reader.row(question, label)
            row["labelled"] = {"version": VERSION} | self.credit | metrics | compared
            fault = self.filters.fault(label, row["labelled"], self.reader.options)
            attempt.rows.append(row)
            attempt.faults.append(fault or self._check(row, (key, part, question.record.file, question.record.line)))
        return attempt

    def _check(self, row: Fields, place: tuple[str, int, str, int]) -> Fault | None:
        if self.filters.check and place not in self._checked:
            result = self.filters.check(copy.deepcopy(row))
            if result is None:
                raise InputError("check returned None. Return True to keep a row, and False or a reason to reject it.")
            reason = result if isinstance(result, str) else "" if result else "the check returned False"
            self._checked[place] = ("check", reason) if reason else None
        return self._checked.get(place)


def _try_key(key: str, retry: int) -> str:
    return f"{key}/{retry}" if retry else key
