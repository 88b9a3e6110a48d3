"""Batched generation, from token ids to token ids: the one way to decode, for text, speech and vision.

Greedy, it gives the tokens of transformers' `generate`, whatever the model's own generation settings say: a penalty
would hide a student that loops. It is faster because a row leaves the batch when it has ended, and because the cache
grows in place. For most language models, a waiting prompt also takes that row's place (see slots.py).
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from stillhouse.models.devices import free_bytes
from stillhouse.tasks.text.attention import NAME
from stillhouse.tasks.text.slots import SPARE, Slots, common_length, on_device

ROWS, PROMPT_TOKENS = 64, 8192  # the most in one batch; the second bounds a padded prefill's memory
SLOTS = 256  # the most rows in slots. A step of 64 leaves an accelerator idle, and a CPU waiting for the weights
# For the slots, if every reply were as long as it may be: bytes on a CPU, and a share of an accelerator's free memory.
CPU_CACHE, DEVICE_CACHE = 4e9, 0.4
SHORTEST_OPENING = 16  # tokens; a shorter one is copied to each slot
UNREAD_STEPS = 8  # how many tokens an accelerator makes before the host waits for them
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
        shares = torch.tensor([[streams[number].random()] for number in numbers], dtype=torch.float64)
        draws = shares.to(totals.device, non_blocking=True) * totals[:, -1:]
        return torch.searchsorted(totals, draws, right=True)[:, 0].clamp(max=logits.shape[1] - 1).to(logits.device)

    return sample


def generate(model: Any, prompts: Sequence[Sequence[int]], *settings: Any, **options: Any) -> list[Reply]:
    """The replies of `stream`, in the prompts' order."""
    replies = {number: reply for some in stream(model, prompts, *settings, **options) for number, reply in some.items()}
    return [replies[number] for number in range(len(prompts))]


@torch.no_grad()
def stream(
    model: Any,
    prompts: Sequence[Sequence[int]],
    stops: Sequence[int],
    most: int,
    rows: int | None = None,
    choose: Choose = greedy,
    top_k: int = 0,
    media: Media | None = None,
    banned: Sequence[int] = (),
    banned_first: Sequence[int] = (),
) -> Iterator[dict[int, Reply]]:
    """A reply to each prompt, up to a stop token, `most` tokens or the model's last position, `rows` at a time.

    They come as they are finished, by their prompts' numbers. The model must be in evaluation mode. The number of
    forward passes depends on the replies, so a sharded model must be gathered first.
    """
    writer = _Writer(model, prompts, stops, most, choose, top_k, banned, banned_first)
    if without_room := {number: reply for number, reply in enumerate(writer.replies) if not writer.left(number)}:
        yield without_room
    fit = None if media or not writer.waiting() else slots_fit(model)
    for numbers in _in_slots(model, writer, rows, fit) if fit else _in_batches(model, writer, rows, media):
        if finished := {number: writer.replies[number] for number in numbers if not writer.left(number)}:
            yield finished


