"""`paceline run --adopt`: runs a script with each framework's class replaced by Paceline's, as it is imported."""

import functools
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from paceline.errors import UsageError


def _adopt_trainer(module: Any) -> None:
    module.Accelerator = import_module("accelerate.accelerator").Accelerator  # The Trainer's own stays plain.
    module.Trainer = import_module("paceline.transformers").Trainer


def _adopt_accelerator(module: Any) -> None:
    vars(module).pop("Accelerator")  # Lazily, since a Trainer script imports the package and has no use for it.
    module.__getattr__ = _accelerator


def _accelerator(name: str) -> Any:
    if name != "Accelerator":
        raise AttributeError(f"module 'accelerate' has no attribute {name!r}")
    return import_module("paceline.accelerate").Accelerator


def _adopt_lightning(module: Any) -> None:
    _wrap_init(module.Trainer, lambda options: import_module("paceline.lightning.strategy").adopted(options))


def _refuse_old_name(module: Any) -> None:
    def refuse(options: dict[str, Any]) -> dict[str, Any]:
        raise UsageError("Paceline takes the package `lightning`. Write `import lightning.pytorch as pl`.")

    _wrap_init(module.Trainer, refuse)


def _wrap_init(kind: Any, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def init(self: Any, **options: Any) -> None:
        original(self, **change(options))

    kind.__init__ = init


_AFTER_IMPORT = {
    "transformers.trainer": _adopt_trainer,
    "accelerate": _adopt_accelerator,
    "lightning.pytorch": _adopt_lightning,
    "pytorch_lightning": _refuse_old_name,
}


class _Adopter(MetaPathFinder):
    """Importing the frameworks in advance would cost seconds, and come before the script has set their variables."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _AFTER_IMPORT else None
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_adopt(module: ModuleType) -> None:
                execute(module)
                _AFTER_IMPORT[name](module)

            vars(loader)["exec_module"] = execute_and_adopt
        return spec


def main() -> None:
    """Takes the script and its arguments."""
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    sys.meta_path.insert(0, _Adopter())
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
