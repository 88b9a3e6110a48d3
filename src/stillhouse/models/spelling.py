"""Matches two unrelated vocabularies by the bytes that their tokens stand for.

The outcomes that the models are compared on are the spellings that both have. A token that only one has counts for
the longest of those that it begins with: GPT-2's " 48" for " ", which is how a model that splits digits begins it.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stillhouse.errors import InputError
from stillhouse.models.vocabulary import Match

END = "the end"


def spellings(tokenizer: Any, key: str) -> dict[int, bytes]:
    """Each id's bytes. A special token has none."""
    decoder = json.dumps(json.loads(tokenizer.backend_tokenizer.to_str())["decoder"], ensure_ascii=False)
    if "ByteLevel" not in decoder and "▁" not in decoder:
        raise InputError(
            f"{key}.name: its tokenizer is neither byte-level nor SentencePiece's kind, so its tokens cannot be "
            "aligned with the other model's. Choose two models of one family."
        )
    values = {character: value for value, character in bytes_to_unicode().items()}
    added = tokenizer.added_tokens_decoder

    def spelt(token: str, number: int) -> bytes:
        if number in added:
            return b"" if added[number].special else token.encode()
        if "ByteLevel" in decoder:
            return bytes(values[character] for character in token if character in values)
        return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else token.replace("▁", " ").encode()

    return {number: spelt(token, number) for token, number in tokenizer.get_vocab().items()}


def match_spellings(
    tokenizers: Sequence[Any], spelt: Sequence[dict[int, bytes]], ends: Sequence[set[str]], widths: Sequence[int]
) -> Match:
    """Each argument has the student's and then the teacher's. Where their end tokens differ, those are one outcome."""
    merged = set() if ends[0] == ends[1] else ends[0] | ends[1]
    names: list[dict[int, bytes | str]] = [
        {n: END if token in merged else own[n] or token for token, n in words.get_vocab().items() if n < width}
        for words, own, width in zip(tokenizers, spelt, widths, strict=True)
    ]
    shared = set(names[0].values()) & set(names[1].values())
    outcomes = {name: n for n, name in enumerate(dict.fromkeys(v for _, v in sorted(names[0].items()) if v in shared))}

    def outcome(name: bytes | str) -> int | None:
        starts = (name[:length] for length in range(len(name), 0, -1)) if isinstance(name, bytes) else [name]
        return next((outcomes[start] for start in starts if start in outcomes), None)

    pairs = [[(n, found) for n, name in sorted(own.items()) if (found := outcome(name)) is not None] for own in names]
    ours, theirs = (torch.tensor(own).T.contiguous() for own in pairs)
    # No token is translated, but the start-up tests want ids that the teacher can read.
    return Match(ours[0], theirs[0], torch.arange(widths[0]) % widths[1], (ours[1], theirs[1]))
