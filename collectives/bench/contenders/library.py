"""This library's public calls, made by each method."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import collectives as cc
from collectives.bench.contenders.setup import (
    NEW_RESULT,
    NON_BLOCKING,
    PYTHON_FLOAT,
    RankSetup,
    in_pairs,
    on_a_float,
)
from collectives.bench.driver import Columns, Prepared
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import recording_paused
from collectives.bench.results.schema import OVERLAPPED, SERIAL
from collectives.bench.workloads.counts import ragged_indices
from collectives.bench.workloads.operands import Slot
from collectives.bench.workloads.workload import Problem
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.specs import COLLECTIVES

WINDOW_METHODS = ("host-window", "device-window", "new-window", "copy-and-call")
WORK_METHODS = (SERIAL, OVERLAPPED)
_TWO_STREAMS, UNRECORDED = "two-streams", "unrecorded"
# Those that messages and barriers have too.
_PLAIN_METHODS = ("direct", NON_BLOCKING, _TWO_STREAMS, UNRECORDED, *WORK_METHODS)
METHODS = (*_PLAIN_METHODS, NEW_RESULT, PYTHON_FLOAT, *WINDOW_METHODS, "gather-then-slice")
# In a benchmark "mpi" is plain mpi4py, so the library's own MPI path needs another name.
CHECKED_MPI = "checked-mpi"


def prepare_library(
    setup: RankSetup, algorithm: str, method: str, work: Action | None = None
) -> Prepared:
    """Prepare a public call. Raises ArgumentError, here or in the call, if it cannot run.

    `work` is what the methods that need some run after the call, or beside it.
    """
    if method == UNRECORDED:
        setting, world = recording_paused(), setup.job.second_world(is_recorded=False)
        direct = prepare_library(replace(setup, group=world), algorithm, "direct")
        return replace(direct, subject=replace(direct.subject, setting=setting))
    group, problem, slots = setup.group, setup.problem, setup.operands.slots
    library = setup.operands.library
    # Defaults are left out, as a user leaves them out.
    chosen: dict[str, Any] = {"auto": {}, CHECKED_MPI: {"algorithm": "mpi"}}.get(
        algorithm, {"algorithm": algorithm}
    )
    if problem.collective not in COLLECTIVES and method not in _PLAIN_METHODS:
        raise ArgumentError(f"{problem.collective} is timed on whole arrays, with `out`")
    collective = partial(_collective, group, problem, chosen)
    result, describe = slots[-1].output, partial(describe_last_call, group)
    calls: list[Action]
    match method:
        case "direct":
            calls = _direct_calls(setup, chosen)
        case "non-blocking":
            calls = _non_blocking_calls(setup, chosen | {"async_op": True})
        case "two-streams":
            return _on_two_streams(setup, _direct_calls(setup, chosen), describe)
        case "python-float":
            calls = [on_a_float(_unwrapped(collective()), slot) for slot in slots]
        case "serial" | "overlapped" if work is None:
            raise ArgumentError("work is fitted to one algorithm's time, so name one")
        case "serial" if work:
            calls = [in_turn(call, work) for call in _direct_calls(setup, chosen)]
        case "overlapped" if work:
            calls = [_beside(c, work) for c in _direct_calls(setup, chosen | {"async_op": True})]
        case "new-result":
            calls = [_without_out(_collective(group, p, chosen), s.input) for p, s in setup.turns()]
            result = None
        case "gather-then-slice":
            if problem.collective != "all_gather_slice":
                raise ArgumentError("only all_gather_slice can be done that way")
            gathered = library.allocator((problem.ranks * problem.input_count,), problem.dtype)()
            calls = [partial(group.all_gather, s.input, out=gathered, **chosen) for s in slots]
            # A view costs nothing, which favours this way over ours.
            result = gathered[problem.options["offsets"][group.rank] :][: problem.result_count]
        case "copy-and-call":
            if setup.workload.schedule.timing == "graph":
                raise ArgumentError("the host reads the offset, which a graph cannot capture")
            calls = [_copy_and_call(setup, collective(), slot) for slot in slots]
        case "new-window":
            calls = [_on_new_windows(library.index, collective(), slot) for slot in slots]
        case _:
            start = library.index if method == "device-window" else int
            calls = [_on_windows(collective(), slot, start) for slot in slots]

    return setup.prepared(calls, result, describe)


def describe_last_call(group: Any) -> dict[str, Any]:
    record = group.recent_calls()[-1]
    return {"ran": record.algorithm, "blocks": record.blocks, "threads": record.threads}


def _collective(group: Any, problem: Problem, keywords: dict[str, Any]) -> partial[Any]:
    return partial(getattr(group, problem.collective), **problem.options, **keywords)


def _direct_calls(setup: RankSetup, keywords: dict[str, Any]) -> list[Action]:
    group, problem, slots = setup.group, setup.problem, setup.operands.slots

    def bound(name: str) -> Callable[..., Any]:
        return _unwrapped(partial(getattr(group, name), **keywords))

    match problem.collective:
        case "ragged_all_to_all":
            indices = list(
                map(setup.operands.library.index, ragged_indices(problem.routes, group.rank))
            )
            return [partial(bound(problem.collective), s.input, s.output, *indices) for s in slots]
        case "sendrecv":
            right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
            return [
                partial(bound("exchange"), [(s.input, right)], [(s.output, left)]) for s in slots
            ]
        case "round_trip" if "async_op" in keywords:
            raise ArgumentError("a round trip is made of blocking calls; sendrecv can overlap")
        case "send" | "round_trip":
            pair = partial(in_pairs, problem.collective, bound("send"), bound("recv"))
            return [pair(slot.input, slot.output, group.rank) for slot in slots]
        case "barrier" if "algorithm" in keywords:
            raise ArgumentError("a barrier takes no algorithm")
        case "barrier":
            return [bound("barrier")]
        case _:
            turns = setup.turns()
            return [_with_out(_collective(group, p, keywords), s.input, s.output) for p, s in turns]


def _non_blocking_calls(setup: RankSetup, keywords: dict[str, Any]) -> list[Action]:
    group = setup.group
    if setup.problem.collective != "sendrecv":
        return [partial(_waited_for, start) for start in _direct_calls(setup, keywords)]
    if setup.workload.in_place:
        raise ArgumentError("a pending recv cannot share its array with a send")
    right, left = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    send, recv = partial(group.send, **keywords), partial(group.recv, **keywords)

    def shift(x: Any, out: Any) -> None:
        for pending in recv(out, left), send(x, right):
            pending.wait()

    return [partial(shift, slot.input, slot.output) for slot in setup.operands.slots]


def _waited_for(start: Callable[[], Any]) -> None:
    start().wait()


def _on_two_streams(
    setup: RankSetup, calls: list[Action], describe: Callable[[], Columns]
) -> Prepared:
    device, operands = setup.job.device, setup.operands
    if setup.workload.schedule.timing == "graph":
        raise ArgumentError("a graph is captured on one stream")
    to_first, to_second = map(operands.library.stream_selector, device.two_streams())
    is_second = cycle((False, True))

    def alternating(call: Action) -> object:
        if not next(is_second):
            return call()
        to_second()
        try:
            return call()
        finally:
            to_first()

    def load(draw: int) -> None:
        """The second stream is not ordered with the first, on which the data are written."""
        device.synchronize()
        operands.fill(draw)
        device.synchronize()

    calls = [partial(alternating, call) for call in calls]
    return replace(setup.prepared(calls, operands.slots[-1].output, describe), load=load)


def in_turn(first: Action, second: Action) -> Action:
    def serial() -> None:
        first()
        second()

    return serial


def _beside(start: Callable[[], Any], work: Action) -> Action:
    def overlapped() -> None:
        pending = start()
        work()
        pending.wait()

    return overlapped


def _unwrapped(collective: partial[Any]) -> Callable[..., Any]:
    """A partial copies its keywords on every call, which a user's own line of code does not."""
    return collective if collective.keywords else collective.func


