"""Pretrain, fine-tune and distil models with one small training loop.

The names in `__all__` are the whole public API. They load on first use, so importing this package is instant.
After it, transformers' Auto classes load our RNA model.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stillhouse.errors import InputError, Interrupted, StillhouseError
from stillhouse.models.rna.registration import register_with_transformers

if TYPE_CHECKING:
    from stillhouse.commands.cache import cache
    from stillhouse.commands.check import check
    from stillhouse.commands.distill import distill
    from stillhouse.commands.evaluate import evaluate
    from stillhouse.commands.export import export
    from stillhouse.commands.label import label
    from stillhouse.commands.report import report
    from stillhouse.commands.shrink import shrink
    from stillhouse.commands.train import Result, train
    from stillhouse.commands.use import load, predict

__all__ = [
    "InputError",
    "Interrupted",
    "Result",
    "StillhouseError",
    "cache",
    "check",
    "distill",
    "evaluate",
    "export",
    "label",
    "load",
    "predict",
    "report",
    "shrink",
    "train",
]
_MODULES = {"Result": "train", "load": "use", "predict": "use"}  # any other command's module has its name

register_with_transformers()
# Large CPU tensors get huge pages, which spares a training step most of its page faults. torch reads this when it makes
# its first tensor, and importing a command does that.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'stillhouse' has no attribute '{name}'")
    return getattr(import_module(f"stillhouse.commands.{_MODULES.get(name, name)}"), name)
