"""Before the first step, a task may set its head's last layer from the frozen model's features."""

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.head import Head, HeadHook
from stillhouse.tasks.protocols import FitsHead
from stillhouse.terminal import progress
from stillhouse.training.trainer import Trainer

ROUND = 256  # examples that are collated at a time


def start_head(trainer: Trainer) -> None:
    """Through the engine, so that the ranks share the rows, and a sharded model need not fit in one place."""
    task, engine, hook = trainer.task, trainer.engine, trainer.objective.hook
    if not (isinstance(task, FitsHead) and isinstance(hook, HeadHook) and hook.layer.weight.requires_grad):
        return
    wanted = sorted(task.examples_to_fit(trainer.splits.train), key=lambda example: example.size)
    parts: list[tuple[list[Example], Tensor, Tensor | None]] = []
    with trainer.evaluating(), progress("Fitting the head", len(wanted)) as advance:
        for start in range(0, len(wanted), ROUND):
            batches = trainer.loader.micro_batches(wanted[start : start + ROUND], None)
            own = [_features(trainer, batch) for batch in batches]
            parts += [part for rank in trainer.world.gather(own) for part in rank if len(part[1])]
            advance(min(start + ROUND, len(wanted)), "")

    examples = [example for some, _, _ in parts for example in some]
    features = torch.cat([torch.zeros(0, hook.width), *(rows for _, rows, _ in parts)])
    logits = [one for _, _, one in parts if one is not None]
    weights = [weight for weight in (hook.layer.weight, hook.layer.bias) if weight is not None]
    weight, *bias = (engine.whole(one).float().cpu() for one in weights)
    head = Head(weight, bias[0] if bias else None)
    fitted = trainer.world.lead(lambda: task.fit_head(examples, features, torch.cat(logits) if logits else None, head))
    for parameter, value in zip(weights, fitted or (), strict=False):
        engine.load(parameter, value, {}, 0)


def _features(trainer: Trainer, batch: Batch) -> tuple[list[Example], Tensor, Tensor | None]:
    """The batch's examples, the head's input [rows, width], and the teacher's logits [rows, its classes]."""
    batch, teacher_output = trainer.run_frozen(batch, training=False)

    def read() -> tuple[Tensor, Tensor | None]:
        student = trainer.objective.run_student(batch, teacher_output)
        return student.hidden.float().cpu(), student.teacher_logits().cpu() if teacher_output else None

    return list(batch.examples), *trainer.engine.infer(read)
