"""One GPU's memory."""

import contextlib
import functools
import math
from collections.abc import Iterator

import cupy
import numpy as np

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import compile_ahead
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.health import backoff
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region

from . import discovery, driver
from .graph_scratch import GraphScratch
from .local_kernels import COMMON_KERNELS, DeviceKernels
from .slots import Slots
from .streams import DeviceStreams


@functools.cache
def device_memory(device: int) -> "DeviceMemory":
    """One for each GPU, shared by all groups."""
    compile_ahead(COMMON_KERNELS, discovery.architecture(device))
    driver.make_context(device)
    return DeviceMemory(device)


class DeviceMemory(Memory):
    xp, is_device = cupy, True
    streams: DeviceStreams
    kernels: DeviceKernels

    def __init__(self, device: int) -> None:
        self.device, self.streams = device, DeviceStreams(device)
        self.kernels = DeviceKernels(self.streams, self.scratch)
        self.pinned_slots = Slots(cupy.cuda.alloc_pinned_memory)
        self.device_slots = Slots(cupy.cuda.Memory)
        self.of_graphs = GraphScratch(self.streams)
        self._stand_ins_of_graphs: list[Array] = []

    def make_current(self) -> None:
        self.streams.make_current()

    def view_as(self, raw: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return cupy.ndarray(shape, dtype, raw.data)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def is_dense(self, array: Array) -> bool:
        # A misaligned element would fault in NCCL or a user's kernel.
        return array._c_contiguous and not array.data.ptr % array.itemsize

    @contextlib.contextmanager
    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[Array]:
        stream = self.streams.current()
        if not driver.is_capturing(stream):
            yield self.allocate(shape, dtype)  # the pool reuses it only on this stream
            return
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        with self.of_graphs.lease(stream, nbytes) as pointer:
            yield cupy.ndarray(shape, dtype, pointer)

    def stand_in(self, like: Array) -> Array:
        if not self.streams.is_capturing():
            return super().stand_in(like)
        with driver.relaxed_capture():
            self._stand_ins_of_graphs.append(super().stand_in(like))
        return self._stand_ins_of_graphs[-1]

    def is_borrowed(self, region: Region) -> bool:
        """Whether it is a view of another library's array."""
        return not region.shifts and isinstance(region.view.data.mem, cupy.cuda.UnownedMemory)

    def from_host(self, values: np.ndarray) -> Array:
        self.streams.refuse_capture()
        return cupy.asarray(values)

    def to_host(self, array: Array) -> np.ndarray:
        self.streams.refuse_capture()
        for _ in backoff():  # a copy that waits would keep Ctrl-C and other threads' launches out
            if cupy.cuda.get_current_stream().done:
                break
        return array.get()

    def _check_resident(self, region: Region, name: str) -> None:
        if not isinstance(region.view, cupy.ndarray):
            raise ArgumentError(
                f"{name} is on the host, but this call works on a GPU; copy it there with "
                "cupy.asarray, or use cc.init(backend='host')"
            )
        if len(region.shifts) > abi.MAX_COPY_SHIFTS:
            raise ArgumentError(
                f"{name} has {len(region.shifts)} starts on the GPU, and the limit is "
                f"{abi.MAX_COPY_SHIFTS}; pass some as ints"
            )
        for array in (region.view, *[shift.start for shift in region.shifts]):
            if array.data.device_id != self.device and array.size:
                raise ArgumentError(
                    f"{name} is on GPU {array.data.device_id}, but this rank uses GPU "
                    f"{self.device}; move it there, or pass device= to cc.init"
                )
