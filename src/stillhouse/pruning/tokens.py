"""Ranks a vocabulary by how often the user's text will need each token, and measures what losing tokens costs."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.pruning.predictions import Predictor
from stillhouse.pruning.surgery import token_settings
from stillhouse.pruning.vocabulary import Vocabulary
from stillhouse.tasks import Task

HELD_OUT = 5  # one group of examples in this many shows how often new text needs a token that the rest does not
PRIOR_TOKENS = 2000  # the weight of the estimate beside those held-out counts
TRIED_SHARE = 0.05  # of the tokens are split, to measure what one split costs
USED_SCRIPT, UNUSED_SCRIPT_WEIGHT = 0.01, 0.01  # a script in this share of the tokens counts in full
NATS_PER_SPLIT = 7.0  # where it cannot be measured. SmolLM2-135M-Instruct loses about this on English chats


class TokenRanking:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.vocabulary, self.decode = Vocabulary(tokenizer), tokenizer.backend_tokenizer.decode_batch
        self.rows: int = model.config.get_text_config(decoder=True).vocab_size  # of the embedding
        self.count = max(self.rows, max(self.vocabulary.tokens) + 1)
        self.required = self.vocabulary.required() | (token_settings(model) & self.vocabulary.tokens.keys())
        self.order = self.vocabulary.order(self.required, sorted(self.vocabulary.tokens))
        self.frequencies = np.zeros(self.count)
        self._split_shares = np.zeros(len(self.order) + 1)

    def rank(self, sets: Sequence[Sequence[Example]], log_probs: Sequence[Tensor]) -> None:
        """By the mean of four estimates: counts in the data, the teacher's predictions at temperatures 1 and 2, which
        know the language and the subject, and Zipf's law over the tokenizer's own order."""
        counts = np.zeros((2, self.count))
        totals = [sum(len(example.tokens) for example in examples) for examples in sets]
        for examples, total in zip(sets, totals, strict=True):  # each set counts as much as the smallest
            for example in examples:
                np.add.at(counts[int(example.group % HELD_OUT == 0)], example.tokens, min(totals) / total)
        prior = _shares((np.arange(self.count) + 100.0) ** -1.2)
        prior[[number for number, token in self.vocabulary.tokens.items() if "unused" in token[1:7]]] = 0
        for temperature in (1, 2) if log_probs else ():
            mass = sum((rows / temperature).softmax(-1).sum(0).cpu() for rows in log_probs)
            prior[: self.rows] += _shares(np.asarray(mass, np.float64))
        prior = prior.sum() * _shares(prior * self._script_weights(counts.sum(0)))

        def ranked(seen: np.ndarray) -> tuple[np.ndarray, list[int]]:
            frequencies = _shares(prior + _shares(seen))
            numbers = [number for number in np.argsort(-frequencies).tolist() if number in self.vocabulary.tokens]
            return frequencies, self.vocabulary.order(self.required, numbers)

        frequencies, order = ranked(counts[0])
        needs = _shares((counts[1] + PRIOR_TOKENS * _with_new_share(frequencies, *counts))[order])
        self._split_shares = np.append(needs[::-1].cumsum()[::-1], 0.0)
        self.frequencies, self.order = ranked(counts.sum(0))

    def _script_weights(self, counts: np.ndarray) -> np.ndarray:
        """[tokens] low for a script that the data seldom uses. For Whisper on English, it halves the tokens split."""
        if not counts.any():
            return np.ones(self.count)
        scripts = np.array(list(map(_script, self.decode([[number] for number in range(self.count)]))))
        weights = np.ones(self.count)
        for script in set(scripts.tolist()) - {""}:
            share = counts[scripts == script].sum() / counts.sum()
            weights[scripts == script] = np.clip(share / USED_SCRIPT, UNUSED_SCRIPT_WEIGHT, 1)
        return weights

    def kept(self, size: int) -> list[int]:
        return sorted(self.order[:size])

    def split_share(self, size: int) -> float:
        """The estimated share of tokens in new text that a vocabulary of this size must split."""
        return float(self._split_shares[size])

    def pieces(self, size: int, numbers: Iterable[int]) -> dict[int, list[int]]:
        """The tokens that take the place of each of these in a vocabulary of this size, by their old ids."""
        kept = self.kept(size)
        model = self.vocabulary.cut(kept).model
        return {n: [kept[piece.id] for piece in model.tokenize(self.vocabulary.tokens[n])] for n in numbers}

    def rarest(self, examples: Sequence[Example]) -> tuple[int, dict[int, list[int]]]:
        """A size of vocabulary that splits the rarest of these examples' tokens, and their pieces."""
        places = {number: place for place, number in enumerate(self.order)}
        used = [places[token] for example in examples for token in example.tokens.tolist() if token in places]
        size = max(len(self.required), int(np.quantile(used, 1 - TRIED_SHARE)))
        return size, self.pieces(size, {self.order[place] for place in used if place >= size})

    def damage_per_split(
        self, model: Any, predictor: Predictor, examples: Sequence[Example], batches: Sequence[Batch]
    ) -> float:
        """For an encoder. A rare token is replaced by its first piece alone, so that no position moves."""
        table, pieces = torch.arange(self.count), self.rarest(examples)[1]
        for token, (first, *_) in pieces.items():
            table[token] = first
        share = np.isin(np.concatenate([example.tokens for example in examples]), list(pieces)).mean()
        if not share:
            return NATS_PER_SPLIT
        table = table.to(model.device)
        split = [replace(one, inputs=one.inputs | {"input_ids": table[one.inputs["input_ids"]]}) for one in batches]
        predict = partial(predictor, model)
        return predictor.damage(map(predict, batches), map(predict, split)) / share

    def nats_per_split(self, task: Task, model: Any, predictor: Predictor, examples: Sequence[Example]) -> float:
        """What a model that writes loses for each target when the rarest tokens arrive in pieces, over their share.

        That share is of all tokens, as `split_share` is. A prompt or an image adds tokens, and no targets.
        """
        size, pieces = self.rarest(examples)
        columns = torch.tensor([token for token in self.kept(size) if token < self.rows], device=model.device)

        def loss(example: Example, columns: Tensor) -> float:
            batch = task.collate([example], None).to(model.device)
            logits = predictor.outputs(model, batch.inputs, batch.positions)[:, columns]
            targets = torch.searchsorted(columns, batch.targets)
            return nn.functional.cross_entropy(logits, targets, reduction="sum").item()

        lost, splits, everything = 0.0, 0, torch.arange(self.rows, device=model.device)
        tried = []
        for example in examples:
            parts = [pieces.get(token, [token]) for token in example.tokens.tolist()]
            tokens = np.concatenate(parts).astype(example.tokens.dtype)
            if len(example.tokens) < len(tokens) <= (task.recipe.data.max_length or 0):
                split = replace(example, tokens=tokens, supervised=example.supervised.repeat(list(map(len, parts))))
                lost += loss(split, columns) - loss(example, everything)
                splits += sum(len(part) > 1 for part in parts)
                tried.append(example)
        if not splits:
            return NATS_PER_SPLIT
        lost_per_target = max(lost, 0.0) / sum(int(example.supervised.sum()) for example in tried)
        share = splits / sum(len(example.tokens) for example in tried)
        return lost_per_target / share


def _with_new_share(frequencies: np.ndarray, seen: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Gives the tokens that were not seen at most their share of the held-out rows, as in Good-Turing smoothing.

    A narrow subject needs few new words, and an image's tokens none. The estimate alone expects general text.
    """
    is_new = seen == 0
    share = min(frequencies[is_new].sum(), (held_out[is_new].sum() + 1) / (held_out.sum() + 1))
    return share * _shares(frequencies * is_new) + (1 - share) * _shares(frequencies * ~is_new)


def _script(text: str) -> str:
    """Such as CYRILLIC, or LATIN for a letter with an accent. Empty for ASCII and punctuation."""
    letters = [one for one in text if not one.isascii() and (one.isalpha() or one == "\N{REPLACEMENT CHARACTER}")]
    return unicodedata.name(letters[0], "").partition(" ")[0] if letters else ""


def _shares(values: np.ndarray) -> np.ndarray:
    return values / (values.sum() or 1)
