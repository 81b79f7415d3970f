"""A planned program as JSON-ready data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import zip_longest
from typing import Any

from collectives.programs import fusion
from collectives.programs.communication import (
    bytes_received,
    call_of,
    groups_of,
    options_of,
)
from collectives.programs.explanation.traffic import total_received
from collectives.programs.ir import Instruction
from collectives.programs.lowering.schedule import (
    Branch,
    BufferCopy,
    Collective,
    DynamicSlice,
    Home,
    HostCompute,
    Launch,
    Loop,
    Place,
    SendOrRecv,
    Step,
    Wait,
    buffers_of,
    inner_steps,
    operands_of,
)
from collectives.programs.passes.narrowing import Decision
from collectives.programs.passes.trip_counts import trip_count
from collectives.programs.planning import Planned
from collectives_runtime.algorithms.catalog import LaunchDimensions
from collectives_runtime.algorithms.choice import parts_on_gpus

Entry = dict[str, Any]
#: How each part of one call runs, given the collectives that share it. Empty if that is unknown.
PartsOf = Callable[[Sequence[Instruction]], Sequence[LaunchDimensions]]


def explain(planned: Planned, loaded: PartsOf | None = None) -> Entry:
    """Without plans that a rank has `loaded`, it tells what the planner would choose."""
    parts_of = loaded or partial(_predicted, planned)
    ranks = planned.ranks.total
    return {
        "format": 1,
        "program": planned.program.name,
        "ranks": ranks,
        "backend": planned.target.backend,
        "thunks": list(_thunks(planned.schedule.steps, ranks, parts_of, 0)),
        "rewrites": list(map(_decision, planned.decisions)),
        "bytes_received": {
            "before": total_received(planned.program.entry, ranks).tolist(),
            "after": total_received(planned.optimized, ranks).tolist(),
        },
        "scratch_bytes": sum(planned.schedule.slot_sizes),
    }


def _predicted(planned: Planned, together: Sequence[Instruction]) -> Sequence[LaunchDimensions]:
    """For the largest group. On the host, the choice depends on what the ranks find there."""
    if planned.target.backend != "cuda":
        return ()
    largest = max(groups_of(together[0], planned.ranks.total), key=len)
    return parts_on_gpus(call_of(together, largest), largest, planned.target.topology)


def _decision(decision: Decision) -> Entry:
    entry = decision._asdict()
    if spec := entry.pop("offset_map"):
        entry["offset_map"] = {
            "shard_size": spec.shard_size,
            "slice_size": spec.slice_size,
            "readers": spec.readers,
            "owners": spec.owners,
        }
    return entry


def _source_of(places: Sequence[Place]) -> str:
    return "host" if all(place.known_to_host for place in places) else "device"


def _window(role: str, window: DynamicSlice) -> Entry:
    sides = {"of": str(window.parent.type), "sizes": window.sizes}
    return {"role": role, **sides, "offsets": _source_of(window.starts)}


def _thunks(steps: Sequence[Step], ranks: int, parts_of: PartsOf, depth: int) -> Iterator[Entry]:
    for step in steps:
        for nesting, entry in enumerate(_entries(step, ranks, parts_of)):
            yield {**entry, "depth": depth + nesting}
        for number, inner in enumerate(inner_steps(step)):
            part = ("condition", "body")[number] if isinstance(step, Loop) else f"branch {number}"
            for entry in _thunks(inner, ranks, parts_of, depth + 1):
                yield {"part": part, **entry}


def _entries(step: Step, ranks: int, parts_of: PartsOf) -> list[Entry]:
    """A step's thunk, and then the one that it wraps, if any."""
    if isinstance(step, BufferCopy):
        kind = "dynamic-slice" if isinstance(step.source, DynamicSlice) else "copy"
        kind = "dynamic-update-slice" if isinstance(step.target, DynamicSlice) else kind
        if buffers_of(step.source)[0].home is Home.HOST:
            kind = "upload"
        if buffers_of(step.target)[0].home is Home.HOST:
            kind = "host-copy"
        return [{"kind": kind, "result": str(step.target.type)}]
    if isinstance(step, Wait):
        return [{"kind": "async-done", "name": step.started.instruction.name}]
    x = step.instruction
    results = [t for y in (step.together if isinstance(step, Collective) else [x]) for t in y.types]
    entry: Entry = {"kind": x.opcode, "name": x.name, "result": ", ".join(map(str, results))}
    match step:
        case HostCompute():
            return [entry]
        case SendOrRecv():
            return [entry | ({"pairs": x.attributes["pairs"]} if "pairs" in x.attributes else {})]
        case Loop():
            return [
                entry | {"decided_on": _source_of([step.predicate]), "trip_count": trip_count(x)}
            ]
        case Branch():
            return [entry | {"decided_on": _source_of([step.predicate])}]
        case Collective():
            received = zip(*(bytes_received(y, ranks) for y in step.together), strict=True)
            entry |= options_of(x) | {"bytes_received": list(map(sum, received))}
            entry |= {"async": step.is_async}
            if "groups" in x.attributes:
                entry["replica_groups"] = groups_of(x, ranks)
            if launches := list(map(asdict, parts_of(step.together))):
                entry |= launches[0] | {"launches": launches}
            if epilogue := x.attributes.get("epilogue"):
                entry["ops"] = [value.opcode for value in epilogue.values if value.operands]
        case Launch() if x.opcode == "fusion":
            entry |= fusion.describe(x)
    roles = ["input"] * len(step.inputs)
    sides = zip_longest(roles, operands_of(step), fillvalue="output")
    windows = [_window(role, side) for role, side in sides if isinstance(side, DynamicSlice)]
    wrapper = {"kind": "address-computation", "name": x.name, "windows": windows}
    return [wrapper, entry] if windows else [entry]
