"""A row's `logprobs`: the teacher's likeliest tokens at each token of the last reply, from `label --logprobs`.

`tokens` has the reply's own, and `top` has for each a list of [token, log-probability]. A token is its text, or a list
of bytes where it holds part of a character. The end of the turn is "".
"""

from collections.abc import Iterable
from typing import Any

VERSION = 1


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
