"""A group of one on a GPU."""

from functools import cached_property

import cupy
import numpy as np

from collectives_runtime.algorithms.catalog import MAX_THREADS, LaunchDimensions
from collectives_runtime.algorithms.launch_dimensions import MAX_BLOCKS, UNSHARED_BLOCKS
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.local import LocalBackend
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Ragged, Routing

from . import abi
from .backend import ragged_thunk
from .launches import Peers
from .ragged import fits_ragged_kernel

#: Covers the counter, the offers and the flags. With no peers the rest is never touched.
_WORKSPACE_BYTES = 64 * (abi.MAX_SLICES + MAX_BLOCKS)


class AloneOnDevice(LocalBackend):
    """Slices that only the GPU knows need our kernel here too, or the host would wait for them."""

    def __init__(self, order: DeviceOrder) -> None:
        super().__init__(order.memory)
        self._order = order

    @cached_property
    def _peers(self) -> Peers:
        order, words = self._order, np.zeros(_WORKSPACE_BYTES // 8, np.uint64)
        words[0] = 1 << abi.SHARE_BITS
        with order.memory.streams.setting_up():
            self._workspace = cupy.asarray(words)
        return Peers(0, [self._workspace.data.ptr], order.monitor.address, Topology())

    def takes(self, routing: Routing) -> bool:
        return fits_ragged_kernel(routing) if isinstance(routing, Ragged) else True

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        if not isinstance(routing, Ragged):
            return super().prepare(call, routing, dimensions)
        grid = LaunchDimensions("ragged", UNSHARED_BLOCKS, MAX_THREADS)
        return ragged_thunk(call, routing, grid, self._peers, self._order)
