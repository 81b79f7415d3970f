"""The order of a group's collectives on a GPU, which native/queue.c keeps."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
from cupy.cuda import runtime

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.algorithms.launch_dimensions import resident_blocks
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.cuda.nccl.settings import uses_loopback
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.address_computation import AddressComputationThunk
from collectives_runtime.execution.order import Order
from collectives_runtime.execution.schedulers import Regions, Scheduler
from collectives_runtime.memory.streams import Request
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.calls import Call

from . import driver, ipc
from .memory import DeviceMemory
from .monitor import DeviceMonitor
from .streams import foreign_stream, using_stream


def tells_arrival(call: Call, dimensions: LaunchDimensions) -> bool:
    """Whether it may be so large on some rank that its stream waits: see native/arrivals.h."""
    # No rank's operands and results are more than twice the pieces of all.
    most_bytes = 2 * sum(info.nbytes for info in call.operands)
    most_bytes *= call.group_size if call.spec.fans_out else 1
    may_be_large = call.spec.is_uneven or most_bytes >= native.LARGE_CALL_BYTES
    return bool(dimensions.kernel and may_be_large)


class DeviceOrder(Order):
    """It takes nothing from the GPU until a call does. It is also one of its lanes' `native`."""

    def __init__(self, bootstrap: Bootstrap, memory: DeviceMemory, topology: Topology) -> None:
        super().__init__(bootstrap)
        self.memory, self.topology = memory, topology
        self._share = resident_blocks(topology) if topology.ranks_per_gpu > 1 else 0
        self.health.monitor = self.monitor = DeviceMonitor(memory, self.health, self._share)
        self._buffers: dict[tuple[str, int], Any] = {}
        self.queue = self.monitor.queue
        self.set_timeout(self.health.timeout)

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        self.monitor.status.timeout_ns = int(seconds * 1e9)

    def schedule(
        self, call: Call, thunk: AddressComputationThunk, dimensions: LaunchDimensions
    ) -> Scheduler:
        if thunk.blocks_host:
            return super().schedule(call, thunk, dimensions)
        if dimensions.kernel:  # a list's later parts may have larger grids than its first
            blocks = self._share if len(thunk.pairings) > 1 else dimensions.blocks or 0
        else:
            blocks = self._share if dimensions.algorithm == "nccl" and not uses_loopback() else 0
        return _OnStream(thunk, self, blocks, tells_arrival(call, dimensions))

    def tell_arrival(self) -> None:
        """At all calls so far, on the current stream. It waits for nobody."""
        launch = self.memory.streams.launch(self.health.recorder.count, None, 0, is_async=False)
        self.queue.enter(launch, 0, True)

    def pack_natively(self, inner: object, bucket: Bucket) -> object:
        if not bucket.row_bytes:
            return None
        launcher_on = partial(self.memory.kernels.packing_launcher, inner, bucket)
        return self.with_buffer("packed", launcher_on)

    @contextlib.contextmanager
    def as_one_call(self, arrays: object, nbytes: int) -> Iterator[None]:
        launch = self.memory.streams.launch(0, arrays, nbytes, is_async=False)
        self.queue.enter(launch, self._share)
        try:
            yield
        finally:
            self.queue.leave(launch._replace(are_all_tensors=False))  # the program is among them

    def with_buffer(
        self, purpose: str, launcher_on: Callable[[Callable[[int], int]], object]
    ) -> object:
        """A launcher on scratch memory that the group's collectives use in turn. `launcher_on`
        makes one from a function that gives the address of so many bytes."""

        def buffer(stream: int | None, nbytes: int) -> int:
            key = purpose, 1 << (nbytes - 1).bit_length()
            with self.memory.streams.scope(()), driver.relaxed_capture():
                if stream:  # which is capturing
                    with self.memory.of_graphs.lease(stream, key[1], (id(self), purpose)) as lent:
                        return lent.ptr
                if key not in self._buffers:
                    self._buffers[key] = cupy.cuda.Memory(key[1])
            return self._buffers[key].ptr

        eager = launcher_on(partial(buffer, None))
        return native.for_graphs(eager, self.queue, lambda s: launcher_on(partial(buffer, s)))

    def finish(self) -> None:
        """Graphs may be running on streams that we have never seen. Waiting for the whole GPU
        cannot be interrupted, so the known streams are polled first."""
        if self.queue.was_captured and self.health.monitor and not self.health.refusal:
            self.health.wait(self.monitor.is_idle, deadline=False)  # each call has its own
            with self.memory.streams.scope(()):
                runtime.deviceSynchronize()

    def finish_at_exit(self) -> None:
        with contextlib.suppress(CollectiveError), self.health.serving(0, in_background=True):
            self.finish()

    def leave(self) -> None:
        if self._buffers:
            ipc.retire(self._buffers, lambda: True)
            self._buffers = {}


class _OnStream(Scheduler):
    """A blocking call goes to the current stream, and a non-blocking one to the group's own."""

    starts_natively = True

    def __init__(self, thunk: AddressComputationThunk, order: DeviceOrder, *footprint: int) -> None:
        """`footprint` is that of native/queue.c."""
        self._thunk, self._order, self._queue = thunk, order, order.queue
        self._footprint = footprint
        self.pairings, self.follows_device_offsets = (
            thunk.pairings,
            thunk.inner.follows_device_offsets,
        )
        self.native = thunk.native and self._queue.launcher(thunk.native, *footprint)

    def run(self, inputs: Regions, outputs: Regions) -> None:
        self._launch(inputs, outputs, is_async=False)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        return self._launch(inputs, outputs, is_async=True)

    def _launch(self, inputs: Regions, outputs: Regions, *, is_async: bool) -> Request:
        order, regions = self._order, (*inputs, *outputs)
        if self._thunk.meets_on_host:
            order.lanes.drain(None)
        nbytes = sum(region.view.nbytes for region in regions)
        launch = order.memory.streams.launch(
            order.health.current, regions, nbytes, is_async=is_async
        )
        stream = self._queue.enter(launch, *self._footprint)
        with using_stream(foreign_stream(stream)) if is_async else contextlib.nullcontext():
            self._thunk.launch(inputs, outputs, stream)
        return self._queue.leave(launch._replace(stream=stream))
