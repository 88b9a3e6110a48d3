"""The teacher's lesson for each batch: from the cache, or from its body, which is loaded only when it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stillhouse.batch import Batch, moved
from stillhouse.caching.store import Entry, Shelf, digest
from stillhouse.data.example import Example
from stillhouse.engines import Engine, World
from stillhouse.losses.chunked import LazyLogits
from stillhouse.losses.teacher import Teacher, TeacherOutput
from stillhouse.losses.top_k import TopK
from stillhouse.models.head import Head
from stillhouse.tasks import Task


class Lessons:
    engine: Engine

    def __init__(
        self,
        task: Task,
        world: World,
        load: Callable[[], Teacher],
        shelf: Shelf | None,
        packing: str,
        encoders: dict[str, str],
    ) -> None:
        """`packing` names the entry with the outcome of the modality's tests on both models."""
        self.task, self.world, self.load, self.shelf, self.packing = task, world, load, shelf, packing
        self.encoders = encoders  # the digest of the student's frozen tower and, once that is loaded, of the teacher's
        self.body: Teacher | None = None
        self.head: Head | None = None
        head, verdict = (shelf.get("head"), shelf.get(packing)) if shelf else (None, None)
        if all(world.gather(bool(head and verdict))) and head and verdict:
            scale, cap = head["finish"].tolist()
            weight, bias = (moved(head.get(name), world.device) for name in ("weight", "bias"))
            self.head, self.widths = Head(weight, bias, scale, cap or None), head["widths"].tolist()
            for name, passed in zip(task.tested, verdict["passed"].tolist(), strict=True):
                setattr(task, name, getattr(task, name) and passed)
        else:
            self.body = load()
            self.widths = self.body.widths()

    @property
    def shares_encoder(self) -> bool:
        """The teacher takes the student's features for its own."""
        return "model" in self.encoders and self.encoders["model"] == self.encoders.get("teacher")

    def place(self, batch: Batch) -> None:
        """Hands the loaded body to the engine, and measures its head on a batch that has its media."""
        assert self.body
        self.engine.add_teacher(self.body)
        self.engine.infer(self.body.hook.calibrate, self.body.inputs(batch), teacher=True)

    def remember(self) -> None:
        """Once the body has passed the modality's tests, stores what a later run needs in its place."""
        if self.shelf and self.body:
            head = self.head = self.engine.infer(self.body.hook.head, teacher=True)
            entry = {"weight": head.weight, "widths": torch.tensor(self.widths, dtype=torch.long)}
            entry["finish"] = torch.tensor([head.scale, head.cap or 0], dtype=torch.float64)
            entries = {"head": entry | ({} if head.bias is None else {"bias": head.bias})}
            entries[self.packing] = {
                "passed": torch.tensor([getattr(self.task, name) for name in self.task.tested]).bool()
            }
            for key, value in entries.items():
                if not self.shelf.has(key):
                    self.shelf.put({key: value})

    def key(self, example: Example, training: bool) -> str | None:
        """None for what the student has just written, which will not come again."""
        loss = self.task.recipe.loss
        form = [loss.top_k, loss.temperature] if training and loss.top_k else None
        content = [example.tokens.tobytes().hex(), example.supervised.tobytes().hex(), example.details, form]
        return None if "sampled" in example.details else digest(content)

    def lacks(self, examples: Sequence[Example], training: bool) -> bool:
        keys = (self.key(example, training) for example in examples)
        return not all(self.shelf and key and self.shelf.has(key) for key in keys)

    def __call__(self, batch: Batch, training: bool, attach: Callable[[Batch], Batch]) -> TeacherOutput:
        """`batch` is on the device. `attach` gives a bare batch the student's features."""
        if not self.shelf:
            return self._teach(batch, range(len(batch.examples)), training, attach)
        keys = [self.key(example, training) for example in batch.examples] if len(batch.targets) else []
        found = [self.shelf.get(key) if key else None for key in keys]
        # Samples get a pass of their own, so that they round alike whether or not the other rows were cached.
        for keyed in (True, False) if self.task.recipe.loss.on_policy else (True,):
            missing = [number for number, entry in enumerate(found) if entry is None and bool(keys[number]) == keyed]
            if self.engine.any_rank(bool(missing)):
                teacher_output = self._teach(batch, missing or [0], training, attach)
                for number, entry in zip(missing, _split(teacher_output, batch, missing), strict=True):
                    found[number] = entry
                self.shelf.put({key: found[number] or {} for number in missing if (key := keys[number])})
        return self._joined([moved(entry, self.world.device) for entry in found])

    def _teach(
        self, batch: Batch, numbers: Sequence[int], training: bool, attach: Callable[[Batch], Batch]
    ) -> TeacherOutput:
        examples = [batch.examples[number] for number in numbers]
        if self.body is None:
            with torch.random.fork_rng(devices=[]):
                self.body = self.load()
            self.place(self.task.collate(examples[:1], None).to(self.world.device))
            self.head = self.engine.infer(self.body.hook.head, teacher=True)
        whole = len(examples) == len(batch.examples)
        if self.shares_encoder and self.task.frozen_encoder:
            # Every rank must attach or none, where the tower is sharded.
            if self.engine.any_rank(not whole):
                batch = attach(replace(self.task.frozen_encoder.collate_without_media(examples), examples=examples))
        elif batch.bare or not whole:
            own = batch.decoded.pop("teacher", None)
            own = own if own and whole else self.task.collate(examples, None)
            batch = (own if len(batch.targets) else own.without_targets()).to(self.world.device)
        loss = self.task.recipe.loss
        return self.engine.infer(
            self.body.teach, batch, loss.top_k if training else None, loss.temperature, teacher=True
        )

    def _joined(self, entries: list[Entry]) -> TeacherOutput:
        assert self.head

        def joined(name: str, width: int) -> Tensor:
            assert self.head
            return torch.cat([entry[name] for entry in entries]) if entries else self.head.weight.new_zeros(0, width)

        states = [joined(f"states.{number}", width) for number, width in enumerate(self.widths)]
        if entries and "columns" in entries[0]:
            return TeacherOutput(TopK(joined("columns", 0), joined("log_p", 0)), states)
        return TeacherOutput(LazyLogits(joined("hidden", self.head.weight.shape[1]), self.head), states)


def _split(teacher_output: TeacherOutput, batch: Batch, numbers: list[int]) -> list[Entry]:
    """The lesson on these examples of the batch, as an entry for each."""
    if not numbers:
        return []
    assert teacher_output.rows and batch.lengths
    rows, lengths = zip(*(batch.lengths[number] for number in numbers), strict=True)
    tensors = (
        {"hidden": teacher_output.rows.hidden}
        if isinstance(teacher_output.rows, LazyLogits)
        else vars(teacher_output.rows)
    )
    parts = {name: tensor.split(rows) for name, tensor in tensors.items()}
    parts |= {f"states.{number}": state.split(lengths) for number, state in enumerate(teacher_output.states)}
    return [{name: pieces[place] for name, pieces in parts.items()} for place in range(len(numbers))]
