"""A tokenizer with fewer tokens that still encodes any text. A word whose token is gone arrives in pieces."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from tokenizers import Tokenizer

KINDS = ("BPE", "WordPiece", "Unigram")


class Vocabulary:
    """The tokens of a `tokenizer.json`, and which of them each one needs."""

    def __init__(self, tokenizer: Any) -> None:
        self.spec = json.loads(tokenizer.backend_tokenizer.to_str())
        self.model = self.spec["model"]
        self.ids: dict[str, int] = tokenizer.backend_tokenizer.get_vocab()
        self.tokens = {number: token for token, number in self.ids.items()}
        self.prefix: str = self.model.get("continuing_subword_prefix") or ""
        self.ranks = {tuple(pair): rank for rank, pair in enumerate(self.model.get("merges", ()))}
        self.parents = cache(self._parents)

    @staticmethod
    def refusal(tokenizer: Any) -> str | None:
        """Why this tokenizer's vocabulary cannot be cut."""
        if not getattr(tokenizer, "is_fast", False):
            return "it has no tokenizer.json"
        model = tokenizer.backend_tokenizer.model
        kind = type(model).__name__
        if kind not in KINDS:
            return f"its tokenizer is a {kind}, whose words have no pieces"
        if kind == "BPE" and (model.continuing_subword_prefix or model.end_of_word_suffix):
            return "its tokenizer marks the parts of words in its merges"
        return None

    def required(self) -> set[int]:
        """Added tokens, and the bytes or characters that any text falls back on."""
        added = {token["id"] for token in self.spec["added_tokens"]}
        if self.model["type"] == "BPE":
            merged = {left + right for left, right in self.ranks}
            return added | {number for token, number in self.ids.items() if token not in merged}
        return added | {number for token, number in self.ids.items() if self._is_atom(token)}

    def _is_atom(self, token: str) -> bool:
        is_byte = len(token) == 6 and token.startswith("<0x")
        return is_byte or token == self.model.get("unk_token") or len(token.removeprefix(self.prefix)) == 1

    def _parents(self, number: int) -> tuple[int, ...]:
        """The two tokens that BPE merges last on its way to this one."""
        parts, last = list(self.tokens[number]), ("", "")
        while ranked := [(self.ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in self.ranks]:
            at = min(ranked)[1]
            last = parts[at], parts[at + 1]
            parts[at : at + 2] = ["".join(last)]
        return tuple(self.ids[part] for part in last) if len(parts) == 1 and last[0] else ()

    def order(self, required: Iterable[int], preferred: Iterable[int]) -> list[int]:
        """All tokens, the required first and each after those that it is merged from. So any start is a vocabulary."""
        ordered = dict.fromkeys(sorted(required))

        def add(number: int) -> None:
            if number not in ordered:
                for parent in self.parents(number):
                    add(parent)
                ordered[number] = None

        for number in preferred:
            add(number)
        return list(ordered)

    def cut(self, kept: Sequence[int]) -> Tokenizer:
        """The tokenizer of these tokens, numbered in their old order."""
        new_ids = {old: new for new, old in enumerate(sorted(kept))}
        model = dict(self.model)
        if model["type"] == "Unigram":
            model["vocab"] = [entry for number, entry in enumerate(model["vocab"]) if number in new_ids]
            model["unk_id"] = new_ids.get(model["unk_id"])
        else:
            vocab = model["vocab"] = {token: new_ids[old] for token, old in model["vocab"].items() if old in new_ids}
            if "merges" in model:
                model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= vocab.keys()]
        spec = self.spec | {"model": model, "padding": None, "truncation": None}
        spec["added_tokens"] = [token | {"id": new_ids[token["id"]]} for token in spec["added_tokens"]]
        spec["post_processor"] = _renumbered(spec["post_processor"], new_ids)
        return Tokenizer.from_str(json.dumps(spec))


def _renumbered(processor: dict[str, Any] | None, new_ids: dict[int, int]) -> dict[str, Any] | None:
    """A post-processor names the special tokens that it adds by their ids."""
    if processor is None:
        return None
    processor = dict(processor)
    if "processors" in processor:
        processor["processors"] = [_renumbered(one, new_ids) for one in processor["processors"]]
    if "special_tokens" in processor:
        processor["special_tokens"] = {
            name: entry | {"ids": [new_ids[old] for old in entry["ids"]]}
            for name, entry in processor["special_tokens"].items()
        }
    for name in {"sep", "cls"} & processor.keys():
        token, old = processor[name]
        processor[name] = [token, new_ids[old]]
    return processor
