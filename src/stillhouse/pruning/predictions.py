"""A model's predictions on an example, and how far two models' predictions are apart."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stillhouse.batch import Batch
from stillhouse.errors import first_line, lacks_memory
from stillhouse.pruning.stack import Unprunable
from stillhouse.tasks import Task

ROWS = 64  # predictions compared per example. Neighbours say much the same, and each costs a row of the vocabulary


class Predictor:
    """For the teacher and the models that are pruned from it."""

    def __init__(self, task: Task, teacher: Any, batch: Batch) -> None:
        self.task, self.config = task, teacher.config
        hook = task.hook(teacher)
        hook.calibrate(batch.inputs)
        # The scale and the cap alone: the teacher's weights must be free to go before the student is saved.
        self.calibrated = replace(head, weight=torch.empty(0), bias=None) if (head := hook.head()) else None
        several_labels = getattr(teacher.config, "problem_type", None) == "multi_label_classification"
        self.is_categorical = task.head in ("language", "classify", "tag") and not several_labels
        self.metric = "forward_kl" if self.is_categorical else "relative_error"

    def __call__(self, model: Any, batch: Batch) -> Tensor:
        """Log-probabilities, numbers or vectors [rows, width], at supervised positions spread over the example."""
        outputs = self.outputs(model, batch.inputs, spread(batch.positions, ROWS))
        return outputs.log_softmax(-1) if self.is_categorical else outputs

    def outputs(self, model: Any, inputs: dict[str, Any], positions: Tensor) -> Tensor:
        hook = self.task.hook(model)
        hidden = hook(fitted(inputs, model))[0][positions]
        if (head := hook.head()) is None or self.calibrated is None:
            return hidden.float()
        return self.calibrated.finish(nn.functional.linear(hidden, head.weight, head.bias))

    def damage(self, reference: Iterable[Tensor], predictions: Iterable[Tensor]) -> float:
        """The mean forward KL or else half the relative squared error, which for embeddings is 1 - cosine."""
        total, count = 0.0, 0.0
        for teachers, students in zip(reference, predictions, strict=True):
            if self.is_categorical:
                total += nn.functional.kl_div(students, teachers, reduction="sum", log_target=True).item()
                count += len(teachers)
            else:
                total += (students - teachers).square().sum().item() / 2
                count += teachers.square().sum().item()
        return total / (count or 1)

    @contextmanager
    def must_run(self) -> Iterator[None]:
        """A smaller configuration may build a model that cannot run."""
        try:
            yield
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            if lacks_memory(error):
                raise
            raise Unprunable(self.config, f"the smaller model does not run: {first_line(error)}") from error

    def require_same(self, expected: Tensor, predict: Callable[[], Tensor]) -> None:
        """A smaller configuration may build another model than the one that was measured."""
        with self.must_run():
            found = predict()
        tolerance = 1e-2 if torch.is_autocast_enabled(expected.device.type) else 1e-5
        if not self.damage([expected], [found]) < tolerance:
            raise Unprunable(self.config, "the smaller configuration builds another model than the one measured")


def spread(positions: Tensor, most: int) -> Tensor:
    return positions[torch.linspace(0, len(positions) - 1, min(most, len(positions))).long()]


def fitted(inputs: dict[str, Any], model: Any) -> dict[str, Any]:
    """The teacher's inputs for a model whose window may be shorter. What is left off is padding."""
    if model.config.model_type != "whisper":
        return inputs
    return inputs | {"input_features": inputs["input_features"][..., : 2 * model.config.max_source_positions]}
