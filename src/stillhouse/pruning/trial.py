"""Runs the teacher as if layers and neurons had been cut, and measures how far its predictions move."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.models.head import HeadHook
from stillhouse.pruning.stack import Cut, Stack

ROWS = 64  # predictions compared per example. Neighbours say much the same, and each costs a row of the vocabulary


def predictions(hook: HeadHook, batch: Batch) -> Tensor:
    """Log-probabilities [rows, vocab] at supervised positions spread over the example."""
    count = len(batch.positions)
    positions = batch.positions[torch.linspace(0, count - 1, min(ROWS, count)).long()]
    hidden, head = hook(batch.inputs)[0][positions], hook.head()
    return head.finish(nn.functional.linear(hidden, head.weight, head.bias)).log_softmax(-1)


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """[rows] forward KL."""
    return (reference.exp() * (reference - other)).sum(-1)


class Trial:
    """Each batch is one example, so there is no padding. What a cut cannot have changed is not computed again."""

    def __init__(self, stack: Stack, batches: Sequence[Batch]) -> None:
        self.stack, self.batches, self.hook = stack, batches, HeadHook(stack.model)
        self.dropped: set[int] = set()  # the layers that are gone for good
        self._skipped: set[int] = set()
        self._batch = 0
        self._outputs: dict[tuple[int, int], tuple[set[int], Any]] = {}  # by batch and layer, with the skips before it
        self.hook.calibrate(batches[0].inputs)
        self.reference = list(self.run(set()))

    def run(self, skipped: set[int]) -> Iterator[Tensor]:
        """Each batch's predictions without those layers."""
        self._skipped = skipped
        modules = dict(enumerate(self.stack.layers)) | ({-1: self.stack.before} if self.stack.before else {})
        for self._batch, batch in enumerate(self.batches):  # noqa: B020
            with ExitStack() as held:
                for number, module in modules.items():
                    held.enter_context(_replaced(module, partial(self._forward, number, module.forward)))
                found = predictions(self.hook, batch)
            yield found

    def distance(self, skipped: set[int]) -> float:
        """The mean KL from the whole model."""
        return torch.cat(list(map(divergence, self.reference, self.run(skipped)))).mean().item()

    def forget(self) -> None:
        """The next run calls every layer that stays."""
        self._outputs = {key: (value[0] if key[1] < 0 else {-1}, value[1]) for key, value in self._outputs.items()}

    def outcome(self, cut: Cut) -> list[Tensor]:
        """The predictions that the student should give."""

        def silence(kept: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            neurons, kept = arguments[0], kept.to(arguments[0].device)
            return torch.zeros_like(neurons).index_copy(-1, kept, neurons[..., kept])

        with ExitStack() as held:
            if cut.neurons:
                self.forget()
                projections = self.stack.projections()
                for layer, kept in cut.neurons.items():
                    held.enter_context(projections[layer].register_forward_pre_hook(partial(silence, kept)))
            return list(self.run(set(range(len(self.stack.layers))) - set(cut.layers)))

    def _forward(self, number: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        earlier = {layer for layer in self._skipped if layer < number}
        output: Any
        skips, output = self._outputs.get((self._batch, number), (None, ()))
        if number in self._skipped:
            return _with_states(output, arguments[0] if arguments else options["hidden_states"])
        if skips != earlier:
            output = forward(*arguments, **options)
            if earlier <= self.dropped:
                self._outputs[self._batch, number] = earlier, output
        # Some models change what a module gave them in place.
        if number < 0:
            return copy.copy(output)
        return _with_states(output, (output if isinstance(output, Tensor) else output[0]).clone())


def _with_states(output: Any, states: Tensor) -> Any:
    """A layer returns its states alone, or first among other things."""
    return states if isinstance(output, Tensor) else (states, *output[1:])


@contextmanager
def _replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
