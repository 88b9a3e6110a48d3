"""What the student's and the teacher's wrapper modules share."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.errors import InputError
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
            states = [self._layer_state(output, layer) for layer in self.layers]
        else:
            states = [output[batch.matched] if batch.matched else hidden]
        return hidden[batch.positions], [self.matched(state.flatten(0, -2), batch) for state in states], output

    def _layer_state(self, output: Any, layer: int) -> Tensor:
        """[batch, positions, width]. Where a model has several residual streams, it is their mean."""
        config, states = self.model.config.get_text_config(), getattr(output, "hidden_states", None) or ()
        if layer >= len(states) or states[layer].shape[-1] % config.hidden_size:
            raise InputError(
                f"loss.hidden_layers: a {config.model_type} model gives no states of its own width for layer {layer}. "
                "Choose another layer, or remove the key to match the final states."
            )
        state = states[layer]
        if state.ndim == 3 and state.shape[-1] == config.hidden_size:
            return state
        if hasattr(config, "altup_num_inputs"):  # Gemma 3n has its streams first
            return state.mean(0)
        return state.reshape(*state.shape[:2], -1, config.hidden_size).mean(2)

    def matched(self, states: Tensor, batch: Batch) -> Tensor:
        return states[batch.state_positions] if batch.pooled is None else states[batch.pooled].mean(1)
