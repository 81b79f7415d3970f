"""On simulated ranks a non-blocking call's result appears only when it is asked for, so that code
which reads it early fails there every time."""

import threading
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from weakref import WeakKeyDictionary

import numpy as np

from collectives_runtime.faults.health import Health
from collectives_runtime.memory.streams import Request
from collectives_runtime.memory.windows import Region
from collectives_runtime.ops.calls import Call

from .lanes import LaneKey, Lanes
from .schedulers import Regions, Scheduler


class _Hidden:
    """An output, and the copy that the call writes in its place."""

    def __init__(self, target: np.ndarray, lane: LaneKey) -> None:
        self.target, self.copy, self.lane = target, target.copy(), lane
        self.low, high = np.lib.array_utils.byte_bounds(target)
        #: A power of two above its length.
        self.reach = 1 << (high - self.low).bit_length()
        #: Set if its lane reveals it.
        self.revealing: Request | None = None

    def reveal(self) -> None:
        self.target[...] = self.copy


class _Unrevealed:
    """A group's hidden outputs. Those of one lane and like length are sorted by address, so that
    finding the ones near an array does not take longer as more calls are pending."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sorted: dict[LaneKey, dict[int, list[_Hidden]]] = defaultdict(dict)

    def add(self, output: _Hidden) -> None:
        with self._lock:
            insort(self._sorted[output.lane].setdefault(output.reach, []), output, key=_low)

    def remove(self, output: _Hidden) -> None:
        with self._lock:
            alike = self._sorted[output.lane][output.reach]
            del alike[alike.index(output, bisect_left(alike, output.low, key=_low))]

    def sharing(self, view: np.ndarray, lane: LaneKey) -> list[_Hidden]:
        (low, high), near = np.lib.array_utils.byte_bounds(view), []
        with self._lock:
            for reach, alike in self._sorted[lane].items():
                first, end = (bisect_left(alike, at, key=_low) for at in (low - reach, high))
                near += alike[first:end]
        return [output for output in near if np.shares_memory(output.target, view)]


_low = attrgetter("low")
_of_group: WeakKeyDictionary[Lanes, _Unrevealed] = WeakKeyDictionary()


class DeferredResults(Scheduler):
    def __init__(self, inner: Scheduler, call: Call, lanes: Lanes, health: Health) -> None:
        self._inner, self._lanes, self._health = inner, lanes, health
        self._links = None if call.links is None else [to for to in call.links if not to.is_send]
        self._keeps_rows = call.spec.needs_out and call.links is None
        self._unrevealed = _of_group.setdefault(lanes, _Unrevealed())

    def run(self, inputs: Regions, outputs: Regions) -> None:
        self._reveal_earlier(inputs, outputs)
        self._inner.run(inputs, outputs)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        self._reveal_earlier(inputs, outputs)
        may_change = self._keeps_rows and not self._lanes.is_idle(None)
        hidden = list(map(_Hidden, [target.view for target in outputs], self._lanes_of(outputs)))
        for output in hidden if may_change else ():
            self._lanes.submit(None, partial(np.copyto, output.copy, output.target))
        request = self._inner.start(inputs, [Region(output.copy) for output in hidden])
        return _DeferredResult(request, hidden, self._unrevealed, self._lanes, self._health)

    def _lanes_of(self, outputs: Regions) -> list[LaneKey]:
        if self._links is None:
            return [None] * len(outputs)
        return list(self._links)

    def _reveal_earlier(self, inputs: Regions, outputs: Regions) -> None:
        """The calls of one lane run in order on real ranks, so one may use the memory that an
        earlier one writes."""
        if not self._lanes.undelivered:
            return
        regions = [*inputs, *outputs] if self._links is None else outputs
        for (view, _), lane in zip(regions, self._lanes_of(regions), strict=True):
            for earlier in self._unrevealed.sharing(view, lane):
                self._unrevealed.remove(earlier)
                earlier.revealing = self._lanes.submit(lane, earlier.reveal)


class _DeferredResult:
    def __init__(
        self,
        inner: Request,
        hidden: Sequence[_Hidden],
        unrevealed: _Unrevealed,
        lanes: Lanes,
        health: Health,
    ) -> None:
        self._inner, self._hidden, self._health = inner, hidden, health
        self._undelivered, self._unrevealed = lanes.undelivered, unrevealed
        self._undelivered[self] = None
        for output in hidden:
            unrevealed.add(output)

    def is_completed(self) -> bool:
        steps = [self._inner, *(output.revealing for output in self._hidden)]
        if not all(step.is_completed() for step in steps if step):
            return False
        if not self._health.refusal:
            self.wait()
        return True

    def wait(self) -> None:
        due = self._hidden if self in self._undelivered else ()
        self._undelivered.pop(self, None)
        for output in due:
            if not output.revealing:
                self._unrevealed.remove(output)
        self._inner.wait()
        for output in due:
            if output.revealing:
                output.revealing.wait()
            else:
                output.reveal()
