"""One pass over the teacher that prepares trial cuts: each narrowing by itself, refitted to the layer's own output."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.pruning.least_squares import LeastSquares, row_weights
from stillhouse.pruning.refit import narrowings, set_weights
from stillhouse.pruning.stack import Stack, Unprunable, columns, states_of
from stillhouse.pruning.stream import Stream
from stillhouse.pruning.surgery import shallow_copy
from stillhouse.terminal import progress


@dataclass
class TrialCut:
    """Several are held at once, each with a fifth of a model's weights, so those are in 16 bits and on the CPU."""

    kept: dict[int, Tensor] = field(default_factory=dict)
    maps: dict[str, tuple[Tensor, Tensor | None]] = field(default_factory=dict)  # by name, the weight and the bias

    def add(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        self.maps[name] = weight.to("cpu", torch.bfloat16), bias

    def into_model(self, teacher: Any) -> Any:
        """A copy of the teacher, with zeros for the weights of what is pruned. It takes over the maps."""
        model = shallow_copy(teacher)
        while self.maps:
            name, weights = self.maps.popitem()
            set_weights(model.get_submodule(name), *weights)
        return model


@dataclass
class Survey:
    cuts: dict[tuple[str, int], TrialCut]  # by axis and size
    routing: dict[int, Tensor]  # for each layer with experts, the router's weight on each, summed over positions

    def experts(self, stack: Stack, count: int) -> dict[int, Tensor]:
        """The experts that the router uses most."""
        if not self.routing or getattr(stack.model.config.get_text_config(), "n_group", None) not in (None, 1):
            raise Unprunable(stack.model.config, "its router does not choose freely among one list of experts")
        return {layer: mass.topk(count).indices.sort().values.cpu() for layer, mass in self.routing.items()}


def survey(stream: Stream, sizes: Sequence[tuple[str, int]], neuron_weights: dict[int, Tensor]) -> Survey:
    stack = stream.stack
    found = Survey({size: TrialCut() for size in sizes}, {})
    with progress(f"Surveying {stack.shape.describe()}", len(stack.layers)) as advance:
        for number, wanted in enumerate(narrowings(stack, sizes, neuron_weights)):
            problems = _observe(stream, list(wanted), found.routing)
            while problems:
                name, problem = problems.popitem()
                for narrowing in wanted[name]:
                    cut = found.cuts[narrowing.axis, narrowing.size]
                    cut.kept[number], inputs = narrowing.choose(problem, stack.shape)
                    cut.add(f"{stack.name}.{number}.{name}", *problem.solve(inputs))
                del problem
            advance(number + 1, "")
    return found


def _observe(stream: Stream, names: list[str], routing: dict[int, Tensor]) -> dict[str, LeastSquares]:
    """Runs the next layer, and returns the regression of each named map."""
    number, shape = stream.layer, stream.stack.shape
    layer = stream.stack.layers[number]
    maps: dict[str, Any] = {name: layer.get_submodule(name) for name in names}
    problems = {name: LeastSquares(columns(module), module.bias) for name, module in maps.items()}
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def note(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        seen[module] = arguments[0].flatten(0, -2), output.flatten(0, -2).clone()

    def add(_: nn.Module, __: Any, output: Any) -> None:
        weights = row_weights(states_of(output).flatten(0, -2))
        for name, module in maps.items():
            inputs, outputs = seen.pop(module)
            problems[name].add(inputs, outputs, weights[: len(inputs)])  # Gemma 3n returns several streams

    def route(router: Any, arguments: tuple[Tensor, ...]) -> None:
        probabilities = (arguments[0].flatten(0, -2).float() @ router.weight.float().T).softmax(-1)
        top = probabilities.topk(shape.experts_per_token)
        mass = torch.zeros_like(probabilities).scatter(1, top.indices, top.values).sum(0)
        routing[number] = routing.get(number, 0) + mass

    with ExitStack() as held:
        for module in maps.values():
            held.enter_context(module.register_forward_hook(note))
        held.enter_context(layer.register_forward_hook(add))
        if router := _router(layer, shape.sizes.get("experts", 0)):
            held.enter_context(router.register_forward_pre_hook(route))
        stream.advance()
    return problems


def _router(layer: nn.Module, experts: int) -> nn.Module | None:
    for name, module in layer.named_modules():
        weight = getattr(module, "weight", None)
        is_named = "router" in name or name.endswith("gate")
        if is_named and isinstance(weight, Tensor) and weight.dim() == 2 and len(weight) == experts > 1:
            return module
    return None
