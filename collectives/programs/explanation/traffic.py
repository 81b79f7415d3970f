"""How many bytes a program makes each rank receive."""

import numpy as np

from collectives.programs.communication import bytes_received
from collectives.programs.interpreter import interpret
from collectives.programs.ir import COLLECTIVES, Computation, Instruction, regions
from collectives.programs.passes.divergence import counters_of
from collectives.programs.program import Program

MAX_COUNTED_TRIPS = 10_000


def trip_count(loop: Instruction) -> int | None:
    """None if data or the rank decides, or if there are too many trips to count."""
    if not (counters := counters_of(loop)):
        return None
    state, test, step = counters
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
