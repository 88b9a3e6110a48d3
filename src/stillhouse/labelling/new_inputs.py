"""New inputs that the teacher writes from a few seeds, after Self-Instruct (Wang et al. 2022)."""

import random
import re
from collections.abc import Iterable, Sequence

from rapidfuzz import fuzz, process

from stillhouse.data.records import Record
from stillhouse.data.words import repetition, words
from stillhouse.labelling.journal import Journal
from stillhouse.tasks.labeller import Label, Question

SEEDS_SHOWN = 5
DRAFTS_PER_INPUT = 5  # the most that are asked for
DUPLICATE, NEAR_HELD_OUT = 90, 80  # rapidfuzz's similarity of the sorted words, out of 100
FILE = "(written by the teacher)"
REQUEST = (
    "Here are some inputs that a program receives:\n\n{seeds}\n\nWrite one more input of the same kind, in the same "
    "language and style, with other content. Reply with the input alone, and do not answer it."
)


class NewInputs:
    """Draft number n depends only on n and the seeds, and drafts are judged in order, so a resumed job agrees."""

    def __init__(self, seeds: Sequence[str], held_out: Iterable[str], wanted: int) -> None:
        self.seeds, self.wanted = list(dict.fromkeys(seeds)), wanted
        self.kept: list[str] = []
        self.drafts = 0
        self._known = [_sorted_words(text) for text in self.seeds]
        self._held_out = [_sorted_words(text) for text in held_out]

    def next_numbers(self) -> range:
        """The drafts that are needed next. Empty once there are enough inputs, or too many drafts."""
        return range(self.drafts, min(self.drafts + self.wanted - len(self.kept), DRAFTS_PER_INPUT * self.wanted))

    def question(self, number: int) -> tuple[str, Question]:
        shown = random.Random(number).sample(self.seeds, min(SEEDS_SHOWN, len(self.seeds)))
        text = REQUEST.format(seeds="\n".join(f"Input: {seed}" for seed in shown))
        asked = {"messages": [{"role": "user", "content": text}]}
        return f"draft/{number}", Question(Record(FILE, number + 1, {}), asked, {}, size=len(text), seed=number)

    def review(self, numbers: range, journal: Journal) -> None:
        for key in (f"draft/{number}" for number in numbers):
            if key in journal.places:
                self._consider(journal.labels(key)[0])
        self.drafts = numbers.stop

    def records(self) -> list[Record]:
        return [Record(FILE, line, {"prompt": text, "synthetic": True}) for line, text in enumerate(self.kept, 1)]

    def _consider(self, draft: Label) -> None:
        text = re.split(r"(?:^|\n)Input:", draft.text.removeprefix("Input:"))[0].strip()
        form = _sorted_words(text)
        if not (draft.ended and form) or "refusal" in draft.fields or repetition([text]) > 0.5:
            return
        if process.extractOne(form, self._known, scorer=fuzz.ratio, score_cutoff=DUPLICATE):
            return
        if process.extractOne(form, self._held_out, scorer=fuzz.ratio, score_cutoff=NEAR_HELD_OUT):
            return
        self.kept.append(text)
        self._known.append(form)


def _sorted_words(text: str) -> str:
    return " ".join(sorted(words(text)))
