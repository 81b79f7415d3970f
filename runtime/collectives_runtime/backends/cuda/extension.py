"""The C code in native/, which needs no GPU."""

from typing import Any, NamedTuple

from collectives_runtime import extensions
from collectives_runtime.errors import CollectiveError

native = extensions.load("cuda_runtime")


class LaunchArguments(NamedTuple):
    """A call of the slow path's, as `struct launch` has it."""

    stream: int
    number: int
    owners: Any = None
    owned_bytes: int = 0
    of_torch: bool = False
    are_all_tensors: bool = False
    is_async: bool = False


def launch_natively(launcher: object, how: LaunchArguments, inputs: list, outputs: list) -> Any:
    """Gives None or a request. Each operand is its address, and perhaps its copies."""
    request = native.launch(launcher, how, inputs, outputs)
    if request is NotImplemented:
        raise CollectiveError("a call could not be launched: its group or its GPU has failed")
    return request
