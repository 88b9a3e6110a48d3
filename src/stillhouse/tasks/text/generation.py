"""Batched generation, from token ids to token ids: the one way to decode, for text, speech and vision.

Greedy, it gives the tokens of transformers' `generate`, whatever the model's own generation settings say: a penalty
would hide a student that loops. It is faster because a row leaves the batch when it has ended, and because the cache
grows in place.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

ROWS, PROMPT_TOKENS = 64, 8192  # the most in one batch; the second bounds the prefill's memory
SPARE = 64  # positions by which the cache grows at a time
# For transformers' `generate`, in place of a model's own settings.
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "use_cache": True}

Choose = Callable[[Tensor, list[int]], Tensor]  # logits [rows, vocab] and the rows' prompt numbers -> tokens [rows]
Media = Callable[[list[int], Tensor], dict[str, Any]]  # a batch's prompt numbers and ids -> the model's other inputs


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)  # with the stop token, if it ended
    ended: bool = False
    log_probability: float = 0.0  # the sum over `tokens`
    top: list[list[tuple[int, float]]] = field(default_factory=list)  # at each token, the likeliest ones, if asked for

    @property
    def content(self) -> list[int]:
        return self.tokens[:-1] if self.ended else self.tokens

    @property
    def confidence(self) -> float:
        """The geometric mean of the tokens' probabilities."""
        return math.exp(self.log_probability / max(1, len(self.tokens)))

    def add(self, token: int, log_probability: float, stops: Collection[int]) -> None:
        self.tokens.append(token)
        self.log_probability += log_probability
        self.ended = token in stops


