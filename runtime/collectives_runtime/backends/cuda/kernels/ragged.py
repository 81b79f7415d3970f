"""A call with uneven pieces on sources/ragged.cu. It needs no GPU, so the emulator runs it too."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.backends.cuda.extension import LaunchArguments, launch_natively, native
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.flight_recorder import FlightRecorder
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Ragged, Routing

from . import abi
from .compiler import KernelVariant
from .launches import Peers, mailbox_room
from .thunks import KernelLaunch, name_call, native_launcher


def fits_ragged_kernel(routing: Routing) -> bool:
    per_peer = routing.per_peer if isinstance(routing, Ragged) else 1
    return not routing.op and routing.size * per_peer <= abi.MAX_SLICES


def ragged_variant(call: Call, routing: Routing) -> KernelVariant:
    variant = KernelVariant("ragged", call.group_size)
    if not isinstance(routing, Ragged):
        return variant
    types = tuple(f"{dtype.kind}{8 * dtype.itemsize}" for _, dtype in call.operands[2:])
    return replace(variant, per_peer=routing.per_peer, indices=types or variant.indices)


class RaggedThunk(Thunk):
    def __init__(
        self,
        call: Call,
        routing: Routing,
        launch: Callable[[abi.Arguments, abi.Table], KernelLaunch],
        peers: Peers,
        memory: Memory,
        recorder: FlightRecorder,
    ) -> None:
        """`launch` binds the kernel to its arguments."""
        self._memory, self._recorder = memory, recorder
        self._arguments, self._table = peers.arguments(), abi.Table()
        arguments, table, me = self._arguments, self._table, peers.position
        sides = call.inputs(me)[:1], call.results(me)
        #: The four columns, unless they are inputs.
        self._values: np.ndarray | None = None
        if isinstance(routing, Ragged):
            table.row_bytes = routing.row * call.operand.dtype.itemsize
            arguments.alignment = table.row_bytes % PACKET
            table.sender_places = routing.sender_places
            table.input_rows, table.output_rows = (side[0].shape[0] for side in sides)
            if routing.table:  # an entry that does not fit is out of range, or not used
                self._values = np.array(routing.table, object).clip(-1, 1 << 62).astype(np.int64)
        else:
            self._values = _as_table(routing, me)
            table.row_bytes = call.operand.dtype.itemsize
            table.input_rows, table.output_rows = (sum(i.size for i in side) for side in sides)
            arguments.alignment = (self._values * table.row_bytes % PACKET).max()
        arguments.fingerprint, arguments.round = call.fingerprint, mailbox_room(routing.size)
        self._launch = launch(arguments, table)
        if self._values is not None and self._values.shape[1] == routing.size:
            np.ctypeslib.as_array(table.own)[:, : routing.size] = self._values
            self.native = native.for_ragged(
                native_launcher(self._launch, recorder, None),
                routing.size,
                ctypes.addressof(table) + abi.Table.input_rows.offset,
                ctypes.addressof(arguments) + abi.Arguments.alignment.offset,
                ctypes.addressof(arguments) + abi.Arguments.fingerprint.offset,
            )

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        address, arguments = self._memory.address, self._arguments
        if self.native:  # which puts back the table that calls with their own counts replace
            sides = ([(address(region.view),) for region in side] for side in (inputs, outputs))
            launch_natively(self.native, LaunchArguments(stream, self._recorder.current), *sides)
            return
        arguments.input, arguments.output = (
            address(s[0].view) if s else 0 for s in (inputs, outputs)
        )
        name_call(arguments, self._recorder)
        with ExitStack() as leases:
            columns: Any = [region.view for region in inputs[1:]]
            if self._values is not None:
                columns = leases.enter_context(self._memory.kernels.constant(self._values))
            self._table.columns[:] = list(map(address, columns))
            self._launch.launch(stream)


def _as_table(routing: Routing, me: int) -> np.ndarray:
    """In elements, with one slice for each peer, which its receiver places."""
    values = np.zeros((4, routing.size), np.int64)
    for t in routing.outgoing(me):
        values[:2, t.target] = t.source_start, t.length
    for t in routing.incoming(me):
        values[2:, t.source] = t.target_start, t.length
    return values
