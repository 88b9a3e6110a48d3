"""How the two vocabularies match, and which of the student's weights train."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from stillhouse.data.store import Examples
from stillhouse.models.quantized import count_weights
from stillhouse.tasks.text.alignment import NONE
from stillhouse.training.build import RunSpec
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)


def describe_vocabularies(run: RunSpec, examples: Examples) -> dict[str, Any] | None:
    """`kind` says how the teacher's predictions reach the student. None: no teacher predicts tokens."""
    match, task = run.match, run.task
    if match is None or task.head != "language":
        return None
    ours = task.tokenizer.get_vocab()
    if not len(match.student):
        return {"kind": "none", "student": len(ours)}
    theirs = task.teacher_tokenizer.get_vocab()
    sizes = {"student": len(ours), "teacher": len(theirs)}
    if match.pruned:
        return {"kind": "pruned", **sizes, "shared": len(match.student)}
    if match.classes:
        return {"kind": "aligned", **sizes, "shared": int(match.classes[1].max()) + 1, "aligned": _aligned(examples)}
    only_ours, only_theirs = _without(ours, match.student.tolist()), _without(theirs, match.teacher.tolist())
    moved = int((match.student != match.teacher).sum())
    return {
        "kind": "translated" if moved else "same_ids",
        **sizes,
        "shared": len(match.student),
        "moved": moved,
        "only_student": only_ours[:8],
        "only_teacher": only_theirs[:8],
    }


def _aligned(examples: Examples) -> float:
    """The share of the targets that begin where one of the teacher's tokens does."""
    partners = (examples[number].details["teacher"]["partners"] for number in range(len(examples)))
    lacking, total = np.array([(row.count(NONE), len(row)) for row in partners]).sum(0).tolist()
    return 1 - lacking / total


def _without(vocabulary: dict[str, int], numbers: list[int]) -> list[str]:
    shared = set(numbers)
    return sorted((token for token, number in vocabulary.items() if number not in shared), key=vocabulary.__getitem__)


def describe_weights(trainer: Trainer) -> dict[str, Any]:
    model = trainer.objective.model
    weights = dict(model.named_parameters())
    found: dict[str, Any] = {
        "parameters": count_weights(model) + sum(size_of(weight) - weight.numel() for weight in weights.values()),
        "trained": sum(size_of(weight) for weight in weights.values() if weight.requires_grad),
    }
    adapters = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    if not adapters:
        return found | {"frozen": _families(name for name, weight in weights.items() if not weight.requires_grad)}
    reached = [name for name, module in adapters.items() if any(one.requires_grad for one in module.parameters())]
    plain = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not {"base_layer", "lora_A", "lora_B"} & {*name.split(".")}
    ]
    missed = [*plain, *(name for name in adapters if name not in reached)]
    return found | {"lora": _families(reached), "without_lora": _families(missed)}


def warn_of_idle_adapters(trainer: Trainer) -> None:
    """After an update: where the optimizer's state is still zero, no gradient has come. Every rank must call it."""
    engine = trainer.engine

    def moved(weight: nn.Parameter) -> bool:
        return any(engine.whole(weight, key).any() for key in engine.state_keys(weight))

    ends = {name: weight for name, weight in engine.trained.items() if ".lora_B." in name}
    idle = [name for name, weight in ends.items() if not moved(weight)]
    if families := _families(name.removeprefix("model.").partition(".lora_B.")[0] for name in idle):
        log.warning(
            f"{len(idle)} of LoRA's modules, such as {next(iter(families))}, got no gradient in the trial. If the "
            "data never reaches them, leave them out with model.freeze or lora.targets."
        )


def size_of(weight: Any) -> int:
    """Whole, though ZeRO-3 empties a weight."""
    return getattr(weight, "ds_numel", weight.numel())


def _families(names: Iterable[str]) -> dict[str, int]:
    """Names that differ only in their layer's number, with how many there are."""
    return dict(Counter(re.sub(r"(?<=\.)\d+(?=\.)", "*", name.removeprefix("base_model.model.")) for name in names))
