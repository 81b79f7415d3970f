"""A call on our own kernels. It needs no GPU, so the emulator runs it too."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.flight_recorder import FlightRecorder
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.epilogues import Epilogue

from . import abi
from .launches import LaunchAddresses

_PER_CALL = "input output number input_translation output_translation shift_count shifts timed"


class KernelLaunch(Protocol):
    """A kernel and its grid."""

    #: Its parameters, of which the first is an `abi.Arguments`.
    arguments: tuple[Any, ...]

    @property
    def addresses(self) -> LaunchAddresses: ...

    def launch(self, stream: int) -> None: ...


def native_launcher(
    launch: KernelLaunch, recorder: FlightRecorder, translation: Callable[[int], int] | None
) -> object:
    arguments = launch.arguments[0]
    base = ctypes.addressof(arguments)
    return native.for_kernel(
        fault=arguments.status + abi.Status.fault.offset,
        translation=translation,
        kernel=launch.addresses,
        owner=launch,
        timer=recorder.timer,
        **{name: base + getattr(abi.Arguments, name).offset for name in _PER_CALL.split()},
    )


def name_call(arguments: abi.Arguments, recorder: FlightRecorder) -> None:
    """The one that has just been recorded."""
    arguments.number = number = recorder.current
    arguments.timed = abi.Timed.from_buffer_copy(recorder.timer.take_timed(number))


class KernelThunk(Thunk):
    follows_device_offsets = True

    def __init__(
        self,
        launches: Sequence[KernelLaunch],
        memory: Memory,
        recorder: FlightRecorder,
        translation: Callable[[int], int] | None,
    ) -> None:
        """`translation` is for kernels that look for mapped arrays."""
        self.launches, self._memory = launches, memory
        self._recorder, self._translation = recorder, translation
        if len(launches) == 1:
            self.native = native_launcher(launches[0], recorder, translation)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        address = self._memory.address
        source, target = (address(side[0].view) if side else 0 for side in (inputs, outputs))
        shifts = [side[0].shifts if side else () for side in (inputs, outputs)]
        for launch in self.launches:
            arguments = launch.arguments[0]
            arguments.input, arguments.output = source, target
            name_call(arguments, self._recorder)
            abi.pack_shifts(arguments, *shifts, address=address)
            if self._translation:
                arguments.input_translation = self._translation(source)
                arguments.output_translation = self._translation(target)
            launch.launch(stream)


class ListThunk(Thunk):
    """A kernel that finds its arrays in a table, such as that of a bucket's members."""

    def __init__(
        self,
        kernel: KernelThunk,
        tables: Sequence[abi.List | abi.EpilogueArrays | abi.TokenSizes],
        counts: tuple[int, int],
        memory: Memory,
    ) -> None:
        """There is a table for each launch. `counts` are of the inputs and of the outputs."""
        self._kernel, self._tables, self._memory = kernel, tables, memory
        if kernel.native:
            sides = map(ctypes.addressof, (tables[0].inputs, tables[0].outputs))
            self.native = native.for_list(kernel.native, *counts, *sides)

    @classmethod
    def fused(cls, kernel: KernelThunk, epilogue: Epilogue, memory: Memory) -> "ListThunk":
        tables = [abi.EpilogueArrays.within(launch.arguments[0]) for launch in kernel.launches]
        return cls(kernel, tables, (len(epilogue.inputs), len(epilogue.results)), memory)

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        for table in self._tables:
            for side, regions in ((table.inputs, inputs), (table.outputs, outputs)):
                side[: len(regions)] = [self._memory.address(region.view) for region in regions]
        self._kernel.launch(inputs, outputs, stream)