class _Writer:
    """Chooses tokens on the device, and writes them into the replies when `read` is called."""

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        stops: Sequence[int],
        most: int,
        choose: Choose,
        top_k: int,
        banned: Sequence[int],
        banned_first: Sequence[int],
    ) -> None:
        self.prompts, self.stops, self.most, self.choose, self.top_k = prompts, stops, most, choose, top_k
        self.limit, self.replies = positions(model.config), [Reply() for _ in prompts]
        self.stride = 1 if model.device.type == "cpu" else UNREAD_STEPS
        self._never, self._not_first = (on_device(ids, model.device) for ids in (banned, banned_first))
        self._unread: list[tuple[list[int], Tensor, Tensor]] = []  # a step's rows, tokens and log-probabilities

    def length(self, number: int) -> int:
        return len(self.prompts[number]) + len(self.replies[number].tokens)

    def left(self, number: int) -> int:
        """How many more tokens the reply may get."""
        reply = self.replies[number]
        return 0 if reply.ended else max(0, min(self.most - len(reply.tokens), self.limit - self.length(number)))

    def waiting(self) -> list[int]:
        """The unfinished, longest first."""
        return sorted(filter(self.left, range(len(self.prompts))), key=lambda number: -self.length(number))

    def step(self, logits: Tensor, numbers: list[int]) -> Tensor:
        """Each row's next token. A row that is known to be finished gets a stop token."""
        live = [row for row, number in enumerate(numbers) if self.left(number)]
        if len(live) < len(numbers):
            tokens = torch.full((len(numbers),), self.stops[0], device=logits.device)
            if live:
                rows = on_device(live, logits.device)
                tokens[rows] = self.step(logits[rows], [numbers[row] for row in live])
            return tokens
        logits = logits.float().index_fill_(1, self._never, -torch.inf)
        if not self._unread and not self.replies[numbers[0]].tokens:
            logits.index_fill_(1, self._not_first, -torch.inf)
        tokens = self.choose(logits, numbers)
        ids = tokens[:, None]
        if self.top_k:
            ids = torch.cat([ids, logits.topk(min(self.top_k, logits.shape[1])).indices], 1)
        self._unread.append((numbers, ids, logits.log_softmax(-1).gather(1, ids)))
        return tokens

    def read(self) -> None:
        """What a row has got after its end is dropped."""
        if not self._unread:
            return
        numbers, ids, scores = zip(*self._unread, strict=True)
        self._unread = []
        for number, own, values in zip(
            chain(*numbers), torch.cat(ids).tolist(), torch.cat(scores).tolist(), strict=True
        ):
            if self.left(number):
                self.replies[number].add(own[0], values[0], self.stops)
                if self.top_k:
                    self.replies[number].top.append(list(zip(own[1:], values[1:], strict=True)))


@dataclass(frozen=True)
class Fit:
    token_bytes: int  # in the cache
    can_set_apart: bool


_fits: WeakKeyDictionary[Any, Fit | None] = WeakKeyDictionary()


def slots_fit(model: Any) -> Fit | None:
    """None unless the model gives, in slots, the logits that it gives by itself."""
    config = model.config
    if config._attn_implementation != NAME or getattr(config, "attention_chunk_size", None) or positions(config) < 8:
        return None
    if model not in _fits:
        _fits[model] = _probe(model) if has_plain_cache(model) else None
    return _fits[model]


def _probe(model: Any) -> Fit | None:
    """The two rows end alike, so what sets their logits apart is what attention has brought."""
    words = model.config.get_text_config().vocab_size
    rows, slots = (np.array([[5, 6, 7, 8, 9], [7, 5, 8, 6, 9]]) % words).tolist(), Slots(model)
    ids = torch.tensor(rows, device=model.device)
    slots.add([row[:-1] for row in rows])
    ours, own = slots.step(ids[:, -1]).float(), model(input_ids=ids, use_cache=False).logits[:, -1].float()
    tolerance = 1e-3 if slots.can_set_apart else 0.25
    agrees = (ours - own).norm() <= tolerance * (own[0] - own[1]).norm()
    return Fit(slots.token_bytes, slots.can_set_apart) if slots.is_faithful and agrees else None


def with_opening(model: Any, prompts: Sequence[Sequence[int]], fit: Fit) -> tuple[Slots, int]:
    """Empty slots for these prompts, and the length of the opening that they hold apart."""
    slots, shared = Slots(model), min(common_length(prompts[0], prompt[:-1]) for prompt in prompts)
    if not fit.can_set_apart or shared < SHORTEST_OPENING or len(prompts) == 1:
        return slots, 0
    slots.set_apart(prompts[0][:shared])
    return slots, shared


