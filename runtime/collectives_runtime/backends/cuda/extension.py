"""The C code in native/, which is compiled on first use. It needs no GPU."""

from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.dispatcher import LAUNCHER_HEADER
from collectives_runtime.jit.extensions import load_extension

_EXTENSION = "cuda_runtime", Path(__file__).with_name("native"), LAUNCHER_HEADER


class LaunchArguments(NamedTuple):
    """A call of the slow path's, as `struct launch` has it."""

    stream: int
    number: int
    owners: Any = None
    owned_bytes: int = 0
    of_torch: bool = False
    are_all_tensors: bool = False
    is_async: bool = False


def why_not_compiled() -> str | None:
    result = load_extension(*_EXTENSION)
    return result if isinstance(result, str) else None


def native() -> ModuleType:
    result = load_extension(*_EXTENSION)
    if isinstance(result, str):
        raise CollectiveError(result)
    return result


def launch_natively(launcher: object, how: LaunchArguments, inputs: list, outputs: list) -> Any:
    """Gives None or a request. Each operand is its address, and perhaps its copies."""
    request = native().launch(launcher, how, inputs, outputs)
    if request is NotImplemented:
        raise CollectiveError("a call could not be launched: its group or its GPU has failed")
    return request
