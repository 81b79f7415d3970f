"""Calls on NCCL, held to our numeric contract and given a deadline."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import numpy as np
from cupy.cuda.nccl import NcclError

from collectives_runtime.algorithms.catalog import NCCL_ALGORITHMS, LaunchDimensions
from collectives_runtime.backends.cuda.device import driver
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.monitor import DeviceMonitor
from collectives_runtime.backends.cuda.kernels.compiler import native_launchers
from collectives_runtime.backends.cuda.transfers.through_nccl import NcclTransfers
from collectives_runtime.backends.host.carrier import HostLibrary
from collectives_runtime.backends.interface import Backend, compare_calls, sharing
from collectives_runtime.backends.messages import Body, Exchange, Folding, clear, library_form, post
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import CollectiveError
from collectives_runtime.execution.address_computation import AddressComputationThunk
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import OnStream, Scheduler
from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Ragged, Reduction, Routing
from collectives_runtime.ops.transfers import link_of

from . import communicator as nccl


class NcclBackend(Backend):
    name, algorithms = "nccl", NCCL_ALGORITHMS

    def __init__(
        self,
        memory: DeviceMemory,
        monitor: DeviceMonitor,
        bootstrap: Bootstrap,
        library: HostLibrary,
        *,
        checks_counts: bool,
    ) -> None:
        """Collective. The hosts match sends and recvs through `library`."""
        self._library, self._checks_counts = library, checks_counts
        self._memory, self._monitor, self._bootstrap = memory, monitor, bootstrap
        self._health, self._nccl = bootstrap.health, nccl.NcclLibrary(memory, bootstrap)
        monitor.attach(self._nccl)

    def takes(self, routing: Routing) -> bool:
        """Learning of its peers' slices stalls a host, so that is done only where it must be."""
        return not isinstance(routing, Ragged) or not (routing.sender_places or self._checks_counts)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        if isinstance(routing, Ragged):
            routing = routing.as_seen_from(self._health.position)
        if not call.operands:  # NCCL compares nothing, so a barrier meets on the hosts
            return _OnHost(compare_calls(self._bootstrap, call))
        if not routing.piece:
            return _NcclThunk(partial(self._clear, routing), self._monitor)
        dtype, memory = call.operand.dtype, self._memory
        if not routing.op:
            return self._issuing(self._nccl.moving(routing, call))
        form, op, divides = library_form(dtype, routing.op)
        if isinstance(routing, Reduction) and self._nccl.reduces(form, op):
            issue = self._nccl.reducing(routing, form, op, routing.piece * dtype.itemsize)
            if not divides:
                return self._issuing(issue)
            body = self._dividing(self._on_arrays(issue), form, routing.size)
        else:
            body = Folding(routing, dtype, self._health.position, self._nccl.exchange, memory)
        memory.kernels.load_fold(dtype, routing.op)
        return _NcclThunk(self._explaining(body), self._monitor)

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        scheduler = NcclTransfers(calls, self.post_together, self._memory, lanes, self._health)
        scheduler.library = self._library
        return scheduler

    def post_together(self, calls: Sequence[Call]) -> Scheduler:
        """Sends, and then recvs, as one group of NCCL's."""
        peers = [link_of(call).peer for call in calls]
        thunk = _Posting(peers, self._explaining(self._nccl.transfer), self._monitor)
        return OnStream(
            AddressComputationThunk(thunk, self._memory), self._memory, self._health, None
        )

    def close(self) -> None:
        self._monitor.stop()
        sharing(self._bootstrap)(None)  # no rank's NCCL may end while another's still runs
        self._nccl.close()
        self._library.close()

    def _issuing(self, issue: nccl.Issue) -> Thunk:
        """A call that NCCL does all of."""
        thunk = _NcclThunk(self._explaining(self._on_arrays(issue)), self._monitor)
        launchers = native_launchers()
        if not isinstance(launchers, str):
            thunk.native = launchers.for_nccl(
                fault=self._monitor.address_of("fault"),
                function=issue.function,
                options=issue.options,
                explain=self._explain,
                write_word=driver.address_of("cuStreamWriteValue32"),
                word=self._monitor.mark_address(is_transfer=False),
            )
        return thunk

    def _on_arrays(self, issue: nccl.Issue) -> Body:
        def body(x: Array, out: Array) -> None:
            source, target = (0 if array is None else array.data.ptr for array in (x, out))
            issue(source, target, self._memory.stream().ptr)

        return body

    def _dividing(self, summing: Body, form: np.dtype, divisor: int) -> Body:
        def body(x: Array, out: Array) -> None:
            summing(x, out)
            if out is not None:
                self._memory.kernels.divide(out.view(form), divisor)

        return body

    def _clear(self, routing: Routing, x: Array, out: Array) -> None:
        if out is not None:
            clear(routing, out, self._memory)

    def _explaining(self, function: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: object) -> None:
            try:
                function(*arguments)
            except NcclError as error:
                self._explain(error)

        return run

    def _explain(self, error: BaseException) -> NoReturn:
        if not isinstance(error, NcclError):
            raise error
        self._health.check()  # if the watchdog aborted NCCL under us, its report says why
        raise CollectiveError(f"NCCL failed ({error}); NCCL_DEBUG=WARN shows why") from None


class _NcclThunk(Thunk):
    def __init__(self, body: Body, monitor: DeviceMonitor) -> None:
        self._body, self._monitor = body, monitor

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._monitor.mark(stream, is_inside=True)
        self._body(flat_array(inputs), flat_array(outputs))
        self._monitor.mark(stream, is_inside=False)


class _Posting(Thunk):
    def __init__(self, peers: Sequence[int], exchange: Exchange, monitor: DeviceMonitor) -> None:
        self._peers, self._exchange, self._monitor = peers, exchange, monitor

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        messages = list(zip(self._peers, (r.view for r in (*inputs, *outputs)), strict=True))
        self._monitor.mark(stream, is_inside=True)
        post(self._exchange, messages[: len(inputs)], messages[len(inputs) :])
        self._monitor.mark(stream, is_inside=False)


class _OnHost(Thunk):
    blocks_host = True

    def __init__(self, meet: Callable[[], object]) -> None:
        self._meet = meet

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._meet()
