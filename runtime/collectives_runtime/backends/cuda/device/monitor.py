"""What a group's work on the GPU is doing, read from pinned host memory without calling CUDA."""

import ctypes
import threading

import cupy

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.backends.cuda.nccl.communicator import NcclLibrary
from collectives_runtime.faults import clock
from collectives_runtime.faults.diagnosis import Cause, Fault
from collectives_runtime.faults.health import Health
from collectives_runtime.faults.wording import counts_differ, slice_is_outside

from . import driver
from .memory import DeviceMemory

#: A call that stands still this long is worth asking NCCL about.
_SUSPICIOUS_SECONDS = 1.0
#: How long the watchdog gets to report a stuck NCCL call and abort it, before the backstop does.
BACKSTOP_SECONDS = 5.0
#: An eager call's mark holds its number's size, modulo this, above a bit for being inside it.
_NUMBERS = 1 << 31


class DeviceMonitor:
    def __init__(self, memory: DeviceMemory, health: Health) -> None:
        self._memory, self._health = memory, health
        self._nccl: NcclLibrary | None = None
        self._pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(abi.Status))
        self.address: int = self._pinned.ptr
        ctypes.memset(self.address, 0, ctypes.sizeof(abi.Status))
        self.status = abi.Status.from_address(self.address)

        self._counts = cupy.ndarray((2,), "uint64")
        memory.kernels.zero(self._counts)
        self._number = ctypes.c_int64()
        pointers = map(ctypes.c_uint64, (self.address, self._counts.data.ptr))
        self._mark = driver.Launcher(
            memory.function(KernelVariant("mark")), 1, 1, *pointers, self._number
        )
        self._seen_marks, self._seen_since = self._marks(), 0.0
        self._marks_at_abort: tuple[int, ...] | None = None
        #: Kept, because an aborted call ends as if it had succeeded.
        self._nccl_fault: Fault | None = None
        self._stopped = threading.Event()

    def attach(self, nccl: NcclLibrary) -> None:
        self._nccl = nccl
        threading.Thread(target=self._backstop, name="collectives-backstop", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def address_of(self, field: str) -> int:
        return self.address + getattr(abi.Status, field).offset

    def mark_address(self, *, is_transfer: bool) -> int:
        return self.address_of("nccl_transfer" if is_transfer else "nccl_collective")

    def mark(self, stream: int, *, is_inside: bool) -> None:
        """NCCL has no deadline, so mark on the stream where its work starts and ends."""
        number = self._health.recorder.current
        if driver.capture_id(stream):  # every replay would write the same word, and look stuck
            self._number.value = number
            self._mark.launch(stream)
        else:
            word = self.mark_address(is_transfer=number < 0)
            driver.write_word(stream, word, abs(number) % _NUMBERS * 2 + is_inside)

    def poll(self) -> Fault | None:
        status, members = self.status, self._health.members
        if status.fault == abi.MISMATCH:
            return Fault(Cause.MISMATCH, status.number)
        if status.fault == abi.DEADLINE:
            absent = tuple(rank for at, rank in enumerate(members) if status.absent >> at & 1)
            return Fault(Cause.DEADLINE, status.number, absent)
        if status.fault:
            return self._refusal()
        if not self._nccl_fault and (cause := self._nccl_trouble()):
            self._nccl_fault = Fault(cause, self._number_in_nccl(), started=self.started)
        return self._nccl_fault

    def abort(self) -> None:
        if self._marks_at_abort is None:
            self._marks_at_abort = self._marks()
        self.status.abort = 1
        if self._nccl:
            self._nccl.abort()

    def _refusal(self) -> Fault:
        status, (position, index, start, size) = self.status, self.status.refused
        sender = self._health.members[position]
        if status.fault == abi.OTHER_COUNT:
            detail = counts_differ(sender, self._health.rank, size, due=start)
            return Fault(Cause.COUNTS, status.number, detail=detail)
        array = "x" if status.fault == abi.OUTSIDE_INPUT else "out"
        detail = slice_is_outside(sender, index, array, start, size)
        return Fault(Cause.RANGE, status.number, detail=detail)

    def _marks(self) -> tuple[int, ...]:
        """Of graphs, of eager collectives, and of eager transfers. Each is odd inside a call."""
        return self.status.nccl_marks, self.status.nccl_collective, self.status.nccl_transfer

    def _number_in_nccl(self) -> int:
        _, collective, transfer = self._marks()
        if collective % 2:
            return _unwrapped(collective, self._health.recorder.count)
        if transfer % 2:
            return -_unwrapped(transfer, self._health.recorder.transfer_count)
        return self.status.nccl_number

    def _seconds_in_nccl(self) -> float:
        """How long the GPU has been seen inside its current NCCL call."""
        marks, now = self._marks(), clock.now()
        if marks != self._seen_marks:
            self._seen_since, self._seen_marks = now, marks
        return now - self._seen_since if _is_inside(marks) else 0.0

    def _nccl_trouble(self) -> Cause | None:
        waited = self._seconds_in_nccl()
        if waited > self._health.timeout:
            return Cause.DEADLINE
        if waited > _SUSPICIOUS_SECONDS and self._nccl and self._nccl.has_failed():
            return Cause.CONNECTION
        return None

    def _backstop(self) -> None:
        """Garbage collection can strike in the watchdog's thread, and freeing GPU memory waits for
        the very NCCL call that it was about to abort. Only one thread collects at a time, so a
        second one, which takes none of the watchdog's locks, is always free."""
        while not self._stopped.wait(_SUSPICIOUS_SECONDS):
            waited = self._seconds_in_nccl()
            if waited > self._health.timeout + BACKSTOP_SECONDS:
                self.poll()
                self.abort()
            elif not waited and (self._health.failed_at is not None or not self._health.monitor):
                return

    def is_idle(self) -> bool:
        memory = self._memory
        with memory.streams.scope(()):
            if not memory.order.is_idle(memory.stream()):
                return False
            # Graphs may be running on streams that we have never seen. This cannot be interrupted,
            # which is why the known streams are polled first.
            memory.synchronize()
        return True

    @property
    def started(self) -> int:
        return self.status.nccl_started + self.status.nccl_collective // 2

    @property
    def lost_results(self) -> bool:
        return bool(self.status.fault or self._nccl_was_cut())

    def has_lost(self, number: int) -> bool:
        if self.status.fault and number >= self.status.number:
            return True
        if not self._nccl_was_cut():
            return False
        assert self._marks_at_abort
        latest = self._marks_at_abort[1]
        return number > _unwrapped(latest, self._health.recorder.count) - latest % 2

    def _nccl_was_cut(self) -> bool:
        marks, at_abort = self._marks(), self._marks_at_abort
        return at_abort is not None and (_is_inside(marks) or marks != at_abort)


def _is_inside(marks: tuple[int, ...]) -> bool:
    return any(mark % 2 for mark in marks)


def _unwrapped(mark: int, latest: int) -> int:
    return latest - (latest - mark // 2) % _NUMBERS
