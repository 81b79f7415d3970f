"""Our kernels, over the memory that the GPUs of one host map from each other."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import cupy
import numpy as np

from collectives_runtime.algorithms.catalog import KERNEL_ALGORITHMS, LaunchDimensions, shakes_hands
from collectives_runtime.algorithms.choice import KERNELS
from collectives_runtime.algorithms.launch_dimensions import Traffic
from collectives_runtime.backends.cuda.device.driver import Launcher
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.interface import Backend
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import FusedReduction, Reduction, Routing

from . import abi
from .compiler import KernelVariant
from .launches import Peers, arguments_for, variant_for
from .ragged import RaggedThunk, fits_ragged_kernel, ragged_variant
from .thunks import KernelThunk, ListThunk
from .workspace import MappingFailed, PeerMemory


class KernelBackend(Backend):
    name, algorithms = KERNELS, KERNEL_ALGORITHMS

    def __init__(
        self, memory: DeviceMemory, map_peers: Callable[[], PeerMemory], health: Health
    ) -> None:
        self._memory, self._map_peers, self._health = memory, map_peers, health
        self.is_open = False
        self.obstacle: str | None = None

    def open(self) -> None:
        try:
            with self._memory.streams.scope(()):
                self.peer_memory, self.is_open = self._map_peers(), True
        except MappingFailed as error:
            self.obstacle = str(error)

    def why_not(self, call: Call) -> str | None:
        is_collective = call.links is None
        return self.obstacle if is_collective else "every rank takes part in a call of our kernels"

    def takes(self, routing: Routing) -> bool:
        return isinstance(routing, Reduction) or fits_ragged_kernel(routing)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        memory, peers = self._memory, self.peer_memory.peers
        if dimensions.algorithm == "ragged":
            return ragged_thunk(call, routing, dimensions, peers, memory, self._health)
        thunk = self._launches(call, routing, dimensions)
        is_left_out = routing.op and call.result(peers.position) is None
        return _DroppingResult(thunk, memory) if is_left_out else thunk

    def prepare_bucket(
        self, bucket: Bucket, routing: Routing, dimensions: LaunchDimensions
    ) -> Thunk | None:
        # In other calls a thread has a packet for each rank, and would look each one up.
        if dimensions.algorithm != "one-shot" or not bucket.call.spec.has_one_total:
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

    def allocate(self, nbytes: int) -> Array | None:
        if not self.is_open:
            return None
        with self._memory.streams.scope(()):
            own = self.peer_memory.allocate(nbytes)
            return cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(own, 0))

    def release(self, raw: Array) -> None:
        if self.is_open:
            with self._memory.streams.scope(()):
                self.peer_memory.remove(raw.data.ptr)

    def close(self) -> None:
        if self.is_open:
            with self._memory.streams.scope(()):
                self.peer_memory.close()

    def _launches(
        self, call: Call, routing: Routing, dimensions: LaunchDimensions, *members: abi.List
    ) -> KernelThunk:
        peers = self.peer_memory.peers
        variant = replace(variant_for(call, routing, dimensions, peers), listed=bool(members))
        launch = _launcher_of(variant, dimensions, self._memory)
        every = arguments_for(call, routing, dimensions, peers)
        translation = self.peer_memory.translation if shakes_hands(dimensions.algorithm) else None
        launches = [launch(arguments, *members) for arguments in every]
        return KernelThunk(launches, self._memory, self._health.recorder, translation)


def ragged_thunk(
    call: Call,
    routing: Routing,
    dimensions: LaunchDimensions,
    peers: Peers,
    memory: DeviceMemory,
    health: Health,
) -> Thunk:
    launch = _launcher_of(ragged_variant(call, routing), dimensions, memory)
    return RaggedThunk(call, routing, launch, peers, memory, health.recorder)


def _launcher_of(
    variant: KernelVariant, dimensions: LaunchDimensions, memory: DeviceMemory
) -> Callable[..., Launcher]:
    """Loads the kernel, and gives a function of its arguments."""
    grid = dimensions.blocks or 1, dimensions.threads or 1
    return partial(Launcher, memory.function(variant), *grid, early=memory.launches_early)


class _DroppingResult(Thunk):
    """Our kernels give every rank the total, even where only a root wants it."""

    follows_device_offsets = True

    def __init__(self, inner: Thunk, memory: DeviceMemory) -> None:
        self._inner, self._memory = inner, memory

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        with self._memory.scratch(inputs[0].view.shape, inputs[0].view.dtype) as unwanted:
            self._inner.launch(inputs, [Region(unwanted)], stream)
