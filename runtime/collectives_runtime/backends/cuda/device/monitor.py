"""What a group's work on the GPU is doing, read from pinned host memory without calling CUDA."""

import ctypes
import threading
import weakref
from functools import partial
from typing import NoReturn

from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.comparison import CallComparison
from collectives_runtime.faults.diagnosis import SAME_GRAPHS, Cause, Fault
from collectives_runtime.faults.health import Health, backoff
from collectives_runtime.faults.wording import bad_expert, bad_slice, counts_differ
from collectives_runtime.memory.streams import Request

from . import driver, ipc
from .connecting import await_connections
from .memory import DeviceMemory
from .watch import Watch

#: How long the watchdog gets to report a stuck NCCL call and abort it, before the backstop does.
BACKSTOP_SECONDS = 5.0
_BACKSTOP_NAP_SECONDS = 1.0

_in_this_process: weakref.WeakSet["DeviceMonitor"] = weakref.WeakSet()


class DeviceMonitor:
    def __init__(self, memory: DeviceMemory, health: Health, share: int) -> None:
        """`share` is this rank's blocks on a GPU that it shares, or else 0."""
        self._memory, self._health = memory, health
        self.address = memory.pinned_slots.take(self)
        ctypes.memset(self.address, 0, ctypes.sizeof(abi.Status))
        self.status = abi.Status.from_address(self.address)
        #: native/queue.h's Queue.
        self.queue = native.Queue(
            device=memory.streams.native,
            status=self.address,
            share=share,
            timer=health.recorder.timer,
            explain=self._explain,
            after_failure=self._after_failure,
            await_connections=partial(await_connections, memory.streams.native.connecting, health),
        )
        self.watches: list[Watch] = []
        health.comparison = self.comparison = CallComparison(health)
        #: Kept, because an aborted call ends as if it had succeeded.
        self._trouble: Fault | None = None
        self._backstop: threading.Thread | None = None
        _in_this_process.add(self)

    def watch_nccl(self, watch: Watch) -> None:
        self.watches.append(watch)
        if self.status.abort:  # while it was connecting
            watch.abort()
        if not self._backstop:
            self._backstop = threading.Thread(
                target=self._stand_by, name="collectives-backstop", daemon=True
            )
            self._backstop.start()

    def poll(self) -> Fault | None:
        status, members = self.status, self._health.members
        if not status.fault or self._trouble:
            for watch in self.watches:
                self._trouble = self._trouble or watch.trouble()
            return self._trouble
        absent = tuple(rank for at, rank in enumerate(members) if status.absent >> at & 1)
        if status.fault == abi.MISMATCH:
            if status.number < 0:
                return Fault(Cause.MISMATCH, status.number, absent)
            return Fault(Cause.MISMATCH, status.number, detail=SAME_GRAPHS)
        if status.fault == abi.SIDE_BY_SIDE:
            return Fault(Cause.SIDE_BY_SIDE, status.number)
        if status.fault == abi.DEADLINE:
            return Fault(Cause.DEADLINE, status.number, absent)
        return self._refusal()

    def abort(self) -> None:
        self.status.abort = 1
        for watch in self.watches:
            watch.abort()

    def is_idle(self) -> bool:
        """Of the group's collectives and the current streams. Pending transfers do not count."""
        streams = self._memory.streams
        with streams.scope(()):
            if not (self.queue.is_idle() and streams.are_idle()):
                return False
            streams.native.take_finished()
            streams.native.parked.clear()
            ipc.free_retired(nothing_waits_for_peers)
        return True

    def may_be_waiting(self) -> bool:
        """Nothing tells whether a graph is running."""
        return self.queue.was_captured or not self.queue.is_idle()

    @property
    def started(self) -> int:
        return sum(watch.started for watch in self.watches)

    @property
    def lost_results(self) -> bool:
        is_cut = self.status.fault or any(watch.was_cut for watch in self.watches)
        return bool(is_cut) or self.comparison.first_in_doubt() is not None

    def has_lost(self, number: int) -> bool:
        if self.status.fault and number >= self.status.number:
            return True
        if (first := self.comparison.first_in_doubt()) is not None and number >= first:
            return True
        return any(watch.has_lost(number) for watch in self.watches)

    def _refusal(self) -> Fault:
        status, (position, index, start, size) = self.status, self.status.refused
        sender = self._health.members[position]
        if status.fault == abi.OTHER_COUNT:
            detail = counts_differ(sender, self._health.rank, size, due=start)
            return Fault(Cause.COUNTS, status.number, detail=detail)
        if status.fault == abi.NO_SUCH_EXPERT:
            return Fault(Cause.RANGE, status.number, detail=bad_expert(sender, index, start, size))
        if status.fault == abi.NOT_MAPPED:
            detail = f"the buffers of rank {sender} could not be mapped; pass algorithm='nccl'"
            return Fault(Cause.RANGE, status.number, detail=detail)
        array = "x" if status.fault == abi.OUTSIDE_INPUT else "out"
        overlaps = status.fault == abi.OVERLAPPING
        detail = bad_slice(sender, index, array, start, size, overlaps=overlaps)
        return Fault(Cause.RANGE, status.number, detail=detail)

    def _explain(self, error: int) -> NoReturn:
        if error > 0:
            driver.raise_error(error)
        self._health.check()  # if the watchdog aborted NCCL under us, its report says why
        raise CollectiveError(f"NCCL failed with error {-error}; NCCL_DEBUG=WARN shows why")

    def _after_failure(self, request: Request, number: int) -> None:
        """A collective that ended before the failure keeps its result."""
        self._health.poll()
        for _ in backoff():  # the failure has ended all waits on the GPU
            if request.is_completed():
                break
        if number < 0 or self.has_lost(number):
            self._health.check()

    def _stand_by(self) -> None:
        """Garbage collection can strike in the watchdog's thread, and freeing GPU memory waits for
        the very NCCL call that it was about to abort. Only one thread collects at a time, so a
        second one, which takes none of the watchdog's locks, is always free."""
        health, nap = self._health, threading.Event()
        while not nap.wait(_BACKSTOP_NAP_SECONDS):
            waited = max(watch.seconds_stuck() for watch in self.watches)
            if waited > health.timeout + BACKSTOP_SECONDS:
                self.poll()
                self.abort()
            elif not waited and (health.failed_at is not None or not health.monitor):
                return


def nothing_waits_for_peers() -> bool:
    """On this process's GPUs, outside graphs."""
    return all(
        monitor.queue.is_idle() and all(watch.is_idle() for watch in monitor.watches)
        for monitor in list(_in_this_process)
    )
