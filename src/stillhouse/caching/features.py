"""The features of the student's frozen encoder: from the cache, or computed and then stored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch, moved
from stillhouse.caching.digests import module_digest
from stillhouse.caching.store import HEADER_BYTES, Entry, Shelf, digest
from stillhouse.data.example import Example
from stillhouse.engines import Engine
from stillhouse.models.dropout import dropout_rates
from stillhouse.models.loading import ModelSource
from stillhouse.tasks.base import same_but_for_rounding
from stillhouse.tasks.frozen_encoder import FrozenEncoder


@dataclass
class Features:
    encoder: FrozenEncoder
    model: Any
    engine: Engine
    digest: str  # see `encoder_digest`
    shelf: Shelf | None = None  # without one, features are still computed once for both the student and the teacher
    piece_bytes: int = 0
    fixed_bytes: int = 0

    def keys(self, example: Example) -> list[str]:
        return [digest(piece) for piece in self.encoder.pieces(example)]

    def known(self, examples: Sequence[Example]) -> list[Entry] | None:
        found = [self.shelf and self.shelf.get(key) for example in examples for key in self.keys(example)]
        return [moved(entry, self.engine.world.device) for entry in found] if all(found) else None

    def prefetch(self, batch: Batch) -> None:
        """Decodes what `attach` will need. It touches no model, so another thread may do it."""
        keys = [key for example in batch.examples for key in self.keys(example)]
        self._decode(batch, [key for key in keys if not (self.shelf and self.shelf.has(key))])

    def attach(self, batch: Batch) -> Batch:
        """A batch without media, on the device and with the features of its media."""
        device = self.engine.world.device
        keys = [key for example in batch.examples for key in self.keys(example)]
        found = {key: self.shelf.get(key) if self.shelf else None for key in dict.fromkeys(keys)}
        missing = [key for key, entry in found.items() if entry is None]
        if self.engine.any_rank(bool(missing)):
            self._decode(batch, wanted := missing or keys[:1])
            decoded = [moved(batch.decoded.pop(key), device) for key in wanted]
            made = dict(zip(missing, self.engine.infer(self.encoder.run, self.model, decoded), strict=False))
            if self.shelf and len(batch.targets):  # a batch without targets repeats another's example
                self.shelf.put(made)
            found |= made
        batch = batch.to(device)
        return replace(batch, inputs=batch.inputs | self.encoder.inputs([moved(found[key], device) for key in keys]))

    def has(self, example: Example, training: bool) -> bool:
        return self.shelf is not None and all(map(self.shelf.has, self.keys(example)))

    def bytes_for(self, examples: Sequence[Example], training: bool) -> int:
        return len({key for example in examples for key in self.keys(example)}) * self.piece_bytes

    def same_as_plain(self, example: Example, plain: Tensor, read: Callable[[Batch], Tensor]) -> bool:
        """Whether `read` gives the `plain` rows from features too. A model ignores arguments that it does not know."""
        encoder, world = self.encoder, self.engine.world
        pieces = range(len(encoder.pieces(example)))
        decoded = [moved(inputs, world.device) for inputs in encoder.decode(example, pieces)]
        batch = encoder.collate_without_media([example]).to(world.device)
        try:
            made = self.engine.infer(encoder.run, self.model, decoded)
            blank = [entry | {"states": torch.zeros_like(entry["states"])} for entry in made]
            ours = read(replace(batch, inputs=batch.inputs | encoder.inputs(made)))
            control = read(replace(batch, inputs=batch.inputs | encoder.inputs(blank)))
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # it lays its features out otherwise
            return False
        self.piece_bytes = HEADER_BYTES + sum(tensor.nbytes for tensor in made[0].values()) if made else 0
        return all(world.gather(same_but_for_rounding(ours, plain, control, self.engine.recipe.engine.precision)))

    def _decode(self, batch: Batch, keys: Sequence[str]) -> None:
        for example in batch.examples:
            own = self.keys(example)
            if wanted := [key for key in dict.fromkeys(own) if key in keys and key not in batch.decoded]:
                batch.decoded.update(
                    zip(wanted, self.encoder.decode(example, list(map(own.index, wanted))), strict=True)
                )


def encoder_digest(encoder: FrozenEncoder, source: ModelSource, model: Any, dtype: torch.dtype) -> str:
    """Two models with the same have the same features. Take it before an engine shards the model."""
    return digest([module_digest(encoder.module(model), dtype), encoder.settings(source), dtype])


def why_not_frozen(module: nn.Module) -> str | None:
    if any(weight.requires_grad for weight in module.parameters()):
        return "it trains"
    if dropout_rates(module):
        return "it has dropout"
    for part in module.modules():
        if getattr(part, "track_running_stats", False):
            return "its batch statistics change"
    return None
