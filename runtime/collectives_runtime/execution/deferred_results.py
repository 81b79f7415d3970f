"""On simulated ranks a non-blocking call's result appears only when it is asked for, so that code
which reads it early fails there every time."""

from collections.abc import Sequence
from functools import partial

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
        self.low, self.high = np.lib.array_utils.byte_bounds(target)
        #: Set if its lane reveals it.
        self.revealing: Request | None = None

    def reveal(self) -> None:
        self.target[...] = self.copy


class DeferredResults(Scheduler):
    def __init__(self, inner: Scheduler, call: Call, lanes: Lanes, health: Health) -> None:
        self._inner, self._lanes, self._health = inner, lanes, health
        self._links = None if call.links is None else [to for to in call.links if not to.is_send]

    def run(self, inputs: Regions, outputs: Regions) -> None:
        self._reveal_earlier(inputs, outputs)
        self._inner.run(inputs, outputs)

    def start(self, inputs: Regions, outputs: Regions) -> Request:
        follows = self._reveal_earlier(inputs, outputs)
        hidden = list(map(_Hidden, [target.view for target in outputs], self._lanes_of(outputs)))
        for output in hidden if follows and self._links is None else ():  # for rows that are kept
            self._lanes.submit(None, partial(np.copyto, output.copy, output.target))
        request = self._inner.start(inputs, [Region(output.copy) for output in hidden])
        return _DeferredResult(request, hidden, self._lanes, self._health)

    def _lanes_of(self, outputs: Regions) -> list[LaneKey]:
        if self._links is None:
            return [None] * len(outputs)
        return list(self._links)

    def _reveal_earlier(self, inputs: Regions, outputs: Regions) -> bool:
        """The calls of one lane run in order on real ranks, so one may use the memory that an
        earlier one writes. Returns whether this one does."""
        pending = [
            result for result in self._lanes.undelivered if isinstance(result, _DeferredResult)
        ]
        regions, follows = [*inputs, *outputs] if self._links is None else outputs, False
        for (view, _), lane in (
            zip(regions, self._lanes_of(regions), strict=True) if pending else ()
        ):
            low, high = np.lib.array_utils.byte_bounds(view)
            for earlier in (output for result in pending for output in result.hidden):
                is_near = earlier.low < high and low < earlier.high and earlier.lane == lane
                if is_near and np.shares_memory(earlier.target, view):
                    follows = True
                    if not earlier.revealing:
                        earlier.revealing = self._lanes.submit(lane, earlier.reveal)
        return follows


class _DeferredResult:
    def __init__(
        self, inner: Request, hidden: Sequence[_Hidden], lanes: Lanes, health: Health
    ) -> None:
        self._inner, self.hidden, self._health = inner, hidden, health
        self._undelivered = lanes.undelivered
        self._undelivered[self] = None

    def is_completed(self) -> bool:
        steps = [self._inner, *(output.revealing for output in self.hidden)]
        if not all(step.is_completed() for step in steps if step):
            return False
        if not self._health.refusal:
            self.wait()
        return True

    def wait(self) -> None:
        is_due = self in self._undelivered
        self._undelivered.pop(self, None)
        self._inner.wait()
        for output in self.hidden if is_due else ():
            if output.revealing:
                output.revealing.wait()
            else:
                output.reveal()