def _in_slots(model: Any, writer: _Writer, rows: int | None, fit: Fit) -> Iterator[list[int]]:
    """Yields the rows at work whenever their tokens have been read."""
    prompts, waiting = writer.prompts, writer.waiting()
    slots, shared = with_opening(model, [prompts[number] for number in waiting], fit)
    room = CPU_CACHE if model.device.type == "cpu" else DEVICE_CACHE * free_bytes(model.device)
    numbers: list[int] = []
    while numbers or waiting:
        farthest = max(writer.length(number) + writer.left(number) for number in numbers + waiting[:1]) - shared
        size = max(1, min(rows or SLOTS, int(room / fit.token_bytes / farthest)))
        if (free := size - len(numbers)) > size // 8:  # prompts are read faster in groups
            slots.add([prompts[number][:-1] for number in waiting[:free]])
            numbers, waiting = numbers + waiting[:free], waiting[free:]
        tokens = on_device([(writer.replies[number].tokens or prompts[number])[-1] for number in numbers], model.device)
        for _ in range(min(writer.stride, *map(writer.left, numbers))):
            tokens = writer.step(slots.step(tokens), numbers)
        writer.read()
        yield numbers
        numbers = [numbers[slot] for slot in slots.keep([n for n, number in enumerate(numbers) if writer.left(number)])]


def _in_batches(model: Any, writer: _Writer, rows: int | None, media: Media | None) -> Iterator[list[int]]:
    """A batch ends when its longest row reaches the model's last position. The others then go on in a later one."""
    while waiting := writer.waiting():
        numbers = waiting[: min(rows or ROWS, max(1, PROMPT_TOKENS // writer.length(waiting[0])))]
        given = [on_device([*writer.prompts[n], *writer.replies[n].tokens], model.device) for n in numbers]
        ids = pad_sequence(given, batch_first=True, padding_value=writer.stops[0], padding_side="left")
        mask = pad_sequence(list(map(torch.ones_like, given)), batch_first=True, padding_side="left")
        inputs, steps = media(numbers, ids) if media else {}, min(writer.most, writer.limit - ids.shape[1])
        if model.config.is_encoder_decoder or (not inputs and has_plain_cache(model)):
            _decode(model, ids, mask, inputs.get("encoder_states"), numbers, steps, writer)
        else:
            _decode_by_transformers(model, {"input_ids": ids, "attention_mask": mask} | inputs, numbers, steps, writer)
        writer.read()
        yield numbers


def _decode(
    model: Any, ids: Tensor, mask: Tensor, states: Tensor | None, numbers: list[int], steps: int, writer: _Writer
) -> None:
    """`states` are an encoder's, whose decoder's prompts must be equally long."""
    cache: Any = None
    if states is None:
        cache = DynamicCache(config=model.config)
        cache.layers = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]
    places = (mask.cumsum(1) - 1).clamp(min=0)
    staying = 0.875 if states is None else 0.5  # leaving costs a copy of the cache, so rows leave in groups
    for step in range(1, steps + 1):
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": places, "logits_to_keep": 1}
        if states is not None:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (states,)}
        output = model(**inputs, cache=cache, use_cache=True)
        cache, tokens = output.cache, writer.step(output.logits[:, -1], numbers)
        if step % writer.stride == 0:
            writer.read()
        if not (live := [row for row, number in enumerate(numbers) if writer.left(number)]):
            return
        ids, places, mask = tokens[:, None], places[:, -1:] + 1, torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
        if len(live) <= staying * len(numbers):
            kept = on_device(live, ids.device)
            cache.batch_select_indices(kept)
            ids, places, mask, numbers = ids[kept], places[kept], mask[kept], [numbers[row] for row in live]
            states = None if states is None else states[kept]


def _decode_by_transformers(
    model: Any, inputs: dict[str, Any], numbers: list[int], steps: int, writer: _Writer
) -> None:
    """For recurrent, hybrid and vision-language models, whose state only their own code knows how to carry."""

    def force(_: Tensor, logits: Tensor) -> Tensor:
        tokens = writer.step(logits, numbers)
        writer.read()
        return torch.full_like(logits, -torch.inf).scatter(1, tokens[:, None], 0.0)

    ends = {"eos_token_id": list(writer.stops), "pad_token_id": writer.stops[0]}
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