def positions(config: Any) -> int:
    """How many tokens the model takes."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else 2**31


def stop_tokens(model: Any, tokenizer: Any, end_of_turn: str | None) -> list[int]:
    """The chat template's end of a turn, if any, then the tokenizer's and the model's own end tokens."""
    own = model.generation_config.eos_token_id
    turn = [tokenizer.convert_tokens_to_ids(end_of_turn)] if end_of_turn else []
    stops = [*turn, tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [token for token in dict.fromkeys(stops) if token is not None]


def greedy(logits: Tensor, _: list[int]) -> Tensor:
    return logits.max(-1).indices


def sampler(seeds: Sequence[Any], temperature: float = 1.0, top_p: float = 1.0) -> Choose:
    """A prompt's draws follow from its own seed alone. `top_p` keeps the likeliest tokens that make up that mass."""
    streams = [np.random.default_rng(seed) for seed in seeds]

    def sample(logits: Tensor, numbers: list[int]) -> Tensor:
        masses = (logits / temperature).softmax(-1).to("cpu" if logits.is_mps else logits.device)  # MPS has no float64
        if top_p < 1:
            ranked, order = masses.sort(-1, descending=True)
            masses = masses.scatter(1, order, ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p, 0))
        totals = masses.cumsum(-1, dtype=torch.float64)  # in 32 bits, the sum would lose the rare tokens
        draws = totals.new_tensor([[streams[number].random()] for number in numbers]) * totals[:, -1:]
        return torch.searchsorted(totals, draws, right=True)[:, 0].clamp(max=logits.shape[1] - 1).to(logits.device)

    return sample


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stops: Sequence[int],
    most: int,
    rows: int | None = None,
    choose: Choose = greedy,
    top_k: int = 0,
    media: Media = lambda *_: {},
    banned: Sequence[int] = (),
    banned_first: Sequence[int] = (),
) -> list[Reply]:
    """A reply to each prompt, up to a stop token, `most` tokens or the model's last position, `rows` at a time.

    The model must be in evaluation mode. The number of forward passes depends on the replies, so a sharded model
    must be gathered first.
    """
    limit, replies = positions(model.config), [Reply() for _ in prompts]

    never, not_first = (torch.tensor(ids, dtype=torch.long, device=model.device) for ids in (banned, banned_first))

    def length(number: int) -> int:
        return len(prompts[number]) + len(replies[number].tokens)

    def is_open(number: int) -> bool:
        return not replies[number].ended and len(replies[number].tokens) < most and length(number) < limit

    def step(logits: Tensor, numbers: list[int]) -> tuple[Tensor, list[int]]:
        """Returns each row's next token, and the rows that go on."""
        live = [row for row, number in enumerate(numbers) if is_open(number)]
        tokens = torch.full((len(numbers),), stops[0], device=logits.device)
        if live:
            logits = logits[live].float().index_fill_(1, never, -torch.inf)
            if not replies[numbers[0]].tokens:
                logits.index_fill_(1, not_first, -torch.inf)
            tokens[live] = chosen = choose(logits, [numbers[row] for row in live])
            scores = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
            for row, token, score in zip(live, chosen.tolist(), scores.tolist(), strict=True):
                replies[numbers[row]].add(token, score, stops)
            if top_k:
                scores, ids = logits.log_softmax(-1).topk(min(top_k, logits.shape[1]))
                for row, likeliest, own in zip(live, ids.tolist(), scores.tolist(), strict=True):
                    replies[numbers[row]].top.append(list(zip(likeliest, own, strict=True)))
        return tokens, [row for row in live if is_open(numbers[row])]

    # A batch ends when its longest row reaches the model's last position. The others then go on in a later one.
    while waiting := sorted(filter(is_open, range(len(prompts))), key=lambda number: -length(number)):
        numbers = waiting[: min(rows or ROWS, max(1, PROMPT_TOKENS // length(waiting[0])))]
        given = [torch.tensor([*prompts[number], *replies[number].tokens], device=model.device) for number in numbers]
        ids = pad_sequence(given, batch_first=True, padding_value=stops[0], padding_side="left")
        mask = pad_sequence(list(map(torch.ones_like, given)), batch_first=True, padding_side="left")
        inputs, steps = media(numbers, ids), min(most, limit - ids.shape[1])
        if model.config.is_encoder_decoder or (not inputs and has_plain_cache(model)):
            _decode(model, ids, mask, inputs.get("encoder_states"), numbers, steps, step)
        else:
            _decode_by_transformers(
                model, {"input_ids": ids, "attention_mask": mask} | inputs, numbers, steps, step, stops
            )
    return replies


Step = Callable[[Tensor, list[int]], tuple[Tensor, list[int]]]


def _decode(
    model: Any, ids: Tensor, mask: Tensor, states: Tensor | None, numbers: list[int], steps: int, step: Step
) -> None:
    """`states` are an encoder's, whose decoder's prompts must be equally long."""
    cache: Any = None
    if states is None:
        cache = DynamicCache(config=model.config)
        cache.layers = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    places = (mask.cumsum(1) - 1).clamp(min=0)
    staying = 0.875 if states is None else 0.5  # leaving costs a copy of the cache, so rows leave in groups
    for _ in range(steps):
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": places, "logits_to_keep": 1}
        if states is not None:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (states,)}
        output = model(**inputs, cache=cache, use_cache=True)
        cache, (tokens, live) = output.cache, step(output.logits[:, -1], numbers)
        if not live:
            return
        ids, places, mask = tokens[:, None], places[:, -1:] + 1, torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        if len(live) <= staying * len(numbers):
            kept = torch.tensor(live, device=ids.device)
            cache.batch_select_indices(kept)
            ids, places, mask, numbers = ids[kept], places[kept], mask[kept], [numbers[row] for row in live]
            states = None if states is None else states[kept]


def _decode_by_transformers(
    model: Any, inputs: dict[str, Any], numbers: list[int], steps: int, step: Step, stops: Sequence[int]
) -> None:
    """For recurrent, hybrid and vision-language models, whose state only their own code knows how to carry."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter(1, step(logits, numbers)[0][:, None], 0.0)

    ends = {"eos_token_id": list(stops), "pad_token_id": stops[0]}
    model.generate(**inputs, max_new_tokens=steps, **GREEDY, **ends, logits_processor=LogitsProcessorList([force]))


def has_plain_cache(model: Any) -> bool:
    """Whether keys and values are all its state, and it prepares its inputs as any model does."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    takes = {"cache", "position_ids", "logits_to_keep"} <= set(inspect.signature(base.forward).parameters)
    if not takes or type(base).prepare_inputs_for_generation.__qualname__.partition(".")[0] != "GenerationMixin":
        return False
    kinds = {type(layer) for layer in DynamicCache(config=base.config).layers}
    return base._supports_default_dynamic_cache() and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class _GrowingLayer(DynamicLayer):
    """Writes into spare room. Its parent copies every key and value for each new token."""

    keys: Tensor  # [rows, heads, positions, width], a view of `_room`
    values: Tensor
    _room: Sequence[Tensor] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, new = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(*new)
        if not self._room or end > self._room[0].shape[2]:
            self._room = [one.new_empty(*one.shape[:2], end + SPARE, one.shape[3]) for one in new]
            if start:
                self._room[0][:, :, :start], self._room[1][:, :, :start] = self.keys, self.values
        self._room[0][:, :, start:end], self._room[1][:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._room)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        if length := self.get_seq_length():
            self._room = [room[indices] for room in self._room]
            self.keys, self.values = (room[:, :, :length] for room in self._room)
