"""The teacher's lesson for each batch: from the cache, or from its body, which is loaded only when it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.batch import Batch, moved
from stillhouse.caching.store import Entry, Shelf, digest
from stillhouse.data.example import Example
from stillhouse.engines import Engine, World
from stillhouse.losses.chunked import Rows
from stillhouse.losses.teacher import Lesson, Teacher
from stillhouse.losses.top_k import Top
from stillhouse.models.head import Head
from stillhouse.tasks import Modality


class Lessons:
    engine: Engine

    def __init__(
        self,
        modality: Modality,
        world: World,
        load: Callable[[], Teacher],
        shelf: Shelf | None,
        packing: str,
        towers: dict[str, str],
    ) -> None:
        """`packing` names the entry with the outcome of the modality's tests on both models."""
        self.modality, self.world, self.load, self.shelf, self.packing = modality, world, load, shelf, packing
        self.towers = towers  # the digest of the student's frozen tower and, once that is loaded, of the teacher's
        self.body: Teacher | None = None
        self.head: Head | None = None
        head, verdict = (shelf.get("head"), shelf.get(packing)) if shelf else (None, None)
        if all(world.gather(bool(head and verdict))) and head and verdict:
            scale, cap = head["finish"].tolist()
            weight, bias = (moved(head.get(name), world.device) for name in ("weight", "bias"))
            self.head, self.widths = Head(weight, bias, scale, cap or None), head["widths"].tolist()
            for name, passed in zip(modality.tested, verdict["passed"].tolist(), strict=True):
                setattr(modality, name, getattr(modality, name) and passed)
        else:
            self.body = load()
            self.widths = self.body.widths()

    @property
    def shares_tower(self) -> bool:
        """The teacher takes the student's features for its own."""
        return "model" in self.towers and self.towers["model"] == self.towers.get("teacher")

    def place(self, batch: Batch) -> None:
        """Hands the loaded body to the engine, and measures its head on a batch that has its media."""
        assert self.body
        self.engine.add_teacher(self.body)
        self.engine.infer(self.body.tap.calibrate, self.body.inputs(batch), teacher=True)

    def remember(self) -> None:
        """Once the body has passed the modality's tests, stores what a later run needs in its place."""
        if self.shelf and self.body:
            head = self.head = self.engine.infer(self.body.tap.head, teacher=True)
            entry = {"weight": head.weight, "widths": torch.tensor(self.widths, dtype=torch.long)}
            entry["finish"] = torch.tensor([head.scale, head.cap or 0], dtype=torch.float64)
            entries = {"head": entry | ({} if head.bias is None else {"bias": head.bias})}
            entries[self.packing] = {
                "passed": torch.tensor([getattr(self.modality, name) for name in self.modality.tested]).bool()
            }
            for key, value in entries.items():
                if not self.shelf.has(key):
                    self.shelf.put({key: value})

    def key(self, example: Example, training: bool) -> str | None:
        """None for what the student has just written, which will not come again."""
        loss = self.modality.recipe.loss
        form = [loss.top_k, loss.temperature] if training and loss.top_k else None
        content = [example.tokens.tobytes().hex(), example.supervised.tobytes().hex(), example.details, form]
        return None if "sampled" in example.details else digest(content)

    def lacks(self, examples: Sequence[Example], training: bool) -> bool:
        keys = (self.key(example, training) for example in examples)
        return not all(self.shelf and key and self.shelf.has(key) for key in keys)

    def __call__(self, batch: Batch, training: bool, attach: Callable[[Batch], Batch]) -> Lesson:
        """`batch` is on the device. `attach` gives a bare batch the student's features."""
        if not self.shelf:
            return self._teach(batch, range(len(batch.examples)), training, attach)
        keys = [self.key(example, training) for example in batch.examples] if len(batch.targets) else []
        found = [self.shelf.get(key) if key else None for key in keys]
        # Samples get a pass of their own, so that they round alike whether or not the other rows were cached.
        for keyed in (True, False) if self.modality.recipe.loss.on_policy else (True,):
            missing = [number for number, entry in enumerate(found) if entry is None and bool(keys[number]) == keyed]
            if self.engine.any_rank(bool(missing)):
                lesson = self._teach(batch, missing or [0], training, attach)
                for number, entry in zip(missing, _split(lesson, batch, missing), strict=True):
                    found[number] = entry
                self.shelf.put({key: found[number] or {} for number in missing if (key := keys[number])})
        return self._joined([moved(entry, self.world.device) for entry in found])

    def _teach(self, batch: Batch, numbers: Sequence[int], training: bool, attach: Callable[[Batch], Batch]) -> Lesson:
        examples = [batch.examples[number] for number in numbers]
        if self.body is None:
            with torch.random.fork_rng(devices=[]):
                self.body = self.load()
            self.place(self.modality.collate(examples[:1], None).to(self.world.device))
            self.head = self.engine.infer(self.body.tap.head, teacher=True)
        whole = len(examples) == len(batch.examples)
        if self.shares_tower and self.modality.tower:
            # Every rank must attach or none, where the tower is sharded.
            if self.engine.any_rank(not whole):
                batch = attach(replace(self.modality.tower.bare(examples), examples=examples))
        elif batch.bare or not whole:
            own = batch.decoded.pop("teacher", None)
            own = own if own and whole else self.modality.collate(examples, None)
            batch = (own if len(batch.targets) else own.emptied()).to(self.world.device)
        loss = self.modality.recipe.loss
        return self.engine.infer(
            self.body.teach, batch, loss.top_k if training else None, loss.temperature, teacher=True
        )

    def _joined(self, entries: list[Entry]) -> Lesson:
        assert self.head

        def joined(name: str, width: int) -> Tensor:
            assert self.head
            return torch.cat([entry[name] for entry in entries]) if entries else self.head.weight.new_zeros(0, width)

        states = [joined(f"states.{number}", width) for number, width in enumerate(self.widths)]
        if entries and "columns" in entries[0]:
            return Lesson(Top(joined("columns", 0), joined("log_p", 0)), states)
        return Lesson(Rows(joined("hidden", self.head.weight.shape[1]), self.head), states)


def _split(lesson: Lesson, batch: Batch, numbers: list[int]) -> list[Entry]:
    """The lesson on these examples of the batch, as an entry for each."""
    if not numbers:
        return []
    assert lesson.rows and batch.extents
    rows, extents = zip(*(batch.extents[number] for number in numbers), strict=True)
    tensors = {"hidden": lesson.rows.hidden} if isinstance(lesson.rows, Rows) else vars(lesson.rows)
    parts = {name: tensor.split(rows) for name, tensor in tensors.items()}
    parts |= {f"states.{number}": state.split(extents) for number, state in enumerate(lesson.states)}
    return [{name: pieces[place] for name, pieces in parts.items()} for place in range(len(numbers))]
