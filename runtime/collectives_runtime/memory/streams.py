"""Where and when work on a memory's arrays runs. On the host that is here and now."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Request(Protocol):
    """Work under way. It holds the arrays that it reads and writes until it has finished."""

    def is_completed(self) -> bool:
        """Whether it has finished or failed. It does not block."""

    def wait(self) -> None:
        """Ends by the deadline, and raises the group's failure if the work cannot finish."""


class _Done:
    def is_completed(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class DeviceHooks(NamedTuple):
    """What the native dispatcher needs in order to launch on a GPU, as native/device.h reads it."""

    #: DLPack's device type, and the device's number.
    kind: int
    index_: int
    array_type: type
    #: Takes the device's number, and gives an object whose `ptr` is the stream's handle.
    current_stream: Callable[[int], Any]
    #: The device's CUcontext, and the address of cuCtxGetCurrent.
    context: int
    get_context: int


class Streams:
    #: Whether a profiler wants to see the labels given to `scope`.
    is_profiled = False
    #: None on the host.
    device_hooks: DeviceHooks | None = None

    def scope(self, operands: Sequence[Any], label: str = "") -> AbstractContextManager[Any]:
        """Make current the device and stream on which `operands` are used."""
        return contextlib.nullcontext()

    def current(self) -> int:
        """The handle of the current stream, or 0 on the host."""
        return 0

    def checkpoint(self, arrays: object, nbytes: int = 0) -> Request:
        """Completes with all that the current stream has been given, and holds `arrays` till then.
        Waiting for it makes the stream that is current then wait."""
        return _Done()

    def refuse_capture(self) -> None:
        """Raise ArgumentError if a graph is being captured, for a call in which the host waits."""
