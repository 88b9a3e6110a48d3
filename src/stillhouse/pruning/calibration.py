"""The examples that a teacher is pruned on: some to fit on, and a few others to measure damage on."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.pruning.examples import length, rows_per_example
from stillhouse.pruning.predictions import Predictor, fitted
from stillhouse.pruning.sensitivity import neuron_weights
from stillhouse.pruning.stack import Stack, states_of
from stillhouse.pruning.stream import EncoderOutputs, Inputs, Stream
from stillhouse.pruning.survey import Survey
from stillhouse.pruning.tokens import TokenRanking
from stillhouse.pruning.trial import Trial
from stillhouse.tasks import Task

NEXT_TOKEN_TASKS = ("text", "speech", "vision")
STACKED_TOKENS = 1024
WEIGHED_TOKENS, WEIGHED_EXAMPLES = 16384, 32  # at least these go through a backward pass, to weigh the neurons


class Calibration:
    def __init__(self, task: Task, teacher: Any, measured: Sequence[Example], fitted_on: Sequence[Example]) -> None:
        self.task, self.teacher, self.measured, self.fitted_on = task, teacher, measured, fitted_on
        self.batches = [batch.to(teacher.device) for batch in self._collated(measured)]
        self.predictor = Predictor(task, teacher, self.batches[0])
        self.surveys: dict[str | None, Survey] = {}
        self._trials: dict[str | None, Trial] = {}
        self._reference: list[Tensor] = []
        self._inputs: list[Inputs] = []
        self._encoded: EncoderOutputs = {}
        self._neuron_weights: dict[str | None, dict[int, Tensor]] = {}

    def _collated(self, examples: Sequence[Example]) -> list[Batch]:
        size = rows_per_example(self.task)
        return [self.task.collate(examples[start : start + size], None) for start in range(0, len(examples), size)]

    def neuron_weights(self, part: str | None, width: int | None) -> dict[int, Tensor]:
        """By the teacher's layer. Empty unless there is a `width` to prune to; they are the same for any."""
        if width and part not in self._neuron_weights:
            tokens = 0 if part == "vision" else WEIGHED_TOKENS  # an image has many more patches than tokens
            enough = bisect_left(list(accumulate(example.size for example in self.fitted_on)), tokens)
            examples = self.fitted_on[: max(enough + 1, WEIGHED_EXAMPLES)]
            stack = Stack(self.teacher, part)
            maps = stack.projections("ffn_width", width)
            self._neuron_weights[part] = neuron_weights(stack, maps, self._collated(examples), self.predictor)
        return self._neuron_weights.get(part, {})

    def trial(self, part: str | None) -> Trial:
        """One is held at a time, as it remembers every layer's output."""
        if part not in self._trials:
            self._trials = {part: Trial(Stack(self.teacher, part), self.batches, self.predictor)}
            self._reference = self._trials[part].reference
        return self._trials[part]

    def end_trials(self) -> None:
        self._trials = {}

    def reference(self) -> list[Tensor]:
        """The teacher's predictions on the measured examples."""
        if not self._reference:
            self._reference = [self.predictor(self.teacher, batch) for batch in self.batches]
        return self._reference

    def damage_per_split(self, ranking: TokenRanking) -> float:
        """Times the share of tokens that a smaller vocabulary splits, it is that vocabulary's damage."""
        if self.task.name in NEXT_TOKEN_TASKS:
            return ranking.nats_per_split(self.task, self.teacher, self.predictor, self.measured)
        return ranking.damage_per_split(self.teacher, self.predictor, self.measured, self.batches)

    def stream(self, part: str | None, positions: int) -> Stream:
        """The teacher's, over as many examples as give that many positions in this part."""
        stack, inputs = Stack(self.teacher, part), []
        for number, example in enumerate(self.fitted_on):
            if positions <= 0:
                break
            if number == len(self._inputs):
                self._inputs.append(self.task.collate([example], None).inputs)
            if part in ("encoder", "vision"):
                output = Stream(stack, [self._inputs[number]]).run(0)
                if output is None:  # a row without an image
                    continue
                positions -= states_of(output).shape[:-1].numel()
            else:
                positions -= length(self.task, example)
            inputs.append(self._inputs[number])
        if self.task.name not in NEXT_TOKEN_TASKS and all("attention_mask" in one for one in inputs):
            inputs = _stacked(inputs)
        return Stream(stack, inputs, self._encoded)

    def student_stream(self, student: Any, teachers: Stream) -> Stream:
        return Stream(Stack(student, teachers.stack.part), [fitted(inputs, student) for inputs in teachers.inputs])


def _stacked(batches: list[Inputs]) -> list[Inputs]:
    """Short texts of equal length go through a layer together. Padding is left out: it must not be fitted to."""
    if any(getattr(value, "shape", None) != one["attention_mask"].shape for one in batches for value in one.values()):
        return batches
    by_length: dict[int, list[Inputs]] = {}
    for inputs in batches:
        for row, real in enumerate(inputs["attention_mask"].bool()):
            by_length.setdefault(int(real.sum()), []).append({name: one[row, real] for name, one in inputs.items()})
    stacked = []
    for tokens, rows in by_length.items():
        size = max(1, STACKED_TOKENS // tokens)
        for start in range(0, len(rows), size):
            stacked.append({name: torch.stack([row[name] for row in rows[start : start + size]]) for name in rows[0]})
    return stacked
