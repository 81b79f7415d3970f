"""The slow path to a call's channels."""

from collections.abc import Iterator

from collectives_runtime.backends.cuda.device.copies import copy_arguments
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.extension import launch_natively
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.schedulers import Regions, Scheduler
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region


class OnChannels(Scheduler):
    starts_natively = True

    def __init__(self, launcher: object, order: DeviceOrder) -> None:
        self.native, self._memory, self._health = launcher, order.memory, order.health

    def run(self, inputs: Regions, outputs: Regions) -> None:
        self._launch(inputs, outputs, is_async=False)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        return self._launch(inputs, outputs, is_async=True)

    def _launch(self, inputs: Regions, outputs: Regions, *, is_async: bool) -> Request:
        regions, stand_ins = (*inputs, *outputs), list[Array]()
        nbytes = sum(region.view.nbytes for region in regions)
        sends = list(self._operands(inputs, stand_ins, are_written=False))
        recvs = list(self._operands(outputs, stand_ins, are_written=True))
        owners, streams = (regions, stand_ins), self._memory.streams
        launch = streams.launch(self._health.current, owners, nbytes, is_async=is_async)
        # Whoever staged an operand for us took that from CuPy's pool, whatever the user gave.
        is_borrowed = not stand_ins and all(map(self._memory.is_borrowed, regions))
        launch = launch._replace(are_all_tensors=launch.are_all_tensors and is_borrowed)
        try:
            return launch_natively(self.native, launch, sends, recvs)
        except CollectiveError:
            self._health.check()  # whose report says more
            raise

    def _operands(
        self, regions: Regions, stand_ins: list[Array], *, are_written: bool
    ) -> Iterator[tuple[int] | tuple[int, bytes]]:
        """Each one's address, and the copies that fill or spread what lies there."""
        memory = self._memory

        def stand_in(like: Array) -> Array:
            stand_ins.append(memory.stand_in(like))
            return stand_ins[-1]

        for region in regions:
            if not region.view.size or (memory.is_dense(region.view) and not region.shifts):
                yield (memory.address(region.view),)
                continue
            dense = Region(stand_in(region.view))
            if are_written:  # its offsets may lie in what the call writes
                shifts = tuple(
                    shift._replace(start=stand_in(shift.start)) for shift in region.shifts
                )
                for kept, shift in zip(shifts, region.shifts, strict=True):
                    memory.kernels.copy(kept.start, shift.start)
                copies = copy_arguments(Region(region.view, shifts), dense, memory.address)
            else:
                copies = copy_arguments(dense, region, memory.address)
            yield memory.address(dense.view), b"".join(map(bytes, copies))
