"""Compiles the C sources in native/ for this processor, and loads them."""

import functools
import importlib.util
import os
import shlex
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import numpy as np

from ..cache import cached_file
from ..errors import CollectiveError

_MODULE = "shared_memory_kernels"
_SOURCES = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-fvisibility=hidden"),
    *("-fpeel-loops", "-fno-builtin"),  # or GCC moves each tile through the stack with memcpy
    "-ffp-contract=off",  # a fused multiply-add would round differently from the contract
    "-fno-trapping-math",  # lets comparisons of floats vectorise, and changes no result
)
_COMPILER_SECONDS = 120


def unusable_reason() -> str | None:
    """Why this process cannot use the shared-memory kernels, with the way out; None if it can."""
    result = _load_once()
    return result if isinstance(result, str) else None


def kernels() -> ModuleType:
    result = _load_once()
    if isinstance(result, str):
        raise CollectiveError(result)
    return result


@functools.cache
def _load_once() -> ModuleType | str:
    try:
        return _import(_library())
    except (CollectiveError, OSError) as error:
        return str(error)


def _library() -> Path:
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = _run_compiler("-dM", "-E", "-x", "c", os.devnull)
    interfaces = str(sysconfig.get_config_var("SOABI")), np.__version__
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]"))]
    key: list[str | bytes] = [*_compiler(), *sorted(macros.splitlines()), *interfaces, *sources]
    return cached_file(f"{_MODULE}.so", key, _build)


def _build() -> bytes:
    headers = sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        raise CollectiveError(
            f"Python.h is not in {headers}; install Python's headers (python3-dev or python3-devel)"
        )
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, f"{_MODULE}.so")
        sources = sorted(_SOURCES.glob("*.c"))
        _run_compiler("-shared", "-I", headers, "-I", np.get_include(), *sources, "-o", library)
        return library.read_bytes()


def _compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CC", "").strip() or "cc"), *_FLAGS]


def _run_compiler(*arguments: str | Path) -> str:
    try:
        return subprocess.run(
            [*_compiler(), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_COMPILER_SECONDS,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        complaints = (line for line in error.stderr.splitlines() if "error" in line)
        problem = next(complaints, f"exit status {error.returncode}")
    except subprocess.TimeoutExpired:
        problem = f"still running after {_COMPILER_SECONDS} s"
    except (OSError, ValueError) as error:
        problem = str(error)
    raise CollectiveError(
        f"the C compiler does not work ({problem}); install gcc or clang, or name one in CC"
    )


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, library)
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
