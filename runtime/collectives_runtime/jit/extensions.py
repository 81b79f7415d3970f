"""C extension modules, compiled on demand for this processor."""

import functools
import importlib.util
import os
import shlex
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np

from collectives_runtime.errors import CollectiveError

from .cache import cached_file
from .compilers import CompilerFailure, run_compiler

_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-fvisibility=hidden"),
    *("-fpeel-loops", "-fno-builtin"),  # or GCC moves each tile through the stack with memcpy
    "-ffp-contract=off",  # a fused multiply-add would round differently from the contract
    "-fno-trapping-math",  # lets comparisons of floats vectorise, and changes no result
)
_COMPILER_SECONDS = 120


@functools.cache
def load_extension(name: str, folder: Path, *headers: Path) -> ModuleType | str:
    """The module made of the C files in `folder`, which may include `headers` from elsewhere; or
    why it cannot be had, with the way out."""
    try:
        return _import(name, _library(name, folder, *headers))
    except (CollectiveError, OSError) as error:
        return str(error)


def _library(name: str, folder: Path, *headers: Path) -> Path:
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = _run_compiler("-dM", "-E", "-x", "c", os.devnull)
    interfaces = str(sysconfig.get_config_var("SOABI")), np.__version__
    sources = [path.read_bytes() for path in (*sorted(folder.glob("*.[ch]")), *headers)]
    key: list[str | bytes] = [*_compiler(), *sorted(macros.splitlines()), *interfaces, *sources]
    return cached_file(f"{name}.so", key, lambda: _build(folder, *headers))


def _build(folder: Path, *headers: Path) -> bytes:
    python = sysconfig.get_path("include")
    if not Path(python, "Python.h").exists():
        raise CollectiveError(
            f"Python.h is not in {python}; install Python's headers (python3-dev or python3-devel)"
        )
    includes = [f"-I{path}" for path in (python, np.get_include(), *(h.parent for h in headers))]
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "extension.so")
        _run_compiler("-shared", *includes, *sorted(folder.glob("*.c")), "-o", library)
        return library.read_bytes()


def _compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CC", "").strip() or "cc"), *_FLAGS]


def _run_compiler(*arguments: str | Path) -> str:
    try:
        return run_compiler([*_compiler(), *arguments], _COMPILER_SECONDS)
    except (CompilerFailure, ValueError) as problem:  # CC may have an open quote
        raise CollectiveError(
            f"the C compiler does not work ({problem}); install gcc or clang, or name one in CC"
        ) from None


def _import(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec and spec.loader
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise CollectiveError(
            f"the compiled kernels do not load ({error}); delete {library}, or set "
            "COLLECTIVES_CACHE_DIR to a folder from which programs may run"
        ) from None
    return module
