"""The shared-memory kernels in native/, compiled on first use."""

from pathlib import Path
from types import ModuleType

from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.dispatcher import HOST_COPIES_HEADER, LAUNCHER_HEADER
from collectives_runtime.jit.extensions import load_extension

_SOURCES = Path(__file__).with_name("native")
_EXTENSION = "shared_memory_kernels", _SOURCES, LAUNCHER_HEADER, HOST_COPIES_HEADER


def unusable_reason() -> str | None:
    """Why this process cannot use the shared-memory kernels, with the way out; None if it can."""
    result = load_extension(*_EXTENSION)
    return result if isinstance(result, str) else None


def kernels() -> ModuleType:
    result = load_extension(*_EXTENSION)
    if isinstance(result, str):
        raise CollectiveError(result)
    return result
