"""A plan is a checked call with its scheduler. Eager calls and programs both run plans."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.faults.flight_recorder import CONTROL
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory
from collectives_runtime.ops.calls import Call

from .dispatcher import dispatcher_for
from .schedulers import Scheduler
from .slow_path import SlowPath

Invoke = Callable[[Any, Any, FrameType], Any]


def never(x: Any, out: Any, caller: FrameType) -> Any:
    """The `attempt` of no plan."""
    return NotImplemented


class Plan:
    """The native dispatcher launches what it can, and hands the rest to the slow path.

    `x` is a sequence in a call with several inputs, and both `x` and `out` are in a plural one.
    """

    def __init__(
        self,
        call: Call,
        dimensions: LaunchDimensions,
        scheduler: Scheduler,
        memory: Memory,
        health: Health,
        later_parts: Sequence[LaunchDimensions] = (),
    ) -> None:
        self.call, self.dimensions = call, dimensions
        #: A list has one for each large array and each bucket, and is recorded with the first.
        self.parts = dimensions, *later_parts
        inputs, results = call.inputs(health.position), call.results(health.position)
        activity = health.recorder.activity(
            call.spec.name,
            str(call),
            dimensions if call.operands else CONTROL,
            sum(info.nbytes for info in (inputs if call.links is None else call.operands)),
            call.links,
            call.fingerprint,
        )
        slow = SlowPath(call, inputs, results, scheduler, memory, health, activity)
        dispatcher = dispatcher_for(call, scheduler, memory, health, activity, slow.launch)

        #: Takes `x`, `out` and the user's frame. Returns the result, which is `out` if that is
        #: given, or None on a rank that has none.
        self.run: Invoke = dispatcher or slow.run
        #: Like `run`, but returns a `Work`.
        self.start: Invoke = (
            dispatcher.start if dispatcher and scheduler.starts_natively else slow.start
        )
        #: Like `run`, as a later step of the call that was recorded last.
        self.resume = slow.launch
        #: Like `run`, for an `x` that may belong to another plan, and then gives NotImplemented.
        self.attempt: Invoke = dispatcher.attempt if dispatcher else never

    def __call__(self, x: Any, *, out: Any) -> Any:
        return self.run(x, out, user_frame())

    def give_way(self, successor: "Callable[[], Plan | None]") -> None:
        """Become `successor()` in the first call for which there is one."""

        def checking(method: str) -> Invoke:
            own = getattr(self, method)

            def invoke(x: Any, out: Any, caller: FrameType) -> Any:
                if not (plan := successor()):
                    return own(x, out, caller)
                vars(self).update(vars(plan))
                return getattr(plan, method)(x, out, caller)

            return invoke

        self.run, self.start = checking("run"), checking("start")
