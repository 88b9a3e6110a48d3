"""Word and character error rates, and the normalisers under which texts are compared."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jiwer
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from stillhouse.data.example import Example
from stillhouse.tasks.speech.prompts import has_spaces

WORST = 5
SHOWN = 1000  # characters of each; `eval --predictions` has the whole of a long recording


def multilingual(text: str) -> str:
    """Lower case, without punctuation and symbols, but for apostrophes inside a word.

    Marks stay. Whisper's basic normaliser turns them into spaces, which breaks words in Indic scripts and Thai
    into loose consonants, and so hides errors.
    """
    text = unicodedata.normalize("NFKC", text).replace("\u0130", "i").lower().replace("\u2019", "'")
    kinds = ((letter, unicodedata.category(letter)) for letter in text)
    text = "".join(" " if kind[0] in "PS" and letter != "'" else letter for letter, kind in kinds if kind != "Cf")
    return " ".join(re.sub(r"(?<!\S)'+|'+(?!\S)", "", text).split())


def whole_recordings(examples: Sequence[Example], hypotheses: Sequence[str]) -> tuple[list[Example], list[str]]:
    """The parts of each long recording as one, so that its errors do not depend on how its transcript was divided."""
    recordings: dict[Any, list[tuple[Example, str]]] = {}
    for number, (example, hypothesis) in enumerate(zip(examples, hypotheses, strict=True)):
        key = (example.file, example.line, example.details["whole"]) if "whole" in example.details else number
        recordings.setdefault(key, []).append((example, hypothesis))
    wholes, heard = [], []
    for parts in recordings.values():
        first = parts[0][0]
        space = " " * has_spaces(first.details["language"], first.details["goal"])
        text = space.join(filter(None, (example.details["text"] for example, _ in parts)))
        wholes.append(replace(first, details=first.details | {"text": text}))
        heard.append(space.join(filter(None, (hypothesis for _, hypothesis in parts))))
    return wholes, heard


@dataclass
class _Row:
    example: Example
    hypothesis: str
    words: tuple[int, int]  # errors, and the length of the reference
    characters: tuple[int, int]
    errors: int  # of words or, in a script without spaces, of characters


class Scorer:
    def __init__(self, normalizer: str, spellings: dict[str, str]) -> None:
        """`spellings` maps British words to American ones, for the `english` normaliser."""
        self.normalizer, self._english = normalizer, EnglishTextNormalizer(spellings)

    def normalize(self, text: str, english: bool) -> str:
        if self.normalizer == "none":
            return " ".join(text.split())
        if self.normalizer == "english" and english:
            return " ".join(self._english(text.replace("\u2019", "'")).split())
        return multilingual(text)

    def __call__(self, examples: Sequence[Example], hypotheses: Sequence[str]) -> dict[str, Any]:
        """Rates are over the whole set, all errors by all reference words, never means of the clips' rates."""
        rows = list(map(self._row, *whole_recordings(examples, hypotheses)))
        metrics: dict[str, Any] = _rates(rows) | {"normalizer": self.normalizer}
        tasks, languages = [row.example.task for row in rows], [row.example.details["language"] for row in rows]
        if any(tasks):
            metrics["tasks"] = _rates_by([task or "main" for task in tasks], rows)
        if len(set(languages)) > 1:
            metrics["languages"] = _rates_by(languages, rows)
        worst = sorted((row for row in rows if row.errors), key=lambda row: -row.errors)[:WORST]
        return metrics | {"worst": list(map(_shown, worst))}

    def errors(self, reference: str, hypothesis: str, language: str, goal: str) -> tuple[int, int]:
        """The errors and the reference's length: in words or, in a script without spaces, in characters."""
        return self._compare(reference, hypothesis, language, goal)[0 if has_spaces(language, goal) else 1]

    def _row(self, example: Example, hypothesis: str) -> _Row:
        language, goal = example.details["language"], example.details["goal"]
        words, characters = self._compare(example.details["text"], hypothesis, language, goal)
        return _Row(example, hypothesis, words, characters, (words if has_spaces(language, goal) else characters)[0])

    def _compare(self, reference: str, hypothesis: str, language: str, goal: str) -> list[tuple[int, int]]:
        english = language == "en" or goal == "translate"
        pair = self.normalize(reference, english), self.normalize(hypothesis, english)
        letters = pair if has_spaces(language, goal) else (pair[0].replace(" ", ""), pair[1].replace(" ", ""))
        return [_counts(jiwer.process_words(*pair)), _counts(jiwer.process_characters(*letters))]


def _counts(aligned: Any) -> tuple[int, int]:
    wrong = aligned.substitutions + aligned.deletions
    return wrong + aligned.insertions, wrong + aligned.hits


def _rates(rows: Sequence[_Row]) -> dict[str, float]:
    counts = {"wer": [row.words for row in rows], "cer": [row.characters for row in rows]}
    return {name: sum(n for n, _ in pairs) / max(1, sum(n for _, n in pairs)) for name, pairs in counts.items()}


def _rates_by(labels: Sequence[str], rows: Sequence[_Row]) -> dict[str, dict[str, float]]:
    pairs = list(zip(labels, rows, strict=True))
    return {name: _rates([row for label, row in pairs if label == name]) for name in sorted(set(labels))}


def _shown(row: _Row) -> dict[str, Any]:
    details = row.example.details
    place = {"audio": details["audio"].get("path"), "line": row.example.line}
    return place | {"errors": row.errors, "reference": _start(details["text"]), "hypothesis": _start(row.hypothesis)}


def _start(text: str) -> str:
    return text if len(text) <= SHOWN else text[:SHOWN] + "…"
