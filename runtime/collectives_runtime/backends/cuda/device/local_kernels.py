"""Loading kernels on one GPU, and launching those that involve no other rank."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import HOPPER, KernelVariant, compile_module
from collectives_runtime.backends.cuda.kernels.launches import local_grid
from collectives_runtime.backends.cuda.kernels.tokens import StepLaunch, adjoined
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.local_kernels import LocalKernels, OnArrays
from collectives_runtime.memory.windows import region_of
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.epilogues import Epilogue
from collectives_runtime.ops.experts import OwnStep
from collectives_runtime.ops.row_steps import RowStep

from . import discovery, driver
from .copies import copy_arguments
from .lone_epilogues import epilogue_launch, epilogue_variant
from .streams import DeviceStreams

Scratch = Callable[[tuple[int, ...], np.dtype], AbstractContextManager[Array]]
#: Those that `load_common` loads, and a group's first call.
COMMON_KERNELS = tuple(
    map(KernelVariant, ("constant", "pack", "copy", "mark", "transfer", "setup"))
)


def address_of(array: Array) -> int:
    return array.data.ptr


class DeviceKernels(LocalKernels):
    def __init__(self, streams: DeviceStreams, scratch: Scratch) -> None:
        self._streams, self._scratch = streams, scratch
        self.architecture = discovery.architecture(streams.device)
        #: Whether a kernel can be launched while the one before it drains.
        self.launches_early = self.architecture >= HOPPER
        self._functions: dict[tuple[KernelVariant, str], driver.Function] = {}

    def load_common(self) -> None:
        """Now, because loading waits for kernels that may be waiting for this rank."""
        for name in ("constant", "pack"):
            self.function(KernelVariant(name))
        functions = (self.function(KernelVariant(name)) for name in ("copy", "mark", "transfer"))
        self._streams.native.use_kernels(*map(int, functions))

    def function(self, module: KernelVariant, name: str | None = None) -> driver.Function:
        """A loaded kernel, by default the one named after its file."""
        key = module, name or module.name
        if key not in self._functions:
            cubin = compile_module(module, self.architecture)
            with self._streams.scope(()), driver.relaxed_capture():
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
        self.launcher(function, work, *arguments, waits=waits).launch(self._streams.current())

    def copy(self, target: Any, source: Any) -> None:
        target, source = region_of(target, "the target"), region_of(source, "the source")
        if not target.view.size:
            return
        to, from_ = target.view.data.ptr, source.view.data.ptr
        if all(region.view._c_contiguous and not region.shifts for region in (target, source)):
            stream = self._streams.current()
            runtime.memcpyAsync(to, from_, target.view.nbytes, runtime.memcpyDefault, stream)
            return
        for arguments in copy_arguments(target, source, address_of):
            self.launch(self.function(KernelVariant("copy")), arguments.count, arguments)

    def zero(self, array: Array) -> None:
        if array.size:
            runtime.memsetAsync(array.data.ptr, 0, array.nbytes, self._streams.current())

    def fill(self, array: Array, value: np.ndarray) -> None:
        if not any(value.tobytes()):
            self.zero(array)
            return
        with self.constant(value) as element:
            self.copy(array, cupy.broadcast_to(element, array.shape))

    @contextlib.contextmanager
    def constant(self, values: np.ndarray) -> Iterator[Array]:
        data, function = values.tobytes(), self.function(KernelVariant("constant"))
        with self._scratch(values.shape, values.dtype) as array:
            for start in range(0, len(data), abi.MAX_CONSTANT_BYTES):
                part = data[start : start + abi.MAX_CONSTANT_BYTES]
                arguments = abi.Constant(array.data.ptr + start, len(part))
                ctypes.memmove(arguments.bytes, part, len(part))
                self.launch(function, len(part), arguments, waits=True)
            yield array

    def pack(
        self, bucket: Bucket, members: Sequence[Array], packed: Array, *, unpacks: bool = False
    ) -> None:
        if packed.size:
            table = abi.List.of(bucket)
            addresses = table.outputs if unpacks else table.inputs
            addresses[: len(members)] = list(map(address_of, members))
            packer = self._packer(table, packed.data.ptr, packed.nbytes, unpacks)
            packer.launch(self._streams.current())

    def packing_launcher(
        self, inner: object, bucket: Bucket, buffer: Callable[[int], int]
    ) -> object:
        """Packs for the launcher `inner`, and unpacks. `buffer` gives the address of some bytes."""
        table = abi.List.of(bucket)
        x_bytes, out_bytes = (n * bucket.row_bytes for n in (bucket.input_rows, bucket.output_rows))
        out = (x := buffer(x_bytes + out_bytes)) + x_bytes
        kernels = self._packer(table, x, x_bytes, False), self._packer(table, out, out_bytes, True)
        tables = map(ctypes.addressof, (table.inputs, table.outputs))
        addresses = (kernel.addresses for kernel in kernels)
        return native.for_packing(inner, table.count, *tables, x, out, *addresses, kernels)

    def fold(self, parts: Array, op: str, out: Array) -> None:
        self._fold(parts, len(parts), op, out, len(parts))

    def divide(self, array: Array, divisor: int) -> None:
        self._fold(array, 1, "avg", array, divisor)

    def load_fold(self, dtype: np.dtype, op: str) -> driver.Function:
        return self.function(KernelVariant.reducing("fold", dtype, op))

    def load_epilogue(self, epilogue: Epilogue) -> OnArrays:
        function = self.function(epilogue_variant(epilogue))

        def run(inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
            addresses = (tuple(map(address_of, side)) for side in (inputs, outputs))
            launch = epilogue_launch(epilogue, inputs[0].size, *addresses)
            launcher = driver.Launcher(function, *launch, early=self.launches_early)
            launcher.launch(self._streams.current())

        return run

    def load_row_step(self, step: RowStep) -> Callable[..., None]:
        addresses = [ctypes.c_uint64() for _ in step.arrays]
        launcher = self._bound(StepLaunch.of(step, addresses))

        def run(*arrays: Array) -> None:
            for address, array in zip(addresses, arrays, strict=True):
                address.value = address_of(array)
            launcher.launch(self._streams.current())

        return run

    def adjoin(
        self, inner: object, steps: Sequence[OwnStep], counts: tuple[int, int], precede: bool
    ) -> object:
        return adjoined(inner, steps, counts, precede, self._bound)

    def _bound(self, step: StepLaunch) -> driver.Launcher:
        function = self.function(step.variant, step.name)
        return driver.Launcher(function, *step.grid, *step.arguments, early=self.launches_early)

    def _packer(self, table: abi.List, packed: int, nbytes: int, unpacks: bool) -> driver.Launcher:
        rest = ctypes.c_uint64(packed), ctypes.c_uint32(nbytes), ctypes.c_uint32(unpacks)
        function = self.function(KernelVariant("pack"))
        return self.launcher(function, nbytes // PACKET, table, *rest, waits=True)

    def _fold(self, parts: Array, rows: int, op: str, out: Array, divisor: int) -> None:
        values = parts.data.ptr, out.data.ptr, rows, out.size, divisor
        self.launch(self.load_fold(out.dtype, op), out.size, *map(ctypes.c_uint64, values))
