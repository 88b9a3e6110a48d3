"""A model's predictions on an example, and how far two models' predictions are apart."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.errors import first_line, lacks_memory
from stillhouse.models.head import HeadHook
from stillhouse.pruning.stack import Unprunable
from stillhouse.tasks import Task

ROWS = 64  # predictions compared per example. Neighbours say much the same, and each costs a row of the vocabulary


class Predictor:
    """For the teacher and the models that are pruned from it."""

    def __init__(self, task: Task, teacher: Any, batch: Batch) -> None:
        self.task, self.config = task, teacher.config
        hook = HeadHook(teacher)
        hook.calibrate(batch.inputs)
        self.scale, self.cap = hook.scale, hook.cap

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        """Log-probabilities [rows, vocab] at supervised positions spread over the example."""
        count = len(batch.positions)
        positions = batch.positions[torch.linspace(0, count - 1, min(ROWS, count)).long()]
        return self.logits(model, batch.inputs, positions).log_softmax(-1)

    def logits(self, model: Any, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        hook = HeadHook(model)
        hook.scale, hook.cap = self.scale, self.cap
        return hook.logits(fitted(inputs, model), positions)

    def damage(self, reference: Iterable[Tensor], predictions: Iterable[Tensor]) -> float:
        """The mean forward KL."""
        rows = [
            nn.functional.kl_div(theirs, ours, reduction="none", log_target=True).sum(-1)
            for ours, theirs in zip(reference, predictions, strict=True)
        ]
        return torch.cat(rows).mean().item()

    def require_same(self, expected: Tensor, predict: Callable[[], Tensor]) -> None:
        """A smaller configuration may build another model than the one that was measured, or one that cannot run."""
        try:
            found = predict()
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            if lacks_memory(error):
                raise
            raise Unprunable(self.config, f"the smaller model does not run: {first_line(error)}") from error
        tolerance = 1e-2 if torch.is_autocast_enabled(expected.device.type) else 1e-5
        if not self.damage([expected], [found]) < tolerance:
            raise Unprunable(self.config, "the smaller configuration builds another model than the one measured")


def fitted(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """The teacher's inputs for a model whose window may be shorter. What is left off is padding."""
    if model.config.model_type != "whisper":
        return inputs
    return inputs | {"input_features": inputs["input_features"][..., : 2 * model.config.max_source_positions]}
