"""A plan is a checked call with its scheduler. Eager calls and programs both run plans."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.faults.callers import user_frame
from collectives_runtime.faults.flight_recorder import CONTROL, Activity, FlightRecorder
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory
from collectives_runtime.ops.calls import Call
from collectives_runtime.ops.uneven import counted_form, with_counts

from .dispatcher import dispatcher_for
from .schedulers import Scheduler
from .slow_path import SlowPath

Invoke = Callable[[Any, Any, FrameType], Any]


def _never(*arguments: Any) -> Any:
    return NotImplemented


class Attempts:
    """Ways to make a call whose arguments may belong to another plan. If they do, or need the slow
    path to be checked, each does nothing and gives NotImplemented."""

    def __init__(self, dispatcher: Any = None) -> None:
        #: Like `Plan.run` and `Plan.start`.
        self.attempt: Invoke = getattr(dispatcher, "attempt", _never)
        self.attempt_start: Invoke = getattr(dispatcher, "attempt_start", _never)
        #: Of an exchange. Takes the sends, the recvs, the frame, `async_op`, and whether a message
        #: has a tag after its peer.
        self.attempt_messages: Callable[..., Any] = getattr(dispatcher, "attempt_messages", _never)
        #: Of an uneven call, with any counts. Takes `x`, `out`, the frame, `async_op`, and
        #: `counts` and None, or `send_counts` and `recv_counts`.
        self.attempt_counts: Callable[..., Any] = getattr(dispatcher, "attempt_counts", _never)
        #: The same, where there may be no counts, as torch.distributed means it: a dense tensor of
        #: any shape is the run of its elements, and autograd learns nothing of the call.
        self.attempt_flat: Callable[..., Any] = getattr(dispatcher, "attempt_flat", _never)
        #: Takes `x`, `out` and `send_counts`, and gives True if only `recv_counts` could be wrong.
        self.takes_counts: Callable[..., Any] = getattr(dispatcher, "takes_counts", _never)


NO_PLAN = Attempts()


class Plan(Attempts):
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
        self.call, self.dimensions, self._means = call, dimensions, (scheduler, memory, health)
        #: A list has one for each large array and each bucket, and is recorded with the first.
        self.parts = dimensions, *later_parts
        inputs, results = call.inputs(health.position), call.results(health.position)
        activity = _activity(call, dimensions, health.recorder, health.position)
        slow = SlowPath(call, inputs, results, scheduler, memory, health, activity)
        dispatcher = dispatcher_for(call, scheduler, memory, health, activity, slow.launch)
        super().__init__(dispatcher)
        if not all(info.size for info in (*inputs, *results)):  # launchers need counts for those
            dispatcher, self.attempt, self.attempt_start = None, _never, _never

        #: Takes `x`, `out` and the user's frame. Returns the result, which is `out` if that is
        #: given, or None on a rank that has none.
        self.run: Invoke = dispatcher or slow.run
        #: Like `run`, but returns a `Work`.
        self.start: Invoke = (
            dispatcher.start if dispatcher and scheduler.starts_natively else slow.start
        )
        #: Like `run`, as a later step of the call that was recorded last.
        self.resume = slow.launch

    def __call__(self, x: Any, *, out: Any) -> Any:
        return self.run(x, out, user_frame())

    def resized(self, call: Call) -> "Plan":
        """For a call with an equal spec, if the thunk takes its lengths from the operands."""
        return Plan(replace(call, spec=self.call.spec), self.dimensions, *self._means)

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


def _activity(
    call: Call, dimensions: LaunchDimensions, recorder: FlightRecorder, position: int
) -> Activity:
    def for_counts(counts: bytes) -> Activity:
        changed = with_counts(call, memoryview(counts).cast("q"))
        return _activity(changed, dimensions, recorder, position)

    sent = call.inputs(position) if call.links is None else call.operands
    return recorder.activity(
        call.spec.name,
        str(call),
        dimensions if call.operands else CONTROL,
        sum(info.nbytes for info in sent),
        call.links,
        call.fingerprint,
        for_counts if counted_form(call).row_bytes else None,
    )
