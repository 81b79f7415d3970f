"""How many bytes a program makes each rank receive."""

import numpy as np

from collectives.programs.communication import bytes_received
from collectives.programs.interpreter import interpret
from collectives.programs.ir import COLLECTIVES, IDS, Computation, Instruction, regions
from collectives.programs.passes.host_placement import known_counters
from collectives.programs.passes.known_values import unknown_sources
from collectives.programs.program import Program

MAX_COUNTED_TRIPS = 10_000


def trip_count(loop: Instruction) -> int | None:
    """None if data or the rank decides, or if there are too many trips to count."""
    loop = loop.attributes.get("unplaced", loop)
    condition, body = regions(loop)
    constants = [index for index, x in enumerate(loop.operands) if x.opcode == "constant"]
    counters = known_counters(loop, constants)
    if condition.results[0] in unknown_sources(
        condition, {condition.parameters[i] for i in counters}
    ):
        return None
    test = Computation([condition.parameters[i] for i in counters], condition.results)
    step = Computation([body.parameters[i] for i in counters], [body.results[i] for i in counters])
    if any(x.opcode in IDS for x in test.instructions + step.instructions):
        return None
    state = tuple(loop.operands[i].attributes["value"] for i in counters)
    for trips in range(MAX_COUNTED_TRIPS + 1):
        if not interpret(Program(test, 1), [state])[0][0]:
            return trips
        (state,) = interpret(Program(step, 1), [state])
    return None


def total_received(computation: Computation, ranks: int) -> np.ndarray:
    """By rank. A loop of unknown length counts once, and a conditional as its busiest branch."""
    total = np.zeros(ranks, object)
    for x in computation.instructions:
        inner = [total_received(region, ranks) for region in regions(x)]
        if x.opcode in COLLECTIVES:
            total += bytes_received(x, ranks)
        elif x.opcode == "conditional":
            total += np.max(inner, axis=0)
        elif any(map(np.any, inner)):
            trips = trip_count(x)
            total += (
                inner[0] + inner[1] if trips is None else inner[0] * (trips + 1) + inner[1] * trips
            )
    return total
