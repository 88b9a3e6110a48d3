"""Writes the student as a folder that transformers or PEFT loads."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.tasks import Task
from stillhouse.training.metadata import METADATA_FILE


def write_model(
    folder: Path, task: Task, model: Any, weights: dict[str, Tensor], metadata: dict[str, Any], notices: set[str]
) -> None:
    """`notices` are those of the training data."""
    adapter = {"save_embedding_layers": False} if hasattr(model, "peft_config") else {}
    model.save_pretrained(folder, state_dict=task.weights_to_save(model, weights), **adapter)
    if not adapter:
        _save_config(model.config, weights, folder)
    task.save(folder, notices)
    (folder / METADATA_FILE).write_text(json.dumps(metadata), encoding="utf-8")


def _save_config(config: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """transformers wrote the dtype of the first live weight. If that is 16 bits, loading would round the fp32 ones."""
    dtypes = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        part.dtype = dtype
    config.save_pretrained(folder)
