"""The features of the student's frozen encoder or vision tower: from the cache, or computed and then stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from stillhouse.batch import Batch, moved
from stillhouse.caching.store import Entry, Shelf, digest
from stillhouse.data.example import Example
from stillhouse.engines import Engine
from stillhouse.tasks.frozen_encoder import FrozenEncoder


@dataclass
class Features:
    encoder: FrozenEncoder
    model: Any
    engine: Engine
    shelf: Shelf | None  # without one, features are still computed once for both the student and the teacher

    def keys(self, example: Example) -> list[str]:
        return [digest(piece) for piece in self.encoder.pieces(example)]

    def known(self, examples: Sequence[Example]) -> list[Entry] | None:
        found = [self.shelf and self.shelf.get(key) for example in examples for key in self.keys(example)]
        return [moved(entry, self.engine.world.device) for entry in found] if all(found) else None

    def prepare(self, batch: Batch) -> None:
        """Decodes what `attach` will need. It touches no model, so another thread may do it."""
        keys = [key for example in batch.examples for key in self.keys(example)]
        self._decode(batch, [key for key in keys if not (self.shelf and self.shelf.has(key))])

    def attach(self, batch: Batch) -> Batch:
        """A bare batch, on the device and with the features of its media."""
        device = self.engine.world.device
        keys = [key for example in batch.examples for key in self.keys(example)]
        found = {key: self.shelf.get(key) if self.shelf else None for key in dict.fromkeys(keys)}
        missing = [key for key, entry in found.items() if entry is None]
        if self.engine.any_rank(bool(missing)):
            self._decode(batch, wanted := missing or keys[:1])
            decoded = [moved(batch.decoded.pop(key), device) for key in wanted]
            made = dict(zip(missing, self.engine.infer(self.encoder.run, self.model, decoded), strict=False))
            if self.shelf and len(batch.targets):  # an emptied batch repeats an example that another pass owns
                self.shelf.put(made)
            found |= made
        batch = batch.to(device)
        return replace(batch, inputs=batch.inputs | self.encoder.inputs([moved(found[key], device) for key in keys]))

    def _decode(self, batch: Batch, keys: Sequence[str]) -> None:
        for example in batch.examples:
            own = self.keys(example)
            if wanted := [key for key in dict.fromkeys(own) if key in keys and key not in batch.decoded]:
                batch.decoded.update(
                    zip(wanted, self.encoder.decode(example, list(map(own.index, wanted))), strict=True)
                )


def why_not_frozen(module: nn.Module) -> str | None:
    if any(weight.requires_grad for weight in module.parameters()):
        return "it trains"
    for part in module.modules():
        rates = [value for name, value in vars(part).items() if "drop" in name and isinstance(value, float)]
        if any(rates) or (isinstance(part, nn.Dropout) and part.p):
            return "it has dropout"
        if getattr(part, "track_running_stats", False):
            return "its batch statistics change"
    return None
