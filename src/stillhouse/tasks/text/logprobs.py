"""A row's `logprobs`: the teacher's likeliest tokens at each token of the last reply, from `label --logprobs`.

`tokens` has the reply's own, and `top` has for each a list of [token, log-probability]. A token is its text, or a list
of bytes where it holds part of a character. The end of the turn is "".
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.records import UnusableRow
from stillhouse.models.spelling import spellings
from stillhouse.tasks.text.spans import spans

VERSION = 1
LEAST_SHARED = 0.8  # of a reply's tokens. With fewer, the tokenizer is another, and the rest agree by chance
MOST_UNKNOWN = 0.05  # of a position's mass, on tokens that the student lacks
OTHER_TOKENS = (
    "Some rows' logprobs are in other tokens than the model's, or are not of the reply as it stands. Only the text of "
    "those rows is learnt."
)


class TopTokens:
    """Gives an example the details "top": for the targets `at` these places, the likeliest `ids` and their `log_p`.

    Tokens are known by their bytes. A target is taught where the teacher wrote the same token at the same byte.
    """

    def __init__(self, tokenizer: Any, end_token: str, notices: set[str]) -> None:
        self.spelt, self.notices = spellings(tokenizer, "model"), notices
        # SentencePiece spells a letter twice: as itself, and as a byte that it never writes.
        names = {number: token for token, number in tokenizer.get_vocab().items()}
        order = sorted(self.spelt, key=lambda number: not names[number].startswith("<0x"))
        self.ids = {self.spelt[number]: number for number in order} | {b"": tokenizer.convert_tokens_to_ids(end_token)}

    def details(self, example: Example, stored: dict[str, Any]) -> dict[str, Any]:
        theirs, likeliest = _read(stored)
        start = int(np.flatnonzero(~example.supervised)[-1]) + 1
        ours = [self.spelt.get(token, b"") for token in example.tokens[start:].tolist()]
        pairs = [(own, other) for own, other in spans(ours, theirs) if ours[own] == theirs[other]]
        if len(pairs) < LEAST_SHARED * max(1, sum(map(bool, ours))):
            self.notices.add(OTHER_TOKENS)
            return {}
        earlier = int(example.supervised[:start].sum())
        top: dict[str, list[Any]] = {"at": [], "ids": [], "log_p": []}
        for own, other in pairs:
            known: dict[int, float] = {}
            unknown = 0.0
            for piece, log_p in likeliest[other]:
                if piece in self.ids:
                    known.setdefault(self.ids[piece], log_p)  # a server spells every special token as nothing
                else:
                    unknown += math.exp(log_p)
            if known and unknown <= MOST_UNKNOWN:
                top["at"].append(earlier + own)
                top["ids"].append(list(known))
                top["log_p"].append(list(known.values()))
        return {"top": top} if top["at"] else {}


def is_stored(cell: Any) -> bool:
    """Other programs' rows have fields of that name too."""
    return isinstance(cell, dict) and cell.keys() >= {"version", "tokens", "top"}


def _read(stored: dict[str, Any]) -> tuple[list[bytes], list[list[tuple[bytes, float]]]]:
    """The reply's tokens, and at each the likeliest ones in order."""
    if stored["version"] != VERSION:
        raise UnusableRow("its 'logprobs' are from a later stillhouse")
    try:
        tokens = list(map(_bytes, stored["tokens"]))
        top = [[(_bytes(token), min(0.0, float(log_p))) for token, log_p in row] for row in stored["top"]]
    except (TypeError, ValueError):
        raise UnusableRow("its 'logprobs' are not as `label` writes them") from None
    if len(tokens) != len(top):
        raise UnusableRow("its 'logprobs' have another number of 'tokens' than of 'top'")
    return tokens, [sorted((one for one in row if math.isfinite(one[1])), key=lambda one: -one[1]) for row in top]


def _bytes(token: str | list[int]) -> bytes:
    return token.encode() if isinstance(token, str) else bytes(list(token))


def stored_logprobs(positions: Iterable[tuple[bytes, list[tuple[bytes, float]]]]) -> dict[str, Any]:
    tokens, top = [], []
    for piece, likeliest in positions:
        tokens.append(_spelt(piece))
        top.append([[_spelt(other), round(log_probability, 5)] for other, log_probability in likeliest])
    return {"version": VERSION, "tokens": tokens, "top": top}


def _spelt(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
