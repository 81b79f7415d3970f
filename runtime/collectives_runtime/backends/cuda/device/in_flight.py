"""Keeps arrays alive until the GPU has finished the calls that use them.

An allocator reuses memory in the order of the stream that it was allocated on, or, like JAX's, at
once. Neither knows of a collective that still waits for a peer.
"""

import ctypes
import threading
import time
from collections import deque
from typing import NamedTuple

import cupy

from collectives_runtime.faults.health import backoff

from . import driver
from .streams import StreamOrder

#: A write to a stream costs a launch, so calls share one until they hold this much ...
_BATCH_BYTES = 32 << 20
#: ... or this long has passed, because a small view can keep a large array alive.
_BATCH_NS = 2_000_000
_REAP_SECONDS = 0.01
_WORD = 1 << 32


class _Limits(ctypes.Structure):
    _fields_ = (("room_bytes", ctypes.c_int64), ("due_ns", ctypes.c_int64))


class _Batch(NamedTuple):
    number: int
    #: Of this batch and all before it.
    total_bytes: int
    arrays: list[object]


class InFlight:
    """One GPU's. Its collectives run in one order, so one word tells how far they have come."""

    def __init__(self, order: StreamOrder, most_bytes: int) -> None:
        """With over `most_bytes` held for earlier calls, the host waits for the GPU."""
        self._order, self._most_bytes = order, most_bytes
        self._pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(ctypes.c_uint32))
        self._finished = ctypes.c_uint32.from_address(self._pinned.ptr)
        self._finished.value = self._count = self._total_bytes = 0
        #: The batch that is not sealed yet. The native dispatcher adds to it too.
        self.open: list[object] = []
        self.limits = _Limits(_BATCH_BYTES)
        self._sealed: deque[_Batch] = deque()
        self._sealing, self._reaping = threading.Lock(), threading.Lock()
        self._has_sealed = threading.Event()
        threading.Thread(target=self._keep_reaping, name="collectives-reaper", daemon=True).start()

    def hold(self, arrays: object, nbytes: int) -> None:
        """For the call just launched, outside a capture."""
        self.open.append(arrays)
        self.limits.room_bytes -= nbytes
        if self.limits.room_bytes <= 0 or time.monotonic_ns() >= self.limits.due_ns:
            self.seal_and_pace()

    def seal_and_pace(self) -> None:
        """A host that runs far ahead of its GPU would fill the memory, and so has to wait."""
        self.seal()
        if self.reap() > self._most_bytes:
            for _ in backoff():  # each call has its own deadline, and `done` raises CUDA's errors
                if self.reap() <= self._most_bytes or self._order.eager.done:
                    return

    def seal(self) -> None:
        """Let all that is held go once the calls so far have finished."""
        with self._sealing:
            if not (arrays := self.open[:]):
                return
            del self.open[: len(arrays)]
            self._count += 1
            self._total_bytes += _BATCH_BYTES - self.limits.room_bytes
            self.limits.room_bytes = _BATCH_BYTES
            self.limits.due_ns = time.monotonic_ns() + _BATCH_NS
            self._sealed.append(_Batch(self._count, self._total_bytes, arrays))
            driver.write_word(self._order.eager.ptr, self._pinned.ptr, self._count % _WORD)
        if not self._has_sealed.is_set():
            self._has_sealed.set()

    def reap(self) -> int:
        """Drop what has finished. Returns the bytes held since the oldest unfinished batch."""
        finished = []  # dropped after the lock, because freeing can block or collect garbage
        with self._reaping:
            sealed, latest = self._sealed, self._finished.value
            while sealed and (latest - sealed[0].number) % _WORD < _WORD // 2:
                finished.append(sealed.popleft())
            return sealed[-1].total_bytes - sealed[0].total_bytes if sealed else 0

    def _keep_reaping(self) -> None:
        """Not in the watchdog's thread, because freeing GPU memory can wait for a stuck call."""
        while self._has_sealed.wait():
            self._has_sealed.clear()
            while self._sealed:
                time.sleep(_REAP_SECONDS)
                self.reap()
