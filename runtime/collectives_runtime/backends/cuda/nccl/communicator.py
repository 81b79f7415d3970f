"""One communicator of NCCL's: a group's, or that of one direction between two ranks."""

import atexit
import ctypes
import enum
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from collectives_runtime.backends.cuda.device import driver
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.device.slots import SLOT_BYTES
from collectives_runtime.backends.cuda.extension import LaunchArguments, launch_natively, native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.faults import clock
from collectives_runtime.faults.lingering import lingering_at_exit

from . import library
from .watch import NcclWatch

#: How long an exiting process waits for NCCL to end its communicators.
_ENDING_SECONDS = 3

#: A peer, the start of some bytes, and their length.
Span = tuple[int, int, int]

_ending: set[threading.Thread] = set()


class NcclCall(enum.IntEnum):
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, SENDS_AND_RECVS = range(6)


class NcclCommunicator:
    def __init__(
        self, order: DeviceOrder, identity: bytes, rank: int, size: int, peer: int | None = None
    ) -> None:
        """Collective, within `setting_up`, once all ranks are known to be on their way. A
        direction's names the position of its `peer`."""
        memory, health = order.memory, order.health
        self._streams, self._health, self._size = memory.streams, health, size
        self._is_ending = threading.Lock()
        kind = abi.GroupMarks if peer is None else abi.Marks
        if peer is None:
            self._pinned = cupy.cuda.alloc_pinned_memory(ctypes.sizeof(kind))
        marks = self._pinned.ptr if peer is None else memory.pinned_slots.take(self)
        counts = memory.device_slots.take(self)
        ctypes.memset(marks, 0, ctypes.sizeof(kind))
        self.marks: Any = kind.from_address(marks)
        runtime.memsetAsync(counts, 0, SLOT_BYTES, self._streams.current())
        with health.blocking():
            self._handle = library.init_rank(identity, rank, size)
        #: native/nccl.h's Communicator.
        self.native = native.Communicator(
            queue=order.queue,
            find=library.address_of,
            handle=self._handle,
            rank=rank,
            size=size,
            marks=marks,
            counts=counts,
        )
        #: By rank: whether a message has come from it, and whether one has gone to it.
        self.is_connected = np.zeros((size, 2), bool)
        self.is_connected[rank] = True
        self.watch = NcclWatch(self.marks, self, health, peer)
        order.monitor.watch_nccl(self.watch)

    def launcher(
        self,
        collective: NcclCall,
        count: int = 0,
        *,
        codes: tuple[int, int] = (0, 0),
        root: int = 0,
        sends: Sequence[Span] = (),
        recvs: Sequence[Span] = (),
        fingerprint: int | None = None,
    ) -> object:
        """With sends and recvs, at most one each way for a peer, `count` is the bytes of the
        output to clear. It declines those while a direction is not marked as connected.
        Without a call's `fingerprint` it is only a step, which is neither watched nor compared."""
        slices = np.zeros((self._size, 2, 2), np.int64)
        for side, spans in enumerate((sends, recvs)):
            for peer, start, length in spans:
                slices[peer, side] = start, length
        marking = fingerprint is not None, fingerprint or 0
        return self.native.launcher(
            collective, *marking, count, *codes, root, slices.tobytes(), self.is_connected
        )

    def warm_up(self, launcher: object, address: int) -> None:
        """Within `setting_up`. NCCL loads its kernels and connects in a first call, which blocks
        the host. So make one now, on scratch memory, while the peers are known to make it too."""
        launch = LaunchArguments(self._streams.current(), self._health.current)
        with self._health.blocking():
            launch_natively(launcher, launch, [(address,)], [(address,)])
            runtime.streamSynchronize(launch.stream)

    def has_failed(self) -> bool:
        return not self._is_ending.locked() and library.has_failed(self._handle)

    def abort(self) -> None:
        self._end(library.abort)

    def close(self) -> None:
        self._end(library.destroy)

    def _end(self, ending: Callable[[int], None]) -> None:
        """In a thread, because both ways to end can block. Only the first to get there does it."""
        if not self._is_ending.acquire(blocking=False):
            return
        self.native.has_ended = True

        def run() -> None:
            self._streams.make_current()
            # NCCL crashes if it is still ending when the CUDA runtime inside it is unloaded.
            with lingering_at_exit(_ENDING_SECONDS), driver.relaxed_capture():
                ending(self._handle)
            _ending.discard(thread)

        _ending.add(
            thread := threading.Thread(target=run, name="collectives-nccl-end", daemon=True)
        )
        thread.start()


@atexit.register
def _let_communicators_end() -> None:
    deadline = clock.now() + _ENDING_SECONDS
    for thread in _ending.copy():
        thread.join(max(0, deadline - clock.now()))
