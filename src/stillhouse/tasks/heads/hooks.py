"""Where a head's rows are read from a model: at the input of its last layer, or pooled from its final states."""

from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.errors import InputError
from stillhouse.models import unpadded
from stillhouse.models.classifier import output_layer
from stillhouse.models.embedding import last_places, pool
from stillhouse.models.head import FinalStateHook, HeadHook


class ClassifierHook(HeadHook):
    """With `pools`, there is one position for each input, and else one for each token."""

    def __init__(self, model: Any, pools: bool) -> None:
        super().__init__(model, output_layer(model))
        self.pools = pools

    def __call__(self, inputs: dict[str, Any], rows: int = 0) -> tuple[Tensor, Any]:
        taken: list[Tensor] = []
        with self.layer.register_forward_pre_hook(lambda _, arguments: taken.append(arguments[0])):
            output = _run(self.model, inputs, first_only=self.pools)
        hidden = taken[-1]
        if self.pools and hidden.ndim == 3:  # a causal model scores each token, and takes the last that is no padding
            places = last_places(inputs["input_ids"] != self.model.config.get_text_config().pad_token_id)
            hidden = hidden[torch.arange(len(hidden), device=hidden.device), places]
        return hidden.flatten(0, -2), output

    def calibrate(self, inputs: dict[str, Any]) -> None:
        if unpadded.is_prepared(self.model):
            unpadded.check(self.model, inputs, first_only=self.pools)
        (hidden, output), head = self(inputs), self.head()
        ours, theirs = nn.functional.linear(hidden, head.weight, head.bias), output.logits.flatten(0, -2)
        if not theirs.isfinite().all():
            raise InputError("The model's logits are not finite. Check its weights, or set engine.precision=fp32.")
        tolerance = 1e-4 if ours.dtype == torch.float32 else 5e-2
        if ours.shape != theirs.shape or (ours - theirs).abs().max() > tolerance * theirs.abs().max() + 1e-6:
            raise InputError(
                f"{type(self.model).__name__} changes its logits after its last linear layer. Its loss would be wrong "
                "here, so it cannot be used."
            )


class EmbeddingHook(FinalStateHook):
    """One position for each text. Its vector's entries have a mean square of 1, as hidden states' roughly do."""

    def __init__(self, model: Any, pooling: str) -> None:
        super().__init__(model)
        self.pooling = pooling

    def __call__(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = _run(self.model, inputs, first_only=False)
        return pool(output.last_hidden_state, inputs["attention_mask"], self.pooling) * self.width**0.5, output

    def calibrate(self, inputs: dict[str, Any]) -> None:
        super().calibrate(inputs)
        if unpadded.is_prepared(self.model):
            unpadded.check(self.model, inputs, first_only=False)


def _run(model: Any, inputs: dict[str, Any], first_only: bool) -> Any:
    if unpadded.is_prepared(model):
        return model(**inputs, layout=unpadded.layout_of(inputs["attention_mask"], first_only))
    return model(**inputs)
