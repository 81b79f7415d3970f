"""When and where a call's thunk runs: at once, or in a lane. A GPU has its own."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial

from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.transfers import link_of

from .address_computation import AddressComputationThunk, Pairing, Spans
from .dispatcher import native
from .lanes import Lanes
from .thunks import Thunk
from .work import AllOf

Regions = Sequence[Region]


class Scheduler(ABC):
    """Runs one call, on any regions."""

    #: The same call as a capsule of native/launcher.h, for the dispatcher. It then also needs:
    native: object = None
    #: ... how operands may overlap, and whether they may lie at offsets that only the GPU knows,
    pairings: Sequence[Pairing] = ()
    follows_device_offsets = False
    #: ... whether the launcher also does what `start` does,
    starts_natively = False
    #: ... and a count of pending calls, which must be 0 for it to be used.
    gate: ctypes.c_int64 | None = None

    @abstractmethod
    def run(self, inputs: Regions, outputs: Regions) -> None:
        """The blocking call."""

    @abstractmethod
    def start(self, inputs: Regions, outputs: Regions) -> Request:
        """Raises ArgumentError only if it has done nothing."""

    def check_start(self) -> None:  # noqa: B027
        """Raise now what `start` would, for a caller that has work to do first."""


class InLane(Scheduler):
    """A collective on the host."""

    def __init__(self, thunk: AddressComputationThunk, lanes: Lanes, health: Health) -> None:
        self._thunk, self._lanes, self.pairings = thunk, lanes, thunk.pairings
        self._follow, self._recorder = partial(_follow_pending, lanes, health), health.recorder
        if thunk.native:
            pending, submit = ctypes.addressof(lanes.collectives), partial(lanes.submit, None)
            self.native = native.in_lane(
                thunk.native, pending, self._follow, submit, health.recorder.timer
            )
            self.starts_natively = lanes.has_threads

    def run(self, inputs: Regions, outputs: Regions) -> None:
        if not self._lanes.is_idle(None):
            self._follow()
        self._recorder.timer.run(self._recorder.current, self._thunk.launch, inputs, outputs, 0)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        self._lanes.require_threads()
        return self._lanes.submit(
            None, self._recorder.timed(self._thunk.launch, inputs, outputs, 0)
        )


def _follow_pending(lanes: Lanes, health: Health) -> None:
    lanes.drain(None)
    health.check()


class ByDirection(Scheduler):
    """Sends and recvs on the host."""

    def __init__(
        self,
        calls: Sequence[Call],
        prepare: Callable[[Sequence[Call]], Thunk | None],
        memory: Memory,
        lanes: Lanes,
    ) -> None:
        """Sends come first. `prepare` gives a thunk that runs some of the calls together, or None
        if it cannot. It can run any one."""

        def on_any_arrays(some: Sequence[Call]) -> AddressComputationThunk | None:
            thunk = prepare(some)
            return AddressComputationThunk(thunk, memory) if thunk else None

        self._thunk, self._keys = on_any_arrays(calls), list(map(link_of, calls))
        self.native, self.gate = self._thunk and self._thunk.native, lanes.transfers
        self.starts_natively = bool(self.native) and lanes.has_threads
        self._alone = cache(lambda index: on_any_arrays(calls[index : index + 1]))
        self._lanes, self._recorder = lanes, lanes.recorder

    def run(self, inputs: Regions, outputs: Regions) -> None:
        if self._thunk and all(map(self._lanes.is_idle, self._keys)):
            self._recorder.timer.run(self._recorder.current, self._thunk.launch, inputs, outputs, 0)
        else:
            self.start(inputs, outputs).wait()

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        self.check_start()
        requests: list[Request] = []
        for index, (key, region) in enumerate(zip(self._keys, (*inputs, *outputs), strict=True)):
            sides = ([region], []) if key.is_send else ([], [region])
            thunk = self._alone(index)
            assert thunk
            requests.append(self._lanes.submit(key, self._recorder.timed(thunk.begin, *sides)))
        return AllOf(requests)

    def check_start(self) -> None:
        self._lanes.require_threads()


class Exchanging(Scheduler):
    """Reads every message before any is overwritten, and keeps those to this rank from `inner`."""

    def __init__(
        self, inner: Scheduler | None, calls: Sequence[Call], me: int, memory: Memory
    ) -> None:
        self._inner, self._memory = inner, memory
        self._is_own = [link_of(call).peer == me for call in calls]
        if inner and not any(self._is_own):
            self.native, self.gate = inner.native, inner.gate
            self.starts_natively = inner.starts_natively

    def run(self, inputs: Regions, outputs: Regions) -> None:
        with_peers = self._with_peers(inputs, outputs)
        if any(self._is_own):
            self._memory.streams.checkpoint((inputs, outputs))
        if self._inner:
            self._inner.run(*with_peers)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        if self._inner:
            self._inner.check_start()
        with_peers = self._with_peers(inputs, outputs)
        copied = self._memory.streams.checkpoint((inputs, outputs))
        return AllOf([copied, self._inner.start(*with_peers)]) if self._inner else copied

    def _with_peers(self, inputs: Regions, outputs: Regions) -> tuple[Regions, Regions]:
        memory, written = self._memory, Spans(map(self._memory.bounds, outputs))
        regions = [*inputs, *outputs]
        for index, source in enumerate(inputs):
            if written.meets(*memory.bounds(source)):
                copy = memory.stand_in(source.view)
                memory.kernels.copy(copy, source)
                regions[index] = Region(copy)
        own = [region for region, is_own in zip(regions, self._is_own, strict=True) if is_own]
        count = len(own) // 2
        for source, target in zip(own[:count], own[count:], strict=True):
            memory.kernels.copy(target, source)
        others = [r for r, is_own in zip(regions, self._is_own, strict=True) if not is_own]
        return others[: len(inputs) - count], others[len(inputs) - count :]
