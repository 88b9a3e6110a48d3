"""The vision tower's features of the last few frames, in memory. Overlapping windows then share the tower's work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import moved
from stillhouse.data.example import Example
from stillhouse.tasks.base import same_but_for_rounding
from stillhouse.tasks.frozen_encoder import Tensors
from stillhouse.tasks.vision.encoding import pictures_of
from stillhouse.tasks.vision.frozen_encoder import VisionTower

FRAMES = 64


class RecentFeatures:
    def __init__(self, tower: VisionTower, model: Any) -> None:
        self.tower, self.model = tower, model
        self.entries: dict[str, Tensors] = {}  # the least recently used first
        self.is_taken: bool | None = None  # whether the model takes features in place of pixels, once that is tested

    def known(self, examples: Sequence[Example]) -> list[Tensors] | None:
        if self.is_taken is None:
            self.is_taken = self._same_as_plain(examples[0])
        return [entry for example in examples for entry in self._of(example)] if self.is_taken else None

    def _of(self, example: Example) -> list[Tensors]:
        found = []
        for number, key in enumerate(map(str, self.tower.pieces(example))):
            if (entry := self.entries.pop(key, None)) is None:
                decoded = moved(self.tower.decode(example, [number])[0], self.model.device)
                (entry,) = self.tower.run(self.model, [decoded])
            self.entries[key] = entry
            found.append(entry)
        self.entries = dict(list(self.entries.items())[-FRAMES:])
        return found

    def _same_as_plain(self, example: Example) -> bool:
        """A model ignores arguments that it does not know, and some need more of the tower than its last layer."""
        text = self.tower.collate_without_media([example]).inputs

        def logits(media: dict[str, Any]) -> Tensor:
            return self.model(**moved(text | media, self.model.device), logits_to_keep=1).logits

        plain = logits(self.tower.processor.pixels(pictures_of(example)))
        try:
            made = self._of(example)
            blank = [entry | {"states": torch.zeros_like(entry["states"])} for entry in made]
            ours, control = logits(self.tower.inputs(made)), logits(self.tower.inputs(blank))
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError):  # it lays its features out otherwise
            return False
        return same_but_for_rounding(ours, plain, control, "fp32" if self.model.dtype == torch.float32 else "bf16")
