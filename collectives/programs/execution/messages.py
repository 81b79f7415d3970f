"""A program's sends and recvs on one rank."""

import itertools
from collections import deque
from collections.abc import Callable

from collectives.programs.array_type import ArrayType
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.plan import Plan
from collectives_runtime.execution.work import Work
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.groups.communicator import Communicator
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.calls import OpSpec
from collectives_runtime.ops.replica_groups import Groups
from collectives_runtime.ops.specs import check_call
from collectives_runtime.ops.transfers import RECV, SEND


class Messages:
    """Each has an array of its own, because it may still be under way in a later trip of a loop."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator, self._memory = communicator, communicator.memory
        self._tickets = itertools.count(1)
        self._sends: deque[Work] = deque()
        #: By ticket: None on a rank that has no source.
        self._recvs: dict[int, Work | _FromSelf | None] = {}
        self._to_self: deque[Array] = deque()
        self._own_recvs: deque[_FromSelf] = deque()

    def sender(self, pairs: Groups, message: ArrayType) -> Callable[[Array], None]:
        me = self._communicator.position
        peer = next((target for source, target in pairs if source == me), None)
        plan = self._plan(SEND, peer, message)

        def send(x: Array) -> None:
            if peer is None:
                return
            copy = self._memory.allocate(message.shape, message.dtype)
            self._memory.kernels.copy(copy, x)
            if plan is None:
                self._to_self.append(copy)
                return
            while self._sends and self._sends[0].is_completed():
                self._sends.popleft().wait()
            self._sends.append(plan.start(copy, None, user_frame()))

        return send

    def receiver(self, pairs: Groups, message: ArrayType) -> Callable[[], int]:
        """The function posts a recv, and returns its ticket."""
        me = self._communicator.position
        peer = next((source for source, target in pairs if target == me), None)
        plan = self._plan(RECV, peer, message)

        def recv() -> int:
            ticket = next(self._tickets) % 2**32
            self._recvs[ticket] = None
            if plan:
                out = self._memory.allocate(message.shape, message.dtype)
                self._recvs[ticket] = plan.start(out, out, user_frame())
            elif peer is not None:
                self._recvs[ticket] = own = _FromSelf()
                self._own_recvs.append(own)
            return ticket

        return recv

    def deliver(self, name: str, ticket: int, out: Array) -> None:
        while self._to_self and self._own_recvs:
            self._own_recvs.popleft().array = self._to_self.popleft()
        if ticket not in self._recvs:
            raise ArgumentError(f"%{name}: its operand is no pending recv; finish each recv once")
        if (pending := self._recvs.pop(ticket)) is None:
            return self._memory.kernels.zero(out)
        array = pending.wait()
        if array is None or (array.shape, array.dtype) != (out.shape, out.dtype):
            raise ArgumentError(
                f"%{name}: rank {self._communicator.position} has been sent no "
                f"{ArrayType(out.dtype, out.shape)} by now; send one before the recv-done"
            )
        return self._memory.kernels.copy(out, array)

    def finish(self) -> None:
        """At the end of a call."""
        if not (self._sends or self._recvs or self._to_self):
            return
        pending = [*self._sends, *filter(None, self._recvs.values())]
        for held in (self._sends, self._recvs, self._to_self, self._own_recvs):
            held.clear()
        for work in pending:
            work.wait()

    def _plan(self, spec: OpSpec, peer: int | None, message: ArrayType) -> Plan | None:
        communicator = self._communicator
        if peer in (None, communicator.position):
            return None
        call = check_call(spec, message.shape, message.dtype, communicator.size, peer=peer)
        return communicator.plan(call)


class _FromSelf:
    """The runtime takes no send to the rank itself."""

    array: Array | None = None

    def wait(self) -> Array | None:
        return self.array
