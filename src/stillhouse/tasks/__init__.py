"""One package per kind of model. Its `modality` module is found here by itself; see `base.Modality`."""

from importlib import import_module
from pkgutil import iter_modules

from stillhouse.tasks.base import Modality, modality_for

__all__ = ["Modality", "modality_for"]

for _package in iter_modules(__path__):
    if _package.ispkg:
        import_module(f"{__name__}.{_package.name}.modality")
