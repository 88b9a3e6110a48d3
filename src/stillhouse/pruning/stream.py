"""Runs a stack a layer at a time over many examples. Only one layer's outputs are held, on the CPU.

A layer's masks and positions come from the model's own forward pass, in which the earlier layers are replaced by what
the last of them gave. So nothing here depends on a family's arguments.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stillhouse.pruning.stack import Stack, replaced

Inputs = dict[str, Any]
EncoderOutputs = dict[int, list[Any]]  # for each example, what the encoder before the stack gave at each call


class Stop(Exception):
    """Ends a forward pass from a hook."""


def to_device(value: Any, device: torch.device | str) -> Any:
    """Always a copy: some models change in place what a module gave them."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), value)


class Stream:
    def __init__(self, stack: Stack, inputs: Sequence[Inputs], encoded: EncoderOutputs | None = None) -> None:
        self.stack, self.inputs, self.device = stack, inputs, stack.model.device
        self.encoded = {} if encoded is None else encoded
        self.layer = 0  # the next to run
        self._outputs: dict[int, Any] = {}
        self._shared: dict[int, dict[str, Any]] = {}  # what layers leave for later ones, such as Gemma's shared keys

    def run(self, example: int, keep: bool = False) -> Any:
        """Runs the next layer, and returns its output. None if a hook stopped it, or the example does not use it."""
        outputs = []

        def take(_: Any, __: Any, options: dict[str, Any], output: Any) -> None:
            outputs.append(output)
            if keep:
                self._outputs[example] = to_device(output, "cpu")
                mappings = {name: value for name, value in options.items() if isinstance(value, MutableMapping)}
                self._shared[example] = {name: to_device(dict(value), "cpu") for name, value in mappings.items()}
            raise Stop

        layer = self.stack.layers[self.layer]
        with layer.register_forward_hook(take, with_kwargs=True), self.replaying(example) as inputs, suppress(Stop):
            self.stack.model(**inputs)
        return outputs[0] if outputs else None

    def advance(self) -> None:
        for example in range(len(self.inputs)):
            self.run(example, keep=True)
        self.layer += 1

    @contextmanager
    def replaying(self, example: int) -> Iterator[Inputs]:
        """Yields the model's arguments. Meanwhile, what has been computed for the example is not computed again."""
        with ExitStack() as held:
            if (encoder := self.stack.before) is not None:
                calls = count()
                held.enter_context(replaced(encoder, partial(self._encode, example, calls, encoder.forward)))
            if example in self._outputs:
                unused = to_device(self._outputs[example], self.device)
                for layer in self.stack.layers[: self.layer - 1]:
                    held.enter_context(replaced(layer, lambda *_, **__: unused))
                held.enter_context(replaced(self.stack.layers[self.layer - 1], partial(self._replay, example)))
            yield tree_map_only(Tensor, partial(torch.Tensor.to, device=self.device), self.inputs[example])

    def _replay(self, example: int, *_: Any, **options: Any) -> Any:
        for name, entries in self._shared[example].items():
            options[name].update(to_device(entries, self.device))
        return to_device(self._outputs[example], self.device)

    def _encode(
        self, example: int, calls: Iterator[int], forward: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        known, call = self.encoded.setdefault(example, []), next(calls)
        if call == len(known):
            known.append(to_device(forward(*arguments, **options), "cpu"))
        return copy.copy(tree_map_only(Tensor, partial(torch.Tensor.to, device=self.device), known[call]))
