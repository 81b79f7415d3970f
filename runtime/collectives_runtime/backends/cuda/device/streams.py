"""Keeps a rank's collectives in issue order, across groups, streams and threads.

Two of our kernels that ran side by side would share one workspace, and two that ran in different
orders on two ranks could deadlock.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda import runtime

from .driver import capture_id


def _identity_of(stream: Any) -> int:
    """One handle means another stream in each thread. native/device.c has the same rule."""
    return -threading.get_native_id() if stream.ptr == runtime.streamPerThread else stream.ptr


class StreamOrder:
    def __init__(self) -> None:
        #: The identity of the stream on which a collective needs no `follow`. None in a capture.
        self.settled: int | None = None
        #: The stream of the latest collective outside a capture, and that of the latest of all.
        self.eager: Any = None
        self._latest: Any = None

    def follow(self, stream: Any) -> None:
        """Make `stream` wait for the previous collective, which the next one then follows."""
        identity, capture = _identity_of(stream), capture_id(stream.ptr)
        if identity == self.settled and not capture:
            return
        # An event cannot cross the edge of a capture. The user orders a graph when launching it.
        previous = self._latest if capture else self.eager
        if previous and previous.ptr != stream.ptr and capture_id(previous.ptr) == capture:
            event = cupy.cuda.Event(disable_timing=True)
            event.record(previous)
            stream.wait_event(event)
        self._latest = stream
        if capture:
            self.settled = None
        else:
            # No thread can name another's own stream, but the legacy stream waits for them all.
            self.eager = stream if identity >= 0 else cupy.cuda.Stream.null
            self.settled = identity

    def is_idle(self, current: Any) -> bool:
        return all(stream.done for stream in (self.eager, current) if stream)


class ForeignStream:
    """A handle, in the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


@contextlib.contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """CuPy's own `with stream` forgets a stream that the user chose with `Stream.use()`."""
    previous = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        previous.use()
