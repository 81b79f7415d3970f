"""NCCL as the carrier of CuPy arrays."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from cupy.cuda import nccl, runtime

from collectives_runtime.algorithms.topology import Placement
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.interface import AGREED, sharing
from collectives_runtime.backends.messages import Message
from collectives_runtime.bootstrap.interface import Bootstrap
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.lingering import lingering_at_exit
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Concatenation, FanOut, Reduction, Routing

_INTEGERS = {
    "int8": nccl.NCCL_INT8,
    "uint8": nccl.NCCL_UINT8,
    "int32": nccl.NCCL_INT32,
    "uint32": nccl.NCCL_UINT32,
    "int64": nccl.NCCL_INT64,
    "uint64": nccl.NCCL_UINT64,
}
_FLOATS = {
    "float16": nccl.NCCL_FLOAT16,
    "bfloat16": nccl.NCCL_BFLOAT16,
    "float32": nccl.NCCL_FLOAT32,
    "float64": nccl.NCCL_FLOAT64,
}
_TYPES = {np.dtype(name): code for name, code in (_INTEGERS | _FLOATS).items()}
_OPS = {"sum": nccl.NCCL_SUM, "prod": nccl.NCCL_PROD, "min": nccl.NCCL_MIN, "max": nccl.NCCL_MAX}
_BYTES = nccl.NCCL_UINT8

#: How long close waits for NCCL, which in turn waits for every graph that captured it.
_DESTROY_SECONDS = 3

#: A peer's position, an offset in bytes, and a length.
_Run = tuple[int, int, int]


class Issue(NamedTuple):
    """A call of NCCL's, which C code can make without a frame of Python's."""

    function: Callable[..., None]
    #: Those of its arguments that lie between the two addresses and the stream.
    options: tuple[int, ...] = ()

    def __call__(self, x: int, out: int, stream: int) -> None:
        """The addresses of a flat input and result, 0 where there is none."""
        self.function(x, out, *self.options, stream)


def configure(placements: Sequence[Placement]) -> None:
    """NCCL reads these once in a process. What the user has set stays."""
    # Otherwise each of its algorithms connects in its first call, and blocks the host there.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # Registering a graph's arrays can fault on those of PyTorch's expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    # NCCL refuses two ranks on one GPU, unless each seems to be a host of its own. Their data then
    # crosses loopback sockets: right, but slow. No other job is touched.
    gpus = {place.gpu.uuid for place in placements if place.gpu}
    if len({place.host for place in placements}) == 1 and len(gpus) < len(placements):
        os.environ["NCCL_HOSTID"] = f"collectives-{os.getpid()}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


class NcclLibrary:
    def __init__(self, memory: DeviceMemory, bootstrap: Bootstrap) -> None:
        """Collective."""
        health, self._bootstrap = bootstrap.health, bootstrap
        self._memory, self._position = memory, health.position
        self._ending = threading.Lock()
        #: The directions in which a message has gone.
        self._connected = {(health.position, True), (health.position, False)}
        try:
            identity = sharing(bootstrap)(None if health.position else nccl.get_unique_id())[0]
            with health.blocking():
                self._comm = nccl.NcclCommunicator(len(health.members), identity, health.position)
                self._warm_up()
        except nccl.NcclError as error:
            raise CollectiveError(
                f"NCCL could not connect the group ({error}). In a job on several hosts each rank "
                "needs a GPU of its own; NCCL_DEBUG=WARN shows other causes"
            ) from None

    def _warm_up(self) -> None:
        """NCCL loads its kernels in the first call, blocking the host. That must happen now, while
        no kernel of this group can be waiting for the rank."""
        with self._memory.scratch((1,), np.dtype("float32")) as word:
            self._memory.kernels.zero(word)
            stream, at = self._memory.stream(), word.data.ptr
            self._comm.allReduce(at, at, 1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)
            stream.synchronize()

    def reduces(self, dtype: np.dtype, op: str) -> bool:
        """Whether NCCL's own reduction keeps the contract. Its min and max drop NaN."""
        return op in (_OPS if dtype.name in _INTEGERS else ("sum", "prod")) and dtype in _TYPES

    def reducing(self, routing: Reduction, dtype: np.dtype, op: str, piece_bytes: int) -> Issue:
        comm, root = self._comm, routing.root
        count, kind, how = piece_bytes // dtype.itemsize, _TYPES[dtype], _OPS[op]
        if root is not None:
            return Issue(comm.reduce, (count, kind, how, root))
        reduce = comm.reduceScatter if routing.scatters else comm.allReduce
        return Issue(reduce, (count, kind, how))

    def moving(self, routing: Routing, call: Call) -> Issue:
        comm, me, itemsize = self._comm, self._position, call.operand.dtype.itemsize
        count = routing.piece * itemsize
        if isinstance(routing, Concatenation):
            return Issue(comm.allGather, (count, _BYTES))
        if isinstance(routing, FanOut):
            return Issue(comm.broadcast, (count, _BYTES, routing.root))
        outgoing, incoming = routing.outgoing(me), routing.incoming(me)
        sends = [(t.target, t.source_start * itemsize, t.length * itemsize) for t in outgoing]
        receives = [(t.source, t.target_start * itemsize, t.length * itemsize) for t in incoming]
        result = call.result(me)

        def issue(x: int, out: int, stream: int) -> None:
            if result and result.size and routing.clears and not receives:
                runtime.memsetAsync(out, 0, result.nbytes, stream)
            self._post(x, sends, out, receives, stream)

        return Issue(issue)

    def exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        sent, due = (
            [(peer, array.data.ptr, array.size) for peer, array in messages]
            for messages in (sends, receives)
        )
        self._post(0, sent, 0, due, self._memory.stream().ptr)

    def transfer(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        """Like `exchange`, for ranks that need not be in one call, and so cannot meet here."""
        self._connected |= _links(sends, receives)
        self.exchange(sends, receives)

    def _post(
        self, x: int, sends: Sequence[_Run], out: int, receives: Sequence[_Run], stream: int
    ) -> None:
        """NCCL makes a copy of a message that a rank sends to itself."""
        if not (links := _links(sends, receives)) <= self._connected:
            self._meet_new_peers(links)
        nccl.groupStart()
        try:
            for peer, start, length in sends:
                self._comm.send(x + start, length, _BYTES, peer, stream)
            for peer, start, length in receives:
                self._comm.recv(out + start, length, _BYTES, peer, stream)
        finally:
            nccl.groupEnd()

    def _meet_new_peers(self, links: set[tuple[int, bool]]) -> None:
        """NCCL connects a direction in its first message, and blocks the host until the peer comes.
        So wait for that one here, where the wait has a deadline and can be given up."""
        self._bootstrap.roll_call(AGREED, sorted({peer for peer, _ in links - self._connected}))
        self._connected |= links

    def has_failed(self) -> bool:
        if self._ending.locked():
            return False
        try:
            self._comm.check_async_error()
        except nccl.NcclError:
            return True
        return False

    def abort(self) -> None:
        self._end(self._comm.abort)

    def close(self) -> None:
        """If a graph is still alive, NCCL finishes closing when it is freed."""
        self._end(self._comm.destroy).join(_DESTROY_SECONDS)

    def _end(self, ending: Callable[[], None]) -> threading.Thread:
        """In a thread, because both ways to end can block. Only the first to get there does it."""

        def run() -> None:
            self._memory.make_current()
            if self._ending.acquire(blocking=False):
                # NCCL crashes if it is still ending when the CUDA runtime inside it is unloaded.
                with lingering_at_exit(_DESTROY_SECONDS):
                    ending()

        thread = threading.Thread(target=run, name="collectives-nccl-end", daemon=True)
        thread.start()
        return thread


def _links(
    sends: Sequence[Message | _Run], receives: Sequence[Message | _Run]
) -> set[tuple[int, bool]]:
    return {(sent[0], True) for sent in sends} | {(due[0], False) for due in receives}
