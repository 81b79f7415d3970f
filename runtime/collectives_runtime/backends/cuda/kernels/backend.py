"""Our kernels, over the memory that the GPUs of one host map from each other."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np

from collectives_runtime.algorithms.catalog import KERNEL_ALGORITHMS, LaunchDimensions
from collectives_runtime.algorithms.choice import KERNELS
from collectives_runtime.algorithms.launch_dimensions import Traffic
from collectives_runtime.backends.cuda.device import discovery, ipc
from collectives_runtime.backends.cuda.device.driver import Launcher, raise_error
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.monitor import nothing_waits_for_peers
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.interface import Backend, compare_calls
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.experts import TokenRouting
from collectives_runtime.ops.routes import FusedReduction, Reduction, Routing

from . import abi
from .compiler import KernelVariant
from .launches import LaunchAddresses, Peers, arguments_for, variant_for
from .ragged import RaggedThunk, fits_ragged_kernel, ragged_variant
from .thunks import KernelThunk, ListThunk
from .tokens import TokenThunk
from .workspace import PeerMemory


class KernelBackend(Backend):
    name, algorithms = KERNELS, KERNEL_ALGORITHMS

    def __init__(self, order: DeviceOrder) -> None:
        self._order, self._memory, self._health = order, order.memory, order.health
        self.is_open = False
        self.obstacle: str | None = None

    def needs_opening(self, call: Call) -> bool:
        return not (self.is_open or self.obstacle)

    def open(self, call: Call) -> None:
        compare_calls(self._order.bootstrap, call)()
        if not self._memory.streams.is_capturing():
            ipc.free_retired(nothing_waits_for_peers)
        try:
            self.peer_memory, self.is_open = PeerMemory(self._order), True
        except ipc.MappingFailed as error:
            self.obstacle = str(error)
            self._warn(f"group {list(self._health.members)} falls back to NCCL, because {error}")
        if self._order.topology.ranks_per_gpu > 1 and not discovery.has_mps(self._memory.device):
            self._warn(
                "ranks share a GPU without MPS, so they take turns on it and each call needs "
                "milliseconds; `collectives run` starts MPS for you"
            )

    def why_not(self, call: Call) -> str | None:
        is_collective = call.links is None
        return self.obstacle if is_collective else "every rank takes part in a call of our kernels"

    def takes(self, routing: Routing) -> bool:
        return isinstance(routing, Reduction) or fits_ragged_kernel(routing)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        memory, peers = self._memory, self.peer_memory.peers
        if dimensions.kernel and dimensions.kernel.is_ragged:
            return ragged_thunk(call, routing, dimensions, peers, self._order)
        thunk = self._launches(call, routing, dimensions)
        is_left_out = routing.op and call.result(peers.position) is None
        return _DroppingResult(thunk, memory) if is_left_out else thunk

    def prepare_bucket(
        self, bucket: Bucket, routing: Routing, dimensions: LaunchDimensions
    ) -> Thunk | None:
        # In other calls a thread has a packet for each rank, and would look each one up.
        algorithm = dimensions.kernel
        if not (algorithm and algorithm.takes_members and bucket.call.spec.has_one_total):
            return None
        members = abi.List.of(bucket)
        kernel = self._launches(bucket.call, routing, dimensions, members)
        return ListThunk(kernel, [members], (members.count, members.count), self._memory)

    def prepare_fused(
        self, call: Call, routing: FusedReduction, dimensions: LaunchDimensions
    ) -> Thunk | None:
        if not Traffic.of(call, routing).fuses_on(dimensions):
            return None
        kernel = self._launches(call, routing, dimensions)
        return ListThunk.fused(kernel, routing.epilogue, self._memory)

    def prepare_tokens(
        self, call: Call, routing: TokenRouting, dimensions: LaunchDimensions
    ) -> Thunk:
        def load(variant: KernelVariant, name: str, *parameters: Any) -> KernelThunk:
            launch = _launcher_of(variant, dimensions, self._order, name)
            return self._thunk_of([launch(*parameters)], dimensions)

        return TokenThunk(call, routing, dimensions, self.peer_memory.peers, self._memory, load)

    def allocate(self, nbytes: int) -> Array | None:
        if not self.is_open:
            return None
        own = self.peer_memory.allocate(nbytes)
        with self._memory.streams.scope(()):
            return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(own, 0))

    def release(self, raw: Array) -> None:
        if self.is_open:
            self.peer_memory.remove(raw.data.ptr)

    def close(self) -> None:
        if self.is_open:
            self.peer_memory.close()

    def _warn(self, message: str) -> None:
        if self._health.position == 0:
            warnings.warn(message, stacklevel=1)

    def _launches(
        self, call: Call, routing: Routing, dimensions: LaunchDimensions, *members: abi.List
    ) -> KernelThunk:
        peers = self.peer_memory.peers
        variant = replace(variant_for(call, routing, dimensions, peers), listed=bool(members))
        launch = _launcher_of(variant, dimensions, self._order)
        every = arguments_for(call, routing, dimensions, peers)
        return self._thunk_of([launch(arguments, *members) for arguments in every], dimensions)

    def _thunk_of(self, launches: Sequence[Launcher], dimensions: LaunchDimensions) -> KernelThunk:
        shakes_hands = dimensions.kernel and dimensions.kernel.shakes_hands
        translation = self.peer_memory.translation if shakes_hands else None
        return KernelThunk(launches, self._memory, self._health.recorder, translation)


def ragged_thunk(
    call: Call, routing: Routing, dimensions: LaunchDimensions, peers: Peers, order: DeviceOrder
) -> Thunk:
    launch = _launcher_of(ragged_variant(call, routing), dimensions, order)
    return RaggedThunk(call, routing, launch, peers, order.memory, order.health.recorder)


def _launcher_of(
    variant: KernelVariant, dimensions: LaunchDimensions, order: DeviceOrder, name: str = ""
) -> Callable[..., Launcher]:
    """Loads the kernel, and gives a function of its arguments."""
    kernels, grid = order.memory.kernels, (dimensions.blocks or 1, dimensions.threads or 1)
    function = kernels.function(variant, name)
    return partial(_OnWorkspace, order.queue, function, *grid, early=kernels.launches_early)


class _OnWorkspace(Launcher):
    """Goes by way of native/graphs.c, which tells the kernel whether to lock the workspace."""

    def __init__(self, queue: object, *launch: Any, early: bool) -> None:
        super().__init__(*launch, early=early)
        self._queue = queue

    @cached_property
    def addresses(self) -> LaunchAddresses:
        return super().addresses._replace(queue=self._queue)

    def launch(self, stream: int) -> None:
        if error := native.launch_kernel(self.addresses, stream):
            raise_error(error)


class _DroppingResult(Thunk):
    """Our kernels give every rank the total, even where only a root wants it."""

    follows_device_offsets = True

    def __init__(self, inner: Thunk, memory: DeviceMemory) -> None:
        self._inner, self._memory = inner, memory

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        with self._memory.scratch(inputs[0].view.shape, inputs[0].view.dtype) as unwanted:
            self._inner.launch(inputs, [Region(unwanted)], stream)
