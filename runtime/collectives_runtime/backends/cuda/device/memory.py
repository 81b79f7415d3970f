"""One GPU's memory, and the local kernels that work on it."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import (
    HOPPER,
    KernelVariant,
    compile_module,
    native_launchers,
)
from collectives_runtime.backends.cuda.kernels.launches import local_grid
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.health import backoff
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.interface import DeviceHooks, Memory, OnArrays
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.tensors import is_tensor
from collectives_runtime.memory.windows import Region, owner_of, region_of
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.epilogues import Epilogue

from . import discovery, driver
from .background import Background, Checkpoint
from .copies import copy_arguments
from .in_flight import InFlight
from .lone_epilogues import epilogue_launch, epilogue_variant
from .streams import ForeignStream, StreamOrder, using_stream

_DLPACK_CUDA = 2
#: The share of a GPU's memory that may be kept alive for calls that have not finished.
_IN_FLIGHT_SHARE = 1 / 16


@functools.cache
def device_memory(device: int) -> "DeviceMemory":
    """One for each GPU, shared by all groups, so that all their calls keep one order."""
    return DeviceMemory(device)


class DeviceMemory(Memory):
    xp, is_device = cupy, True

    def __init__(self, device: int) -> None:
        self.device = device
        self.architecture = discovery.architecture(device)
        #: Whether a kernel can be launched while the one before it drains.
        self.launches_early = self.architecture >= HOPPER
        self.order = StreamOrder()
        # Nsight sets the first when it collects NVTX.
        self.is_profiled = "NVTX_INJECTION64_PATH" in os.environ or "COLLECTIVES_NVTX" in os.environ
        self._functions: dict[tuple[KernelVariant, str], driver.Function] = {}
        #: Scratch that graphs use, by stream and size. It never goes back to the pool.
        self._captured: dict[tuple[int, int], list[Any]] = defaultdict(list)
        #: For buckets, by size. Eager collectives run one after another, and so can share them.
        self._packed: dict[int, Any] = {}

    @functools.cached_property
    def _in_flight(self) -> InFlight:
        with self.scope(()), driver.relaxed_capture():
            return InFlight(self.order, int(runtime.memGetInfo()[1] * _IN_FLIGHT_SHARE))

    @functools.cached_property
    def background(self) -> Background:
        with self.scope(()):
            return Background(self.order)

    @functools.cached_property
    def device_hooks(self) -> DeviceHooks:  # type: ignore[override]
        with self.scope(()):
            return DeviceHooks(
                kind=_DLPACK_CUDA,
                index_=self.device,
                array_type=cupy.ndarray,
                current_stream=cupy.cuda.get_current_stream,
                order=self.order,
                held=self._in_flight.open,
                batch=ctypes.addressof(self._in_flight.limits),
                seal=self._in_flight.seal_and_pace,
                fork=self.background.fork,
                context=driver.current_context(),
                get_context=driver.address_of("cuCtxGetCurrent"),
                is_capturing=driver.address_of("cuStreamIsCapturing"),
            )

    def make_current(self) -> None:
        """Also gives a new thread its context, which the driver's calls need."""
        runtime.setDevice(self.device)

    def stream(self) -> Any:
        return cupy.cuda.get_current_stream(self.device)

    def is_capturing(self) -> bool:
        return bool(driver.capture_id(self.stream().ptr))

    def load_local_kernels(self) -> None:
        """Now, because loading waits for kernels that may be waiting for this rank."""
        for name in ("copy", "constant", "pack"):
            self.function(KernelVariant(name))

    def function(self, module: KernelVariant, name: str | None = None) -> driver.Function:
        """A loaded kernel, by default the one named after its file."""
        key = module, name or module.name
        if key not in self._functions:
            cubin = compile_module(module, self.architecture)
            with self.scope(()):
                self._functions[key] = driver.load_function(cubin, key[1])
        return self._functions[key]

    def launcher(
        self, function: driver.Function, work: int, *arguments: Any, waits: bool = False
    ) -> driver.Launcher:
        """Of a kernel that strides over `work` items, and perhaps `waits` for the one before it."""
        blocks, threads = local_grid(work)
        grid = blocks, min(work, threads)
        return driver.Launcher(function, *grid, *arguments, early=waits and self.launches_early)

    def launch(
        self, function: driver.Function, work: int, *arguments: Any, waits: bool = False
    ) -> None:
        self.launcher(function, work, *arguments, waits=waits).launch(self.stream().ptr)

    def scope(self, operands: Sequence[Any], label: str = "") -> Any:
        return _Scope(self, operands, label if self.is_profiled else "")

    def before_launch(self) -> int:
        stream = self.stream()
        self.order.follow(stream)
        return stream.ptr

    def hold(self, arrays: object, nbytes: int) -> None:
        if self.order.settled is not None:  # a graph's arrays are the user's to keep
            self._in_flight.hold(arrays, nbytes)

    def checkpoint(self, arrays: object) -> Request:
        point = Checkpoint(self.stream())
        if not self.is_capturing():  # a graph's arrays are the user's to keep
            self.background.hold(arrays, point.is_completed)
        return point

    def in_background(self) -> AbstractContextManager[Any]:
        self.background.fork(self.stream().ptr)
        return using_stream(self.background.stream)

    def background_checkpoint(self) -> Request:
        return self.background.checkpoint()

    def synchronize(self) -> None:
        """Wait for all streams, and let go of what was held."""
        self._in_flight.seal()
        runtime.deviceSynchronize()
        self._in_flight.reap()
        self.background.reap()

    def view_as(self, raw: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return cupy.ndarray(shape, dtype, raw.data)

    def array_at(self, address: int, like: Array) -> Array:
        """A dense array in memory that somebody else keeps alive."""
        memory = cupy.cuda.UnownedMemory(address, like.nbytes, None, self.device)
        return cupy.ndarray(like.shape, like.dtype, cupy.cuda.MemoryPointer(memory, 0))

    def address(self, array: Array) -> int:
        return array.data.ptr

    def is_dense(self, array: Array) -> bool:
        # A misaligned element would fault in NCCL or a user's kernel.
        return array._c_contiguous and not array.data.ptr % array.itemsize

    @contextlib.contextmanager
    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[Array]:
        stream = self.stream().ptr
        if not driver.capture_id(stream):
            yield self.allocate(shape, dtype)  # the pool reuses it only on this stream
            return
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        spare = self._captured[stream, nbytes]
        with driver.relaxed_capture():
            pointer = spare.pop() if spare else cupy.cuda.alloc(nbytes)
        try:
            yield cupy.ndarray(shape, dtype, pointer)
        finally:
            spare.append(pointer)

    @contextlib.contextmanager
    def constant(self, values: np.ndarray) -> Iterator[Array]:
        data, function = values.tobytes(), self.function(KernelVariant("constant"))
        with self.scratch(values.shape, values.dtype) as array:
            for start in range(0, len(data), abi.MAX_CONSTANT_BYTES):
                part = data[start : start + abi.MAX_CONSTANT_BYTES]
                arguments = abi.Constant(array.data.ptr + start, len(part))
                ctypes.memmove(arguments.bytes, part, len(part))
                self.launch(function, len(part), arguments, waits=True)
            yield array

    def from_host(self, values: np.ndarray) -> Array:
        self.refuse_capture()
        return cupy.asarray(values)

    def to_host(self, array: Array) -> np.ndarray:
        self.refuse_capture()
        for _ in backoff():  # a copy that waits would keep Ctrl-C and other threads' launches out
            if self.stream().done:
                break
        return array.get()

    def pack(
        self, bucket: Bucket, members: Sequence[Array], packed: Array, *, unpacks: bool = False
    ) -> None:
        if packed.size:
            table = abi.List.of(bucket)
            addresses = table.outputs if unpacks else table.inputs
            addresses[: len(members)] = [member.data.ptr for member in members]
            self._packer(table, packed.data.ptr, packed.nbytes, unpacks).launch(self.stream().ptr)

    def packing_launcher(self, inner: object, bucket: Bucket) -> object:
        launchers, table = native_launchers(), abi.List.of(bucket)
        if isinstance(launchers, str) or not bucket.row_bytes:
            return None
        x_bytes, out_bytes = (n * bucket.row_bytes for n in (bucket.input_rows, bucket.output_rows))
        size = 1 << (x_bytes + out_bytes - 1).bit_length()
        if size not in self._packed:
            with self.scope(()), driver.relaxed_capture():
                self._packed[size] = cupy.cuda.Memory(size)
        x, out = self._packed[size].ptr, self._packed[size].ptr + x_bytes
        kernels = self._packer(table, x, x_bytes, False), self._packer(table, out, out_bytes, True)
        tables = map(ctypes.addressof, (table.inputs, table.outputs))
        addresses = (kernel.addresses for kernel in kernels)
        return launchers.for_packing(inner, table.count, *tables, x, out, *addresses, kernels)

    def copy(self, target: Any, source: Any) -> None:
        target, source = region_of(target, "the target"), region_of(source, "the source")
        if not target.view.size:
            return
        to, from_ = target.view.data.ptr, source.view.data.ptr
        if all(region.view._c_contiguous and not region.shifts for region in (target, source)):
            stream = self.stream().ptr
            runtime.memcpyAsync(to, from_, target.view.nbytes, runtime.memcpyDefault, stream)
            return
        for arguments in copy_arguments(target, source, self.address):
            self.launch(self.function(KernelVariant("copy")), arguments.count, arguments)

    def zero(self, array: Array) -> None:
        if array.size:
            runtime.memsetAsync(array.data.ptr, 0, array.nbytes, self.stream().ptr)

    def fold(self, parts: Array, op: str, out: Array) -> None:
        self._fold(parts, len(parts), op, out, len(parts))

    def divide(self, array: Array, divisor: int) -> None:
        self._fold(array, 1, "avg", array, divisor)

    def load_fold(self, dtype: np.dtype, op: str) -> driver.Function:
        return self.function(KernelVariant.reducing("fold", dtype, op))

    def load_epilogue(self, epilogue: Epilogue) -> OnArrays:
        function = self.function(epilogue_variant(epilogue))

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            addresses = (tuple(map(self.address, side)) for side in (inputs, outputs))
            launch = epilogue_launch(epilogue, inputs[0].size, *addresses)
            driver.Launcher(function, *launch, early=self.launches_early).launch(self.stream().ptr)

        return run

    def _packer(self, table: abi.List, packed: int, nbytes: int, unpacks: bool) -> driver.Launcher:
        rest = ctypes.c_uint64(packed), ctypes.c_uint32(nbytes), ctypes.c_uint32(unpacks)
        function = self.function(KernelVariant("pack"))
        return self.launcher(function, nbytes // PACKET, table, *rest, waits=True)

    def _fold(self, parts: Array, rows: int, op: str, out: Array, divisor: int) -> None:
        values = parts.data.ptr, out.data.ptr, rows, out.size, divisor
        self.launch(self.load_fold(out.dtype, op), out.size, *map(ctypes.c_uint64, values))

    def refuse_capture(self) -> None:
        if self.is_capturing():
            raise ArgumentError("the host takes part in this call, so make it outside the graph")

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


class _Scope:
    """A class, because a generator would cost every windowed call a microsecond."""

    __slots__ = ("_label", "_memory", "_previous_device", "_previous_stream", "_stream")

    def __init__(self, memory: DeviceMemory, operands: Sequence[Any], label: str) -> None:
        self._memory, self._label = memory, label
        #: PyTorch's current one, if an operand is a tensor.
        self._stream: int | None = None
        self._previous_stream: Any = None
        torch = sys.modules.get("torch")
        if torch and any(is_tensor(x) and x.is_cuda for x in map(owner_of, operands)):
            self._stream = torch._C._cuda_getCurrentRawStream(memory.device)

    def __enter__(self) -> None:
        previous, own = runtime.getDevice(), self._memory.device
        # A new thread reports device 0, and going back to that would open a context there.
        self._previous_device = previous if previous == own or driver.current_context() else own
        self._memory.make_current()
        if self._stream is not None and self._stream != self._memory.stream().ptr:
            self._previous_stream = self._memory.stream()
            cupy.cuda.Stream.from_external(ForeignStream(self._stream)).use()
        if self._label:
            cupy.cuda.nvtx.RangePush(self._label)

    def __exit__(self, *_: object) -> None:
        if self._label:
            cupy.cuda.nvtx.RangePop()
        if self._previous_stream:
            self._previous_stream.use()
        if self._previous_device != self._memory.device:
            runtime.setDevice(self._previous_device)
