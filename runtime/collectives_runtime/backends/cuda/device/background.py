"""The communication stream, and points on streams that a caller can wait for."""

from collections import deque
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from . import driver
from .streams import ForeignStream, StreamOrder


class Checkpoint:
    """A `Request` for all that a stream has been given so far."""

    def __init__(self, stream: Any) -> None:
        self._event, self.is_awaited = cupy.cuda.Event(disable_timing=True), False
        self._event.record(stream)

    def is_completed(self) -> bool:
        return self._event.done

    def wait(self) -> None:
        runtime.streamWaitEvent(cupy.cuda.get_current_stream().ptr, self._event.ptr)
        self.is_awaited = True


class Background:
    """One GPU's work that goes on beside the caller's stream."""

    def __init__(self, order: StreamOrder) -> None:
        self.stream = cupy.cuda.Stream.from_external(ForeignStream(driver.urgent_stream()))
        self._order, self._forked = order, cupy.cuda.Event(disable_timing=True)
        self._latest: Checkpoint | None = None
        self._held: deque[tuple[Callable[[], bool], object]] = deque()

    def fork(self, caller: int) -> int:
        """Make the communication stream follow the `caller`'s, and this rank's collectives."""
        runtime.eventRecord(self._forked.ptr, caller)
        runtime.streamWaitEvent(self.stream.ptr, self._forked.ptr)
        self._order.follow(self.stream)
        return self.stream.ptr

    def checkpoint(self) -> Checkpoint:
        """After the collective that has just been launched there."""
        done = Checkpoint(self.stream)
        if self._order.settled is not None:  # outside a capture
            self._latest = done
        return done

    def is_pending(self) -> bool:
        """Whether a non-blocking collective may still wait for a rank that has not issued it."""
        return bool(self._latest and not (self._latest.is_awaited or self._latest.is_completed()))

    def hold(self, arrays: object, until: Callable[[], bool]) -> None:
        """For work outside the order of collectives."""
        self.reap()
        self._held.append((until, arrays))

    def reap(self) -> None:
        while self._held and self._held[0][0]():
            self._held.popleft()
