"""One package per kind of model. Its `task` module is found here by itself; see `base.Task`."""

from importlib import import_module
from pkgutil import iter_modules

from stillhouse.tasks.base import Task, task_for

__all__ = ["Task", "task_for"]

for _package in iter_modules(__path__):
    if _package.ispkg:
        import_module(f"{__name__}.{_package.name}.task")
