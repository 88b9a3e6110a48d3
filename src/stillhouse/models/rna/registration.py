"""Makes transformers' Auto classes know the RNA model, without importing transformers before the user does.

transformers has no entry point for other packages' models, so this waits for its table of configurations to load.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

TABLE = "transformers.models.auto.configuration_auto"
OURS = "stillhouse.models.rna.config"  # it registers itself


def register_with_transformers() -> None:
    if TABLE in sys.modules:
        import_module(OURS)
    else:
        sys.meta_path.insert(0, _Waiter())


class _Waiter:
    """An import finder that finds nothing itself: it only extends the loader that the others find for TABLE."""

    asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != TABLE or self.asking:
            return None
        self.asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                import_module(OURS)

            spec.loader.exec_module = execute_and_register
        return spec
