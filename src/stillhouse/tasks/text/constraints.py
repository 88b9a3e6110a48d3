"""Holds a local model's reply to a JSON Schema, or to one of some choices."""

import copy
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stillhouse.errors import InputError
from stillhouse.tasks.text.generation import Choose, has_plain_cache
from stillhouse.tasks.text.structured import JsonSchema

CHOICE_TOKENS = 8192  # the most in one forward pass over choices, their copies of the prompt included
# As `json.dumps` writes it. With free white space, small models write line breaks without end.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    def __init__(self, form: JsonSchema | Sequence[str], tokenizer: Any, vocabulary: int, stops: Sequence[int]) -> None:
        """`form` is a schema, or the choices."""
        self._tokenizer = from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), list(stops))
        if not isinstance(form, JsonSchema):
            self._grammar = LLMatcher.grammar_from_lark("start: " + " | ".join(map(json.dumps, form)))
            return
        self._grammar = LLMatcher.grammar_from_json_schema(form.content, SPACING)
        if error := LLMatcher.validate_grammar(self._grammar, self._tokenizer):
            raise InputError(
                f"{form.key}: a local model cannot be held to this schema: {error.splitlines()[0]}. Remove that part, "
                "and test it with `check=` in Python."
            )

    def holding(self, choose: Choose) -> Choose:
        """`choose`, among the tokens that keep each reply within the grammar. For one call of `generate`."""
        matchers: dict[int, LLMatcher] = defaultdict(lambda: LLMatcher(self._tokenizer, self._grammar, log_level=0))

        def held(logits: Tensor, numbers: list[int]) -> Tensor:
            biases = [bytearray(matchers[number].compute_logit_bias()) for number in numbers]  # 0: forbidden
            allowed = torch.stack([torch.frombuffer(bias, dtype=torch.uint8) for bias in biases])
            forbidden = allowed[:, : logits.shape[1]].to(logits.device) == 0
            tokens = choose(logits.masked_fill(forbidden, -torch.inf), numbers)
            for number, token in zip(numbers, tokens.tolist(), strict=True):
                matchers[number].consume_token(token)
            return tokens

        return held


@torch.no_grad()
def choice_log_probabilities(model: Any, prompt: Sequence[int], choices: Sequence[Sequence[int]]) -> Tensor:
    """[choices] the log-probability of each whole reply. The prompt is read once, where the model's cache allows."""
    shared, cache = 0, None
    if has_plain_cache(model) and len(prompt) > 1:
        shared = len(prompt) - 1
        opening = torch.tensor([prompt[:shared]], device=model.device)
        cache = model(input_ids=opening, use_cache=True, logits_to_keep=1).cache
    rows = max(1, CHOICE_TOKENS // (len(prompt) + max(map(len, choices))))
    sums = []
    for start in range(0, len(choices), rows):
        group = choices[start : start + rows]
        # Padding on the right needs no mask: no real token looks ahead to it.
        ids = pad_sequence([torch.tensor([*prompt[shared:], *choice[:-1]]) for choice in group], batch_first=True)
        past = {}
        if cache is not None:
            past["cache"] = copy.deepcopy(cache)
            past["cache"].batch_repeat_interleave(len(group))
        logits = model(input_ids=ids.to(model.device), **past).logits[:, len(prompt) - shared - 1 :]
        for row, choice in zip(logits, group, strict=True):
            log_probabilities = row[: len(choice)].float().log_softmax(-1)
            sums.append(log_probabilities[torch.arange(len(choice)), torch.tensor(choice)].sum())
    return torch.stack(sums)
