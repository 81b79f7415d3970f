"""Calls on NCCL, held to our numeric contract, given a deadline, and compared."""

from collections.abc import Callable, Sequence
from functools import partial

import cupy
import numpy as np

from collectives_runtime.algorithms.catalog import NCCL_ALGORITHMS, LaunchDimensions
from collectives_runtime.backends.checked import Checked
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.transfers.channels import Channels
from collectives_runtime.backends.interface import Backend, compare_calls
from collectives_runtime.backends.messages import Folding, Message, clear
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import Scheduler
from collectives_runtime.execution.thunks import Thunk
from collectives_runtime.faults.comparison import weight_of
from collectives_runtime.memory.foreign import Array
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Concatenation, FanOut, Ragged, Reduction, Routing

from . import library
from .communicator import NcclCall, NcclCommunicator, Span
from .reductions import Wire, wire_for
from .terms import TermReader
from .thunks import Converting, InSteps, Issuing, dividing


class NcclBackend(Backend):
    name, algorithms = "nccl", NCCL_ALGORITHMS

    def __init__(self, order: DeviceOrder, channels: Channels, *, checks_counts: bool) -> None:
        self._order, self._channels, self._checks_counts = order, channels, checks_counts
        self._memory, self._health = order.memory, order.health
        self._is_open = self._has_connected_all = self._compares_first = False

    def needs_opening(self, call: Call) -> bool:
        if not call.operands or call.links is not None:
            return False
        return not (self._has_connected_all if _is_all_to_all(call) else self._is_open)

    def open(self, call: Call) -> None:
        me, size = self._health.position, len(self._health.members)
        identity = None if me or self._is_open else library.unique_id()
        bootstrap, comparison = self._order.bootstrap, self._order.monitor.comparison
        with comparison.meeting():
            heard = bootstrap.all_gather(call.fingerprint, (identity, bootstrap.why_no_threads))
        identity, is_threaded = heard[0][0], not any(why for _, why in heard)
        with self._memory.streams.setting_up():
            scratch = cupy.cuda.alloc(2 * size)
            if not self._is_open:
                self._nccl = nccl = NcclCommunicator(self._order, identity, me, size)
                codes = Wire(np.dtype("uint8"), "sum").codes
                for kind in (NcclCall.ALL_REDUCE, NcclCall.BROADCAST):  # its tree, and its ring
                    nccl.warm_up(nccl.launcher(kind, 1, codes=codes), scratch.ptr)
                # Ranks that cannot answer while they work have to compare before each call.
                self._compares_first = not is_threaded
                if is_threaded:
                    reader = TermReader(nccl.native, nccl.marks, weight_of(me, size), nccl)
                    comparison.start(reader.take)
            # One meeting of the group then stands for one of each pair.
            peers = range(size) if _is_all_to_all(call) else [me]
            self._nccl.is_connected[list(peers)] = True
            sends, recvs = ([(peer, start + peer, 1) for peer in peers] for start in (0, size))
            self._nccl.warm_up(self._posting(sends, recvs), scratch.ptr)
        self._is_open = True
        self._has_connected_all |= _is_all_to_all(call)

    def takes(self, routing: Routing) -> bool:
        """Learning of its peers' slices stalls a host, so that is done only where it must be."""
        checks_counts = self._checks_counts or self._compares_first
        return not isinstance(routing, Ragged) or not (routing.sender_places or checks_counts)

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        if not call.operands:  # a barrier needs no communicator
            return _OnHost(compare_calls(self._order.bootstrap, call))
        thunk = self._thunk(call, routing)
        if not self._compares_first:
            return thunk
        # Nothing would compare a graph's replays.
        return Checked(thunk, self._order.bootstrap, call, self._memory.streams.refuse_capture)

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        return self._channels.schedule(calls)

    def close(self) -> None:
        self._channels.close()
        if self._is_open:
            self._nccl.close()

    def _thunk(self, call: Call, routing: Routing) -> Thunk:
        if isinstance(routing, Ragged):
            return self._moving(call, routing.as_seen_from(self._health.position))
        if not routing.piece:
            return InSteps(partial(self._clear, routing), call, self._nccl, self._order)
        if not routing.op:
            return self._moving(call, routing)
        dtype, memory = call.operand.dtype, self._memory
        wire = wire_for(dtype, routing.op, routing.size)
        if wire and isinstance(routing, Reduction):
            return self._reducing(call, routing, wire)
        memory.kernels.load_fold(dtype, routing.op)
        folding = Folding(routing, dtype, self._health.position, self._exchange, memory)
        return InSteps(folding, call, self._nccl, self._order)

    def _reducing(self, call: Call, routing: Reduction, wire: Wire) -> Thunk:
        dtype, order = call.operand.dtype, self._order
        count = routing.piece * (1 if wire.converts else dtype.itemsize // wire.dtype.itemsize)
        collective = NcclCall.REDUCE_SCATTER if routing.scatters else NcclCall.ALL_REDUCE
        collective = collective if routing.root is None else NcclCall.REDUCE
        launcher = self._nccl.launcher(
            collective,
            count,
            root=routing.root or 0,
            codes=wire.codes,
            fingerprint=call.fingerprint,
        )
        if wire.converts:
            return Converting(Issuing(launcher, order), routing, dtype, wire, order)
        if wire.divides and (result := call.result(self._health.position)):
            launcher = dividing(launcher, result, routing.size, order)
        return Issuing(launcher, order)

    def _moving(self, call: Call, routing: Routing) -> Thunk:
        me, itemsize = self._health.position, call.operand.dtype.itemsize
        count = routing.piece * itemsize
        whole = partial(self._nccl.launcher, count=count, fingerprint=call.fingerprint)
        if isinstance(routing, Concatenation):
            return Issuing(whole(NcclCall.ALL_GATHER), self._order)
        if isinstance(routing, FanOut):
            return Issuing(whole(NcclCall.BROADCAST, root=routing.root), self._order)
        outgoing, incoming = routing.outgoing(me), routing.incoming(me)
        sends = [(t.target, t.source_start * itemsize, t.length * itemsize) for t in outgoing]
        recvs = [(t.source, t.target_start * itemsize, t.length * itemsize) for t in incoming]
        result = call.result(me)
        cleared = result.nbytes if result and routing.clears and not recvs else 0
        launcher = self._posting(sends, recvs, cleared, call.fingerprint)
        return Issuing(launcher, self._order, partial(self._meet_new_peers, sends, recvs))

    def _posting(
        self,
        sends: Sequence[Span],
        recvs: Sequence[Span],
        cleared: int = 0,
        fingerprint: int | None = None,
    ) -> object:
        kind = NcclCall.SENDS_AND_RECVS
        return self._nccl.launcher(kind, cleared, sends=sends, recvs=recvs, fingerprint=fingerprint)

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        sent, due = (
            [(peer, array.data.ptr, array.size) for peer, array in messages]
            for messages in (sends, receives)
        )
        self._meet_new_peers(sent, due)
        posting = Issuing(self._posting(sent, due), self._order)
        posting.launch((), (), self._memory.streams.current())

    def _meet_new_peers(self, sends: Sequence[Span], recvs: Sequence[Span]) -> None:
        """NCCL connects a direction in its first message, and blocks the host until the peer comes.
        So wait for that one here, where the wait has a deadline and can be given up."""
        is_connected, health = self._nccl.is_connected, self._health
        links = [
            (span[0], is_send) for is_send, spans in enumerate((recvs, sends)) for span in spans
        ]
        new = [link for link in links if not is_connected[link]]
        for peer, is_send in new:
            health.tell(peer, ("first message", is_send), None)
        for peer, is_send in new:
            health.hear(peer, ("first message", 1 - is_send))
            is_connected[peer, is_send] = True

    def _clear(self, routing: Routing, x: Array, out: Array) -> None:
        if out is not None:
            clear(routing, out, self._memory)


def _is_all_to_all(call: Call) -> bool:
    """Whether any rank may send to any other, by a rule on which all ranks agree."""
    spec = call.spec
    return "root" not in spec.options if spec.is_uneven else bool(spec.splits and spec.joins)


class _OnHost(Thunk):
    blocks_host = True

    def __init__(self, meet: Callable[[], object]) -> None:
        self._meet = meet

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        self._meet()
