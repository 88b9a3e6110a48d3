"""What the student's and the teacher's wrapper modules share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.models.head import Hook


class ModelWrapper(nn.Module):
    """The module that an engine wraps. Every use of the model goes through its forward, where the hooks are."""

    def __init__(self, model: Any, hook: Hook, layers: list[int] | None) -> None:
        """`layers` are those whose states are matched: [] for the final states, None for no matching."""
        super().__init__()
        self.model = model
        self.hook = hook
        self.layers = layers

    def forward(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def widths(self) -> list[int]:
        if self.layers is None:
            return []
        return [self.model.config.get_text_config().hidden_size] * len(self.layers) or [self.hook.width]

    def read(self, batch: Batch, inputs: dict[str, Any]) -> tuple[Tensor, list[Tensor], Any]:
        """The supervised rows [rows, width], the states to match, each [states, width], and the model's output."""
        hidden, output = self.hook(inputs | {"output_hidden_states": True} if self.layers else inputs)
        if self.layers is None:
            states = []
        elif self.layers:
            states = [output.hidden_states[layer] for layer in self.layers]
        else:
            states = [output[batch.matched] if batch.matched else hidden]
        return hidden[batch.positions], [self.matched(state.flatten(0, -2), batch) for state in states], output

    def matched(self, states: Tensor, batch: Batch) -> Tensor:
        return states[batch.state_positions] if batch.pooled is None else states[batch.pooled].mean(1)
