"""How often a loop runs, where constants alone decide that."""

from typing import NamedTuple

import numpy as np

from collectives.programs.ir import IDS, Computation, Instruction, regions
from collectives.programs.local_ops import evaluate_computation
from collectives.programs.passes.host_placement import known_counters
from collectives.programs.passes.known_values import unknown_sources

# A loop that does not simply count upwards is measured by running its counters.
MAX_TRIED_TRIPS = 10_000


class Counters(NamedTuple):
    """The part of a loop's state that decides its length."""

    initial: list[np.ndarray]
    test: Computation
    step: Computation


def counters_of(loop: Instruction) -> Counters | None:
    """None if data or the rank has a say in how often the loop runs."""
    loop = loop.attributes.get("unplaced", loop)
    condition, body = regions(loop)
    kept = known_counters(loop, [i for i, x in enumerate(loop.operands) if x.opcode == "constant"])
    test = Computation([condition.parameters[i] for i in kept], condition.results)
    step = Computation([body.parameters[i] for i in kept], [body.results[i] for i in kept])
    asks_rank = any(x.opcode in IDS for x in test.instructions + step.instructions)
    if asks_rank or unknown_sources(test, set(test.parameters)):
        return None
    return Counters([loop.operands[i].attributes["value"] for i in kept], test, step)


def trip_count(loop: Instruction) -> int | None:
    """None if data or the rank decides, or if there are too many trips to try."""
    if not (counters := counters_of(loop)):
        return None
    if (trips := _trips_upwards(*counters)) is not None:
        return trips
    state, test, step = counters
    for trips in range(MAX_TRIED_TRIPS + 1):
        if not evaluate_computation(test, state)[0]:
            return trips
        state = evaluate_computation(step, state)
    return None


def _trips_upwards(initial: list[np.ndarray], test: Computation, step: Computation) -> int | None:
    """The length of `for (i = first; i < limit; i++)`, the form of every fori_loop and scan."""
    (goes_on,) = test.results
    if goes_on.attributes.get("direction") != "LT":
        return None
    counter, limit = goes_on.operands
    if counter not in test.parameters or counter.dtype.kind not in "iu":
        return None
    at = test.parameters.index(counter)
    following = step.results[at]
    if following.opcode != "add" or following.operands[0] is not step.parameters[at]:
        return None
    carried = zip(test.parameters, initial, step.parameters, step.results, strict=True)
    unchanging = {x: value for x, value, before, after in carried if after is before}
    stop = unchanging.get(limit, limit.attributes.get("value"))
    if stop is None or following.operands[1].attributes.get("value") != 1:
        return None
    return max(int(stop) - int(initial[at]), 0)
