"""Sends and recvs on GPUs, which their hosts match.

A kernel that waits for a peer who has not come yet would hold up its stream, NCCL's communicator,
and every call that loads code. So none is launched before both hosts have agreed on the message.
Until then a message lies in a buffer of ours, and only lanes wait. Lanes never call CUDA.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence

from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.streams import using_stream
from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.lanes import Lanes
from collectives_runtime.execution.schedulers import Regions, Scheduler
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.streams import Request
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.transfers import link_of

#: Gives the scheduler that hands these calls to NCCL together, and compares nothing.
OnNccl = Callable[[Sequence[Call]], Scheduler]


class MatchedByHosts(Scheduler):
    def __init__(
        self,
        calls: Sequence[Call],
        on_nccl: OnNccl,
        memory: DeviceMemory,
        lanes: Lanes,
        health: Health,
    ) -> None:
        self.calls, self.on_nccl = calls, on_nccl
        self.memory, self.lanes, self.health = memory, lanes, health

    def run(self, inputs: Regions, outputs: Regions) -> None:
        if self.memory.is_capturing():  # a replay has no host to match it
            self.on_nccl(self.calls).run(inputs, outputs)
        else:
            self.deliver_earlier(outputs)
            self.run_eagerly(inputs, outputs)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        self.check_start()
        return self.start_eagerly(inputs, outputs)

    def check_start(self) -> None:
        if self.memory.is_capturing():
            raise ArgumentError(
                "a graph cannot leave a send or recv pending; list those that belong together in "
                "one exchange, without async_op"
            )
        self.lanes.require_threads()

    def targets(self, outputs: Regions) -> list[tuple[int, tuple[int, int]]]:
        """For each recv: its peer, and the bounds of its memory."""
        peers = (link.peer for link in map(link_of, self.calls) if not link.is_send)
        return list(zip(peers, map(self.memory.bounds, outputs), strict=True))

    def deliver_earlier(self, outputs: Regions, before: "Delivery | None" = None) -> None:
        """Of two messages from one peer to the same memory, the later one must stay."""
        ours = self.targets(outputs)
        for earlier, health in list(self.lanes.undelivered.items()) if ours else ():
            if earlier is before:
                return
            if health is self.health and isinstance(earlier, Delivery) and earlier.overlaps(ours):
                earlier.wait()

    @abstractmethod
    def run_eagerly(self, inputs: Regions, outputs: Regions) -> None: ...

    @abstractmethod
    def start_eagerly(self, inputs: Regions, outputs: Regions) -> Request: ...


class Delivery:
    """A `Request` whose last step, the copy into `out`, is launched when it is asked for. That goes
    to the stream on which the call was made."""

    def __init__(
        self,
        scheduler: MatchedByHosts,
        on_hosts: Request,
        deliver: Callable[[], None],
        outputs: Regions,
        has_arrived: Callable[[], bool] = lambda: True,
    ) -> None:
        """Once `on_hosts` is over, `has_arrived` tells whether `deliver` would delay its stream."""
        self._memory, self._health = scheduler.memory, scheduler.health
        self._stream, self._number = self._memory.stream(), self._health.current
        self._on_hosts, self._deliver, self._has_arrived = on_hosts, deliver, has_arrived
        self._scheduler, self._outputs = scheduler, outputs
        self._undelivered = scheduler.lanes.undelivered
        self._undelivered[self] = self._health
        self._done: Request | None = None

    def is_completed(self) -> bool:
        if self._done:
            return self._done.is_completed()
        if not self._on_hosts.is_completed():
            return False
        return bool(self._health.refusal) or (self._has_arrived() and self._launch().is_completed())

    def wait(self) -> None:
        (self._done or self._launch()).wait()

    def overlaps(self, others: Sequence[tuple[int, tuple[int, int]]]) -> bool:
        """Whether it has yet to write within the bounds that another has for the same peer."""
        ours = [] if self._done else self._scheduler.targets(self._outputs)
        return any(p == q and a < d and c < b for p, (a, b) in ours for q, (c, d) in others)

    def _launch(self) -> Request:
        memory, health = self._memory, self._health
        self._on_hosts.wait()
        health.check()
        try:
            with memory.streams.scope(()), using_stream(self._stream), health.serving(self._number):
                self._scheduler.deliver_earlier(self._outputs, before=self)
                del self._undelivered[self]
                self._deliver()
                self._done = memory.streams.checkpoint((self._outputs, self._deliver))
        except BaseException as error:
            health.interrupted(error)
            raise
        del self._outputs, self._deliver, self._has_arrived
        return self._done
