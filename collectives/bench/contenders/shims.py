"""Contenders that are no part of the package, since they depend on another library's insides."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from collectives_runtime.errors import ArgumentError

_VARIABLE = "COLLECTIVES_CONTENDERS_DIR"
_IN_A_CHECKOUT = Path(__file__).parents[3] / "scripts" / "contenders"


def load_shim(name: str) -> ModuleType:
    """Import the package in the contenders' folder of that name, or raise ArgumentError."""
    # Under its bare name it would hide the library that it stands for.
    if (module_name := f"collectives_contender_{name}") in sys.modules:
        return sys.modules[module_name]
    path = Path(os.environ.get(_VARIABLE) or _IN_A_CHECKOUT, name, "__init__.py")
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not (path.is_file() and spec and spec.loader):
        raise ArgumentError(
            f"its shim is not installed with the package, and {path} does not exist; set "
            f"{_VARIABLE} to the folder scripts/contenders of the source"
        )
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
