"""Prunes a stack's neurons and heads a layer at a time, and refits what stays to the teacher's hidden states.

Two streams go through the layers: the teacher's, and that of the student as pruned so far. A map's inputs come from
the student's, and its target is whatever takes the student's residual stream to the teacher's. So each refit also
repairs earlier damage, and takes in the work of the dropped layers that follow it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.pruning.least_squares import LeastSquares, row_weights
from stillhouse.pruning.residuals import Writer, find_writers
from stillhouse.pruning.shape import Shape
from stillhouse.pruning.stack import Conv1D, Stack, columns, replaced
from stillhouse.pruning.stream import Stop, Stream

Kept = dict[str, dict[int, Tensor]]  # by axis and layer, the neurons or heads that stay


@dataclass
class Narrowing:
    """A linear map that loses some of its inputs."""

    axis: str
    size: int  # the new value of the axis's setting
    inputs: int  # how many of the map's inputs stay
    neuron_weights: Tensor | None = None  # see sensitivity.py

    def choose(self, problem: LeastSquares, shape: Shape) -> tuple[Tensor, Tensor]:
        """The neurons or heads that stay, and their inputs."""
        if self.axis == "ffn_width":
            neurons = problem.choose(self.inputs, factors=self.neuron_weights)
            return neurons, neurons
        heads, groups = shape.sizes["heads"], shape.kv_heads_for(self.size)
        inputs = torch.arange(problem.width).view(heads, -1)
        if groups < shape.kv_heads:
            chosen = problem.choose(groups, span=problem.width // shape.kv_heads)
            kept = torch.arange(heads).view(shape.kv_heads, -1)[chosen].flatten()
        else:
            kept = problem.choose(self.size, span=inputs.shape[1], sets=groups)
        return kept, inputs[kept].flatten()


def narrowings(
    stack: Stack, sizes: Sequence[tuple[str, int]], neuron_weights: dict[int, Tensor]
) -> list[dict[str, list[Narrowing]]]:
    """For each layer, by the name of the map, what these sizes of axes ask of it."""
    found: list[dict[str, list[Narrowing]]] = [{} for _ in stack.layers]
    for axis, size in sizes:
        for number, projections in enumerate(stack.projections(axis, size)):
            for name, inputs in projections.items():
                found[number].setdefault(name, []).append(Narrowing(axis, size, inputs, neuron_weights.get(number)))
    return found


def refit(
    teacher: Stream,
    student: Stream,
    layers: list[int],
    sizes: dict[str, int],
    neuron_weights: dict[int, Tensor],
    every_writer: bool,
    done: Callable[[], None],
) -> Kept:
    """Changes the student's weights; those of pruned inputs become zero. `layers` are the teacher's that it has.

    Each layer's last writer is refitted, and those that lose inputs. With `every_writer`, so are the others.
    """
    kept: Kept = {axis: {} for axis in sizes}
    renumbered = {layers.index(layer): weights for layer, weights in neuron_weights.items() if layer in layers}
    wanted = narrowings(student.stack, list(sizes.items()), renumbered)
    for number, following in enumerate([*layers[1:], len(teacher.stack.layers)]):
        layer = student.stack.layers[number]
        writers = find_writers(student, 0, wanted[number])
        writers = [one for one in writers if every_writer or one is writers[-1] or one.name in wanted[number]]
        targets = {one.name: values for one, values in zip(writers, _advance(teacher, writers), strict=True)}
        while teacher.layer < following:
            # Only a sum that is the layer's own output can stand in for the dropped layers.
            folding = [one for one in writers[-1:] if one.place == ""]
            targets |= {one.name: values for one, values in zip(folding, _advance(teacher, folding), strict=True)}
        for writer in writers:
            problem = _collect(student, writer, targets.pop(writer.name))
            inputs = None
            for narrowing in wanted[number].get(writer.name, []):
                kept[narrowing.axis][number], inputs = narrowing.choose(problem, student.stack.shape)
            set_weights(layer.get_submodule(writer.name), *problem.solve(inputs))
            del problem  # 0.7 GB at a width of 8,192
        student.advance()
        done()
    return kept


def set_weights(module: Any, weight: Tensor, bias: Tensor | None) -> None:
    """New tensors: the old ones may be the teacher's too."""
    module.weight.data = (weight.T if isinstance(module, Conv1D) else weight).to(module.weight).contiguous()
    if bias is not None:
        module.bias.data = bias.to(module.bias)


def _advance(stream: Stream, writers: list[Writer]) -> list[list[Tensor]]:
    """Runs the stream's next layer. For each writer, returns its sum on each example."""
    sums: list[list[Tensor]] = [[] for _ in writers]

    def take(own: list[Tensor], values: Tensor) -> None:
        own.append(values.to("cpu", copy=True))

    with ExitStack() as held:
        for writer, own in zip(writers, sums, strict=True):
            held.enter_context(writer.watch(stream.stack.layers[stream.layer], partial(take, own)))
        stream.advance()
    return sums


def _collect(student: Stream, writer: Writer, targets: list[Tensor]) -> LeastSquares:
    """Runs the layer with the map's output at zero, so that its sum is all that the map need not give."""
    layer = student.stack.layers[student.layer]
    module: nn.Module = layer.get_submodule(writer.name)
    problem, inputs = LeastSquares(columns(module), module.bias), []  # type: ignore[arg-type]

    def silent(values: Tensor) -> Tensor:
        inputs.append(values)
        return values.new_zeros(*values.shape[:-1], len(columns(module)))

    def add(target: Tensor, rest: Tensor) -> None:
        # A student with a shorter window has only the teacher's first positions.
        target = target[..., : rest.shape[-2], :].to(rest.device).flatten(0, -2).float()
        missing = (target - rest.flatten(0, -2)) / writer.scale
        problem.add(inputs.pop().flatten(0, -2), missing, row_weights(target))
        raise Stop

    with replaced(module, silent):
        for example, target in enumerate(targets):
            with writer.watch(layer, partial(add, target)):
                student.run(example)
    return problem
