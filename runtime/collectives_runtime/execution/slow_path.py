"""The calls that the native dispatcher declines: it stages their operands, or refuses them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.flight_recorder import Activity
from collectives_runtime.faults.health import Health
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.tensors import mark_written, untraced
from collectives_runtime.memory.windows import Region, owner_of
from collectives_runtime.ops.calls import ArrayInfo, Call

from .address_computation import Spans
from .gradients import warn_of_cut_gradient
from .schedulers import Scheduler
from .work import Work


@dataclass(frozen=True)
class SlowPath:
    """The full checks, for any operand."""

    call: Call
    inputs: Sequence[ArrayInfo]
    results: Sequence[ArrayInfo]
    scheduler: Scheduler
    memory: Memory
    health: Health
    activity: Activity

    def run(self, x: Any, out: Any, caller: FrameType) -> Any:
        self._record(caller)
        return self.launch(x, out)

    def start(self, x: Any, out: Any, caller: FrameType) -> Work:
        self._record(caller)
        return self.launch(x, out, is_async=True)

    @untraced
    def launch(self, x: Any, out: Any, is_async: bool = False) -> Any:
        """A call that has just been recorded."""
        memory, health, is_list = self.memory, self.health, self.call.is_plural
        health.check()
        xs = x if is_list or len(self.inputs) > 1 else (x,)
        outs = out if is_list and is_sequence(out) else (out,)
        has_begun = False
        try:
            with memory.streams.scope((*xs, *outs), self.activity.description):
                sources = self._locate(xs, "x", self.inputs)
                warn_of_cut_gradient(self.call.spec.name, xs[: len(sources)], health)
                result, targets = self._results(xs, out)
                has_begun = True
                if is_async:
                    return Work(self.scheduler.start(sources, targets), result)
                self.scheduler.run(sources, targets)
                return result
        except BaseException as error:
            if isinstance(error, ArgumentError) and not health.refusal:
                health.recorder.retract()
                raise refused(self.call.spec.name, health, error) from None
            if has_begun:
                health.interrupted(error)
            else:
                health.recorder.retract()
            raise

    def _record(self, caller: FrameType) -> None:
        if self.health.refusal:
            self.health.check()
        self.health.recorder.record(self.activity, caller)

    def _results(self, xs: Sequence[Any], out: Any) -> tuple[Any, list[Region]]:
        """What the call returns, and where that lies."""
        memory, is_list = self.memory, self.call.is_plural
        if out is None and not self.call.spec.needs_out:
            new = [memory.result_for(x, *info) for x, info in zip(xs, self.results, strict=False)]
            regions = [memory.locate(array, "the result") for array in new]
            if self.call.spec.has_several_results:
                return tuple(new), regions
            return new if is_list else next(iter(new), None), regions
        if not is_list and not self.results:
            return None, []
        if is_list and not (is_sequence(out) and len(out) == len(self.results)):
            raise ArgumentError(
                f"out must be a list of {len(self.results)} arrays, one for each result"
            )
        outs = out if is_list else (out,)
        regions = self._locate(outs, "out", self.results)
        if is_list:
            self._check_apart(regions)
        for array in outs:
            mark_written(owner_of(array))
        return out, regions

    def _locate(
        self, operands: Sequence[Any], side: str, wanted: Sequence[ArrayInfo]
    ) -> list[Region]:
        regions = []
        for index, info in enumerate(wanted):
            name = self.call.spec.operand_name(self.call, side, index)
            region = self.memory.locate(operands[index], name, written=side == "out")
            found = ArrayInfo(region.view.shape, region.view.dtype)
            if found != info:
                order = "" if found.dtype.isnative else " in a foreign byte order"
                raise ArgumentError(
                    f"{name} is {found}{order}, but {self.call} over {self.call.group_size} ranks "
                    f"needs {info}; pass that"
                )
            regions.append(region)
        return regions

    def _check_apart(self, regions: Sequence[Region]) -> None:
        """Those with gaps may interleave, as a grid's columns do. They are written in turn."""
        memory = self.memory
        placed = {at: r for at, r in enumerate(regions) if r.view.size and not r.shifts}
        starts = Counter((memory.address(view), view.strides) for view, _ in placed.values())
        solid = {at: memory.bounds(r) for at, r in placed.items() if memory.is_dense(r.view)}
        spans = Spans(solid.values())
        for at, (view, _) in placed.items():
            is_repeated = starts[memory.address(view), view.strides] > 1
            if is_repeated or (at in solid and spans.meets(*solid[at]) > 1):
                name = self.call.spec.operand_name(self.call, "out", at)
                raise ArgumentError(f"{name} shares memory with another result; give each its own")


def is_sequence(operand: Any) -> bool:
    return isinstance(operand, list | tuple)


def refused(name: str, health: Health, error: ArgumentError) -> ArgumentError:
    """`error`, saying which call on which rank it is about."""
    return ArgumentError(f"{name} on rank {health.rank}: {error}")
