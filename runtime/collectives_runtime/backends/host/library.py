"""Calls on NumPy arrays over MPI or Gloo, held to our numeric contract."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.backends.interface import Backend
from collectives_runtime.backends.messages import Body, Folding, Message, library_form, moving
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import ByDirection, Scheduler
from collectives_runtime.execution.thunks import Thunk, flat_array
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory, as_bytes
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.routes import Concatenation, FanOut, Reduction, Routing
from collectives_runtime.ops.specs import Barrier

from .carrier import HostLibrary, Tag, spans
from .library_transfers import LibraryTransfers

#: Gives a function that waits for the other ranks, and fails unless their calls are equal.
Comparing = Callable[[Call], Callable[[], object]]


class LibraryBackend(Backend):
    #: "mpi" asks for whichever library the launcher brought.
    algorithms = ("auto", "mpi")

    def __init__(
        self, library: HostLibrary, health: Health, memory: Memory, comparing: Comparing
    ) -> None:
        self.name, self._library, self._health = library.name, library, health
        self._position, self._memory, self._comparing = health.position, memory, comparing

    def prepare(self, call: Call, routing: Routing, dimensions: LaunchDimensions) -> Thunk:
        steps = [self._comparing(call)]
        if not isinstance(call.spec, Barrier):
            steps.append(self._library.open)
        return _LibraryThunk(steps, self._body(routing, call.operand.dtype))

    def prepare_transfers(self, calls: Sequence[Call], lanes: Lanes) -> Scheduler:
        prepare = partial(LibraryTransfers, library=self._library, health=self._health)
        return ByDirection(calls, prepare, self._memory, lanes)

    def _body(self, routing: Routing, dtype: np.dtype) -> Body:
        # A library's reduce-scatter cannot be cut into smaller calls, and moves as much as ours.
        if isinstance(routing, Reduction) and not routing.scatters:
            form, op, divides = library_form(dtype, routing.op)
            if self._library.reduces(form, op):
                return partial(self._reduce, routing, form, op, divides)
        if routing.op:
            return Folding(routing, dtype, self._position, self._exchange, self._memory)
        if isinstance(routing, Concatenation):
            return partial(self._all_gather, routing.size)
        if isinstance(routing, FanOut):
            return partial(self._broadcast, routing.root)
        return moving(routing, self._position, self._exchange, self._memory)

    def _reduce(
        self,
        routing: Reduction,
        form: np.dtype,
        op: str,
        divides: bool,
        x: np.ndarray,
        out: np.ndarray | None,
    ) -> None:
        x = x.view(form)
        for span in spans(x.size, form.itemsize):
            total = None if out is None else np.empty_like(x[span])
            self._library.reduce(x[span], total, op, routing.root).wait()
            if out is not None:
                if divides:
                    self._memory.kernels.divide(total, routing.size)
                out.view(form)[span] = total

    def _all_gather(self, size: int, x: np.ndarray, out: np.ndarray) -> None:
        x, pieces = as_bytes(x), as_bytes(out).reshape(size, x.nbytes)
        for span in spans(x.size):
            gathered = np.empty_like(pieces[:, span])
            self._library.all_gather(x[span], gathered.reshape(-1)).wait()
            pieces[:, span] = gathered

    def _broadcast(self, root: int, x: np.ndarray, out: np.ndarray) -> None:
        x, out = as_bytes(x), as_bytes(out)
        for span in spans(x.size):
            piece = x[span] if root == self._position else np.empty_like(x[span])
            self._library.broadcast(piece, root).wait()
            out[span] = piece

    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        for span in spans(max(array.size for _, array in (*sends, *receives))):
            sent, due = (
                [(peer, array[span]) for peer, array in messages if span.start < array.size]
                for messages in (sends, receives)
            )
            buffers = [(peer, np.empty_like(array)) for peer, array in due]
            self._library.exchange(sent, buffers, (Tag.COLLECTIVE, Tag.COLLECTIVE)).wait()
            for (_, array), (_, buffer) in zip(due, buffers, strict=True):
                array[...] = buffer


class _LibraryThunk(Thunk):
    def __init__(self, first: Sequence[Callable[[], object]], body: Body) -> None:
        self._first, self._body = first, body

    def launch(self, inputs: Sequence[Region], outputs: Sequence[Region], stream: int) -> None:
        for step in self._first:
            step()
        self._body(flat_array(inputs), flat_array(outputs))
