"""Measures of generated text that need no tokenizer: its words, ROUGE-L and repetition."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from rapidfuzz.distance import LCSseq

GRAM = 4
LONGEST_WORD = 20  # characters; a longer run, such as 0.000000..., counts as several words


def words(text: str) -> list[str]:
    """Without case and punctuation, but for a number's sign and point. A Chinese or Japanese character is a word."""
    text = re.sub("([\u3040-\u30ff\u3400-\u9fff])", r" \1 ", unicodedata.normalize("NFKC", text).casefold())
    kept = (
        " " if unicodedata.category(letter)[0] == "P" and not (letter in "-." and after.isdigit()) else letter
        for letter, after in zip(text, text[1:] + " ", strict=False)
    )
    return "".join(kept).split()


def rouge_l(reference: Sequence[str], answer: Sequence[str]) -> float:
    """The F1 of the longest common subsequence of words (Lin 2004), without stemming."""
    return 2 * LCSseq.similarity(reference, answer) / max(1, len(reference) + len(answer))


def repetition(texts: Iterable[str]) -> float:
    """The share of word 4-grams that occurred earlier in the same text (seq-rep-4 of Welleck et al. 2020), pooled."""
    total = distinct = 0
    for text in texts:
        pieces = [word[at : at + LONGEST_WORD] for word in words(text) for at in range(0, len(word), LONGEST_WORD)]
        grams = [tuple(pieces[at : at + GRAM]) for at in range(len(pieces) - GRAM + 1)]
        total, distinct = total + len(grams), distinct + len(set(grams))
    return (total - distinct) / max(1, total)
