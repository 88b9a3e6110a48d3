"""The loss: named terms, summed by `objective.py`. It knows hidden rows, heads and targets, and no task or engine.

Every file here is imported, so a new term needs no other edit. See `terms.py`.
"""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
