"""The tokens that tell Whisper what to do: start, language, task, and no-timestamps unless it is to write them."""

import re
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from stillhouse.data.records import UnusableRow
from stillhouse.errors import InputError

TASKS = ("transcribe", "translate")
START, NO_TIMESTAMPS, END = "<|startoftranscript|>", "<|notimestamps|>", "<|endoftext|>"
TICK = 0.02  # seconds from one timestamp to the next
OTHER_CODES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he", "cmn": "zh"}  # the standards', where Whisper's differ
UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
ENGLISH_ONLY_VOCABULARY = 51864


def has_spaces(language: str | None, task: str) -> bool:
    """Whether the text that Whisper writes puts spaces between words."""
    return language not in UNSPACED or task == "translate"


class Prompts:
    def __init__(self, tokenizer: Any, config: Any, generation: Any, where: str) -> None:
        """`generation` is the model's generation configuration. `where` names the model in errors."""
        self.ids: dict[str, int] = {t: n for t, n in tokenizer.get_vocab().items() if n < config.vocab_size}
        # The `.en` tokenizers have language tokens too, though those models never saw one.
        guess = config.vocab_size != ENGLISH_ONLY_VOCABULARY and "<|en|>" in self.ids
        self.multilingual: bool = getattr(generation, "is_multilingual", guess)
        needed = [START, NO_TIMESTAMPS, END, *(f"<|{task}|>" for task in TASKS if self.multilingual)]
        if missing := [token for token in needed if token not in self.ids]:
            raise InputError(f"{where} has no token {missing[0]}. Save Whisper's tokenizer beside the model.")
        self.start, self.end = self.ids[START], self.ids[END]
        self.controls = {n for token, n in self.ids.items() if re.fullmatch(r"<\|.+\|>", token)}
        self.languages = {code: self.ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in self.ids}
        self.previous = self.ids.get("<|startofprev|>")
        first, count = self.ids[NO_TIMESTAMPS] + 1, 0
        while self.ids.get(f"<|{count * TICK:.2f}|>") == first + count:
            count += 1
        # Empty unless there is one for every moment of the window.
        self.timestamps = range(first, first + count * (count > config.max_source_positions))

    def language(self, name: str) -> str:
        """Whisper's code for `fr`, `French`, `fr-CA`, `fr_fr` or `<|fr|>`."""
        word = name.strip().lower().strip("<|>")
        first = re.split("[-_ ]", word)[0]
        code = TO_LANGUAGE_CODE.get(word) or TO_LANGUAGE_CODE.get(first) or first
        code = OTHER_CODES.get(code, code)
        if not self.multilingual and code != "en":
            raise UnusableRow(f"the language is '{name}', and the model knows only English; use a multilingual one")
        if self.multilingual and code not in self.languages:
            raise UnusableRow(f"the model has no language '{name}'; set data.language to the nearest that it has")
        return code

    def __call__(self, language: str, task: str, timed: bool = False) -> list[int]:
        untimed = [] if timed else [self.ids[NO_TIMESTAMPS]]
        if self.multilingual:
            return [self.start, self.languages[language], self.ids[f"<|{task}|>"], *untimed]
        if task != "transcribe":
            raise UnusableRow("an English-only model cannot translate; use a multilingual one")
        return [self.start, *untimed]
