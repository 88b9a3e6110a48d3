"""Measures on a few examples how far a pruned model's predictions are from the teacher's."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.pruning.predictions import Predictor
from stillhouse.pruning.stack import Stack, Unprunable, replaced, states_of, with_states
from stillhouse.pruning.surgery import keep_layers

ENCODER = -1  # in place of a layer's number: what runs before the stack


class Trial:
    """Each batch is one example, so there is no padding. What a cut cannot have changed is not computed again."""

    def __init__(self, stack: Stack, batches: Sequence[Batch], predictor: Predictor) -> None:
        self.stack, self.batches, self.predictor = stack, batches, predictor
        self.dropped: set[int] = set()  # the layers that are gone for good
        self._outputs: dict[tuple[int, int], tuple[set[int], Any]] = {}  # by batch and layer, with the skips before it
        self.reference = list(self.without(set()))

    def first(self, count: int) -> "Trial":
        """The same trial on fewer examples."""
        fewer = copy.copy(self)
        fewer.batches, fewer.reference, fewer.dropped = self.batches[:count], self.reference[:count], set()
        return fewer

    def without(self, skipped: set[int]) -> Iterator[Tensor]:
        """Each batch's predictions without those layers."""
        modules = dict(enumerate(self.stack.layers)) | ({ENCODER: self.stack.before} if self.stack.before else {})
        return self._run(self.stack.model, modules, skipped)

    def of(self, model: Any) -> Iterator[Tensor]:
        """Each batch's predictions by a model that differs from the teacher in this stack alone."""
        before = Stack(model, self.stack.part).before
        return self._run(model, {ENCODER: before} if before else {}, set())

    def damage(self, predictions: Iterator[Tensor]) -> float:
        return self.predictor.damage(self.reference, predictions)

    def can_drop(self, dropped: set[int]) -> bool:
        """A layer may act by its number in a way that no setting records. Then it cannot move."""
        kept = [layer for layer in range(len(self.stack.layers)) if layer not in dropped]
        try:
            student = keep_layers(self.stack, kept)
            self.predictor.require_same(next(self.without(dropped)), lambda: next(self.of(student)))
        except (Unprunable, KeyError):  # a KeyError where a later layer reads what a skipped one leaves for it
            return False
        return True

    def forget(self) -> None:
        """The next run calls every layer that stays."""
        self._outputs = {key: entry for key, entry in self._outputs.items() if key[1] == ENCODER} | {
            key: ({ENCODER}, entry[1]) for key, entry in self._outputs.items() if key[1] != ENCODER
        }

    def _run(self, model: Any, modules: dict[int, Any], skipped: set[int]) -> Iterator[Tensor]:
        for index, batch in enumerate(self.batches):
            with ExitStack() as held:
                for number, module in modules.items():
                    forward = partial(self._forward, (index, number), skipped, module.forward)
                    held.enter_context(replaced(module, forward))
                found = self.predictor(model, batch)
            yield found

    def _forward(
        self, key: tuple[int, int], skipped: set[int], forward: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        number = key[1]
        earlier = {layer for layer in skipped if layer < number}
        output: Any
        skips, output = self._outputs.get(key, (None, ()))
        if number in skipped:
            return with_states(output, arguments[0] if arguments else options["hidden_states"])
        if skips != earlier or options.get("shared_kv_states") is not None:
            output = forward(*arguments, **options)
            if earlier <= self.dropped:
                self._outputs[key] = earlier, output
        # Some models change what a module gave them in place.
        return copy.copy(output) if number == ENCODER else with_states(output, states_of(output).clone())


def silenced(kept: Tensor, _: Any, arguments: tuple[Tensor, ...]) -> Tensor:
    """A hook that sets a linear map's inputs to zero, but for those `kept`."""
    inputs, kept = arguments[0], kept.to(arguments[0].device)
    return torch.zeros_like(inputs).index_copy(-1, kept, inputs[..., kept])
