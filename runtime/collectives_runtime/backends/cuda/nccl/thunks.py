"""A collective on NCCL, and the local kernels around it."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.arguments import ceil_div
from collectives_runtime.backends.cuda.device.driver import Launcher
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.extension import LaunchArguments, launch_natively, native
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.backends.messages import Body
from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.numerics import simplest_form
from collectives_runtime.ops.routes import Reduction

from .communicator import NcclCommunicator
from .reductions import Wire

#: Of converted elements. The group keeps a buffer for so many, and more come from CuPy's pool.
_MOST_KEPT_BYTES = 4 << 20


class Issuing(Thunk):
    """A call that one launcher does all of."""

    def __init__(
        self, launcher: object, order: DeviceOrder, before: Callable[[], None] = lambda: None
    ) -> None:
        """`before` removes the launcher's reason to decline."""
        self.native, self._health, self._before = launcher, order.health, before

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._before()
        sides = ([(region.view.data.ptr,) for region in side] for side in (inputs, outputs))
        launch_natively(self.native, LaunchArguments(stream, self._health.current), *sides)


class InSteps(Thunk):
    """Several unmarked calls and local kernels, between one pair of marks."""

    def __init__(
        self, body: Body, call: Call, communicator: NcclCommunicator, order: DeviceOrder
    ) -> None:
        self._fingerprint = call.fingerprint
        self._body, self._mark, self._health = body, communicator.native.mark, order.health

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._mark(stream, self._health.current, self._fingerprint, True)
        self._body(flat_array(inputs), flat_array(outputs))
        self._mark(stream, self._health.current, self._fingerprint, False)


def dividing(summing: object, result: ArrayInfo, ranks: int, order: DeviceOrder) -> object:
    """A launcher that follows the launcher `summing` with a division of its result."""
    kernels, form = order.memory.kernels, simplest_form(result.dtype, "avg")[0]
    count = result.nbytes // form.itemsize
    out, *sizes = map(ctypes.c_uint64, (0, 1, count, ranks))
    kernel = kernels.launcher(kernels.load_fold(form, "avg"), count, out, out, *sizes)
    divided = native.for_adjoining(summing, kernel.addresses, False, kernel)
    return native.for_list(divided, 0, 1, 0, ctypes.addressof(out))


class Converting(Thunk):
    """`inner` reduces the elements as the type of `wire`."""

    def __init__(
        self,
        inner: Thunk,
        routing: Reduction,
        dtype: np.dtype,
        wire: Wire,
        order: DeviceOrder,
    ) -> None:
        self._inner, self._memory, self._dtype = inner, order.memory, wire.dtype
        pieces = routing.size if routing.scatters else 1
        self._counts = pieces * routing.piece, routing.piece
        variant, kernels = KernelVariant.reducing("wire", dtype, routing.op), order.memory.kernels
        self._functions = [kernels.function(variant, name) for name in ("to_wire", "from_wire")]
        self._ranks = routing.size
        x_bytes, out_bytes = (
            ceil_div(n * wire.dtype.itemsize, PACKET) * PACKET for n in self._counts
        )

        def launcher_on(buffer: Callable[[int], int]) -> object:
            out = (x := buffer(x_bytes + out_bytes)) + x_bytes
            to_wire, from_wire = self._kernels(0, x, out, 0)
            arrays = map(ctypes.addressof, (to_wire.arguments[0], from_wire.arguments[1]))
            addresses = to_wire.addresses, from_wire.addresses
            return native.for_packing(
                inner.native, 1, *arrays, x, out, *addresses, (to_wire, from_wire)
            )

        if routing.root is None and x_bytes + out_bytes <= _MOST_KEPT_BYTES:
            self.native = order.with_buffer("wire", launcher_on)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        memory, (x_count, out_count) = self._memory, self._counts
        with (
            memory.scratch((x_count,), self._dtype) as x,
            memory.scratch((out_count,), self._dtype) as total,
        ):
            source, target = (side[0].view.data.ptr if side else 0 for side in (inputs, outputs))
            to_wire, from_wire = self._kernels(source, x.data.ptr, total.data.ptr, target)
            to_wire.launch(stream)
            self._inner.launch([Region(x)], [Region(total)], stream)
            if outputs:
                from_wire.launch(stream)

    def _kernels(self, x: int, wire_x: int, wire_out: int, out: int) -> list[Launcher]:
        x_count, out_count = self._counts
        values = (x, wire_x, x_count), (wire_out, out, out_count, self._ranks)
        return [
            self._memory.kernels.launcher(function, arguments[2], *map(ctypes.c_uint64, arguments))
            for function, arguments in zip(self._functions, values, strict=True)
        ]