def _with_out(collective: partial[Any], x: Any, out: Any) -> Action:
    function = _unwrapped(collective)
    return lambda: function(x, out=out)


def _without_out(collective: partial[Any], x: Any) -> Action:
    function = _unwrapped(collective)
    return lambda: function(x)


def _on_windows(collective: partial[Any], slot: Slot, start: Callable[[int], Any]) -> Action:
    source = cc.dynamic_slice(slot.input_buffer, (start(slot.input_start),), slot.input.shape)
    target = cc.dynamic_slice(slot.output_buffer, (start(slot.output_start),), slot.output.shape)
    return _with_out(collective, source, target)


def _on_new_windows(index: Callable[[int], Any], collective: partial[Any], slot: Slot) -> Action:
    i, j = index(slot.input_start), index(slot.output_start)
    source, target = slot.input_buffer, slot.output_buffer
    x_shape, y_shape = tuple(slot.input.shape), tuple(slot.output.shape)
    return lambda: collective(
        cc.dynamic_slice(source, (i,), x_shape), out=cc.dynamic_slice(target, (j,), y_shape)
    )


def _copy_and_call(setup: RankSetup, collective: Callable[..., Any], slot: Slot) -> Action:
    """Do by hand what a window does, at its cheapest: one read of the offset, no allocation."""
    problem, library = setup.problem, setup.operands.library
    offset = library.index(slot.input_start)
    source, target = slot.input_buffer, slot.output_buffer
    x, y = (library.allocator(s, problem.dtype)() for s in (problem.shape, problem.result_shape))
    x_count, y_count = problem.input_count, problem.result_count
    shift = slot.output_start - slot.input_start

    def call() -> None:
        start = int(offset)
        x[...] = source[start : start + x_count]
        collective(x, out=y)
        target[start + shift : start + shift + y_count] = y

    return call
