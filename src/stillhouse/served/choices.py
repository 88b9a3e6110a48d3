"""Choices on a server: a schema that holds the answer to them, and their probabilities from its top tokens."""

import json
import math
from collections.abc import Sequence
from typing import Any

from stillhouse.served.completion import Token

FIELD = "answer"  # OpenAI wants an object at a schema's root
TOP_TOKENS = 20  # the most that OpenAI, and vLLM by default, give


def choice_schema(choices: Sequence[str]) -> dict[str, Any]:
    properties = {FIELD: {"type": "string", "enum": list(choices)}}
    return {"type": "object", "properties": properties, "required": [FIELD], "additionalProperties": False}


def choice_probabilities(tokens: Sequence[Token], chosen: str, choices: Sequence[str]) -> dict[str, float] | None:
    """Follows the answer token by token. At each, the mass that is left is split among the tokens that spell a choice.

    A token that several choices begin with, and that the server did not take, is shared by them equally.
    """
    text = b"".join(token.piece for token in tokens)
    quoted = text.rstrip().endswith(b"}") and not chosen.endswith("}")
    spellings = {one: (json.dumps(one, ensure_ascii=False)[1:] if quoted else one + "\0").encode() for one in choices}
    start = text.rfind(b'"' + spellings[chosen]) + 1 if quoted else text.rfind(chosen.encode())
    if start < quoted or not any(token.top_logprobs for token in tokens):
        return None

    def begun_by(written: bytes) -> list[str]:
        if not written.startswith(text[:start]):
            return []
        value = written[start:]
        return [one for one, spelt in spellings.items() if spelt.startswith(value) or value.startswith(spelt)]

    masses, left, end = dict.fromkeys(choices, 0.0), 1.0, 0
    for token in tokens:
        before, end = text[:end], end + len(token.piece)
        if end <= start:
            continue
        if len(before) > start and len(begun_by(before)) <= 1:
            break
        others = [other for other in token.top_logprobs or [] if other.piece != token.piece]
        branches = [(begun_by(before + (other.piece or b"\0")), math.exp(other.log_probability)) for other in others]
        taken = max(math.exp(token.log_probability), 1e-300)
        total = taken + sum(mass for names, mass in branches if names)
        for names, mass in branches:
            for name in names:
                masses[name] += left * mass / total / len(names)
        left *= taken / total
    masses[chosen] += left
    return masses
