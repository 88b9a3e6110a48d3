"""A rendered chat to tokens. Each reply follows its prompt's own ids, and only the template can begin or end a turn."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from stillhouse.data.records import UnusableRow

Span = tuple[int, int]  # of characters
# Stands for the first character of a control token that was typed in a message. Unicode keeps it for such uses.
ESCAPE = "\ufdd0"
# A tokenizer takes over 100 bytes for each character, and a chat, unlike a document, must be given to it whole.
MAX_CHAT_SIZE = 4_000_000


@dataclass
class Transcript:
    text: str
    replies: list[Span]  # in order


@dataclass
class Tokenized:
    text: str
    replies: list[Span]
    tokens: np.ndarray  # [length] int32
    supervised: np.ndarray  # [length] bool: the token is a reply's
    find_offsets: Callable[[], np.ndarray]

    @cached_property
    def offsets(self) -> np.ndarray:
        """[length, 2] each token's span. Finding them nearly doubles a tokenizer's time, and few callers need them."""
        return self.find_offsets()

    def covering(self, spans: Iterable[Span]) -> np.ndarray:
        """[length] bool: the token overlaps one of the spans."""
        starts, ends = self.offsets.T
        mask = np.zeros(len(starts), bool)
        for start, end in spans:
            mask |= (ends > start) & (starts < end)
        return mask


class ChatTokenizer:
    """`frame` is a plain chat under the template. The special tokens in it are the control tokens."""

    def __init__(self, tokenizer: Any, frame: str) -> None:
        self.tokenizer, self.max_size = tokenizer, MAX_CHAT_SIZE
        added = tokenizer.added_tokens_decoder
        self._special = {token.content: number for number, token in added.items() if token.special}
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token}
        controls = [token for token in self._special if (token in named or token in frame) and len(token.strip()) > 1]
        self._is_control = np.zeros(max([len(tokenizer), *added]) + 1, bool)
        self._is_control[[self._special[token] for token in controls]] = True
        self._swaps = {token: ESCAPE + token[1:] for token in controls}
        self._swaps |= {escaped: token for token, escaped in self._swaps.items()}
        self._control, self._either = _any_of(controls), _any_of(self._swaps)
        self._other = _any_of(token for token in self._special if token not in controls and token.strip())
        self._tail_ids = lru_cache(maxsize=256)(self.ids)

    def escaped(self, value: Any, keep: str = "") -> Any:
        """A copy, in whose strings no control token will be read as one, but for those in `keep`."""
        if isinstance(value, str):
            if not self._control.search(value):
                return value
            return self._control.sub(lambda found: found[0] if found[0] in keep else self._swaps[found[0]], value)
        if isinstance(value, dict):
            return {key: self.escaped(item, keep) for key, item in value.items()}
        return [self.escaped(item, keep) for item in value] if isinstance(value, list) else value

    def unescaped(self, text: str) -> str:
        if ESCAPE not in text:
            return text
        return self._either.sub(lambda found: self._swaps[found[0]] if ESCAPE in found[0] else found[0], text)

    def special_token_in(self, text: str) -> str | None:
        """Those that are no control tokens, such as the marks of a box, are meant as tokens."""
        return found[0] if (found := self._other.search(text)) else None

    def ids(self, text: str) -> list[int]:
        return plain_ids(self.tokenizer, [text])[0] if ESCAPE not in text else self._encode(text)[0].tolist()

    def ids_of_plain(self, texts: list[str]) -> list[list[int]]:
        """What all begin with, such as a system message, is tokenized once. Tokenizers cut at control tokens first."""
        common = commonprefix(texts) if len(texts) > 2 else ""  # noqa: RUF071
        if cut := max((found.start() for found in self._control.finditer(common)), default=0):
            first, opening, *rests = plain_ids(self.tokenizer, [texts[0], common[:cut], *(one[cut:] for one in texts)])
            if first == opening + rests[0]:  # not where a control token takes in the spaces before it
                return [opening + rest for rest in rests]
        return plain_ids(self.tokenizer, texts)

    def is_plain(self, transcript: Transcript) -> bool:
        """Whether `plain_ids` may give its ids, in a batch with others."""
        return ESCAPE not in transcript.text and len(transcript.text) <= self.max_size

    def tokenize(self, transcript: Transcript, ids: list[int] | None = None) -> list[Tokenized]:
        """One for the whole. A reply whose prompt would end in other tokens there gets one of its own instead."""
        text = transcript.text
        if len(text) > self.max_size:
            raise UnusableRow(f"it has {len(text):,} characters, over a chat's limit of {self.max_size:,}")
        ids, parts = ids or self.ids(text), []
        tokens = np.array(ids, np.int32)
        whole = Tokenized(self.unescaped(text), [], tokens, np.zeros(len(ids), bool), lambda: self._encode(text)[1])
        cuts = self._cuts(text, tokens)
        for start, end in transcript.replies:
            first = self._count(text, start, ids, cuts)
            last = len(ids) if end == len(text) else self._count(text, end, ids, cuts)
            if first and last:
                whole.replies.append((start, end))
                whole.supervised[first:last] = True
            else:
                parts.append(self._apart(text[:start], text[start:end]))
        return sorted([*parts, whole] if whole.replies else parts, key=lambda one: one.replies[-1])

    def _cuts(self, text: str, tokens: np.ndarray) -> list[tuple[int, int]]:
        """Where each control token stands, among the characters and among the tokens. Tokenizers cut there first."""
        starts = [found.start() for found in self._control.finditer(text)]
        places = self._is_control.take(tokens).nonzero()[0].tolist()
        return [(0, 0), *zip(starts, places, strict=True)] if len(starts) == len(places) else [(0, 0)]

    def _count(self, text: str, end: int, ids: list[int], cuts: list[tuple[int, int]]) -> int | None:
        """The number of tokens in `text[:end]` alone. None unless the whole text's `ids` begin with those."""
        start, place = cuts[max(0, bisect_left(cuts, (end, 0)) - 1)]
        tail = self._tail_ids(text[start:end]) if end - start < 200 else self.ids(text[start:end])
        return place + len(tail) if ids[place : place + len(tail)] == tail else None

    def _apart(self, prompt: str, reply: str) -> Tokenized:
        """The prompt's ids, then the reply's. Alone, a reply would get the space that some tokenizers put first."""
        prompt_ids, prompt_offsets = self._encode(prompt)
        for lead in ("\n", "0", "\u2603", "."):
            lead_ids, (ids, offsets) = self.ids(lead), self._encode(lead + reply)
            if lead_ids and ids[: len(lead_ids)].tolist() == lead_ids:
                ids, offsets = ids[len(lead_ids) :], offsets[len(lead_ids) :] - len(lead)
                break
        else:
            ids, offsets = self._encode(reply)
        text = self.unescaped(prompt + reply)
        offsets = np.concatenate([prompt_offsets.clip(max=len(prompt)), offsets + len(prompt)])
        offsets[len(prompt_ids) :, 1] = offsets[len(prompt_ids) :, 1].clip(min=len(prompt) + 1)
        supervised = np.arange(len(offsets)) >= len(prompt_ids)
        return Tokenized(
            text, [(len(prompt), len(text))], np.concatenate([prompt_ids, ids]), supervised, lambda: offsets
        )

    def _encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The template alone adds special tokens, as in generation."""
        if ESCAPE not in text:
            encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        else:
            literal, real_ids = self._literal
            encoded = literal.encode(self._either.sub(lambda found: self._swaps[found[0]], text), None, False, False)
            if typed := set(self._special.values()).intersection(encoded.ids) - real_ids.keys():
                raise UnusableRow(f"a message holds the special token {self.tokenizer.decode([min(typed)])}")
            ids, offsets = [real_ids.get(number, number) for number in encoded.ids], encoded.offsets
        return np.array(ids, np.int32), np.array(offsets, np.int64).reshape(-1, 2)

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that knows control tokens only in their escaped forms; and its added tokens' real ids."""
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        tokens = [(token["content"], token["id"]) for token in rules["added_tokens"]]
        for token in rules["added_tokens"]:
            token["content"] = self._swaps.get(token["content"], token["content"])
        literal = Tokenizer.from_str(json.dumps(rules))
        ids = literal.get_vocab()
        return literal, {ids[self._swaps.get(token, token)]: number for token, number in tokens}


def plain_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """What calling the tokenizer gives without special tokens, but sooner, as no offsets are found."""
    backend = tokenizer.backend_tokenizer
    backend.encode_special_tokens = tokenizer.split_special_tokens  # the settings of the last call would stay
    backend.no_truncation()
    backend.no_padding()
    return [one.ids for one in backend.encode_batch_fast(texts, add_special_tokens=False)]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
