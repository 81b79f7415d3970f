"""What a group's work on the GPU is doing, read from pinned host memory without calling CUDA."""

import ctypes
import time
from collections.abc import Callable

import cupy

from ..faults.diagnosis import Cause, Fault
from ..faults.health import Health
from . import abi, driver
from .compiler import Module
from .memory import DeviceMemory
from .nccl import NcclLibrary

#: A call that stands still this long is worth asking NCCL about.
_SUSPICIOUS_SECONDS = 1.0


class DeviceMonitor:
    def __init__(self, memory: DeviceMemory, health: Health) -> None:
        self._memory, self._health = memory, health
        self.nccl: NcclLibrary | None = None
        self._pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(abi.Status))
        self.address: int = self._pinned.ptr
        ctypes.memset(self.address, 0, ctypes.sizeof(abi.Status))
        self.status = abi.Status.from_address(self.address)

        self._counts = cupy.ndarray((2,), "uint64")
        memory.zero(self._counts)
        self._number = ctypes.c_int64()
        pointers = map(ctypes.c_uint64, (self.address, self._counts.data.ptr))
        self._mark = driver.Launcher(memory.function(Module("mark")), 1, 1, *pointers, self._number)
        self._seen_marks, self._seen_since = 0, 0.0
        self._marks_at_abort: int | None = None

    def watch_nccl(self, launch: Callable[[], None]) -> None:
        """NCCL has no deadline, so mark on the stream where its work starts and ends."""
        stream = self._memory.stream().ptr
        self._number.value = self._health.journal.current
        self._mark.launch(stream)
        try:
            launch()
        except Exception:
            self._health.check()  # if the watchdog aborted NCCL under us, its report says why
            raise
        self._mark.launch(stream)

    def poll(self) -> Fault | None:
        status, members = self.status, self._health.members
        if status.fault == abi.MISMATCH:
            return Fault(Cause.MISMATCH, status.number)
        if status.fault == abi.DEADLINE:
            absent = tuple(rank for at, rank in enumerate(members) if status.absent >> at & 1)
            return Fault(Cause.DEADLINE, status.number, absent)

        marks = status.nccl_marks
        if marks % 2 == 0:
            return None
        now = time.monotonic()
        if marks != self._seen_marks:
            self._seen_since, self._seen_marks = now, marks
        waited = now - self._seen_since
        if waited > self._health.timeout:
            return Fault(Cause.DEADLINE, status.nccl_number, started=self.started)
        if waited > _SUSPICIOUS_SECONDS and self.nccl and self.nccl.has_failed():
            return Fault(Cause.CONNECTION, status.nccl_number, started=self.started)
        return None

    def abort(self) -> None:
        self._marks_at_abort = self.status.nccl_marks
        self.status.abort = 1
        if self.nccl:
            self.nccl.abort()

    def is_idle(self) -> bool:
        memory = self._memory
        with memory.scope(()):
            if not memory.order.is_idle(memory.stream()):
                return False
            # Graphs may be running on streams that we have never seen. This cannot be interrupted,
            # which is why the known streams are polled first.
            cupy.cuda.runtime.deviceSynchronize()
        return True

    @property
    def started(self) -> int:
        return self.status.nccl_started

    @property
    def lost_results(self) -> bool:
        marks = self.status.nccl_marks
        nccl_was_cut = self._marks_at_abort is not None and (
            marks % 2 or marks != self._marks_at_abort
        )
        return bool(self.status.fault or nccl_was_cut)
