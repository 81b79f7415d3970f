"""Loops and branches that not all ranks go through alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from collectives.programs.ir import (
    CONTROL_FLOW,
    IDS,
    Computation,
    Instruction,
    everywhere,
    regions,
    rewrite,
)
from collectives.programs.passes.host_placement import known_counters
from collectives.programs.passes.known_values import unknown_sources
from collectives.programs.shape_rules import Groups


class Counters(NamedTuple):
    """The part of a loop's state that decides its length."""

    initial: tuple[np.ndarray, ...]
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
    return Counters(tuple(loop.operands[i].attributes["value"] for i in kept), test, step)


def confine_permutes(entry: Computation, ranks: int) -> Computation:
    """A permute runs on the group of all ranks. Where some might not come, give it smaller ones."""

    def confine(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        if old.opcode != "collective-permute":
            return None
        return old.changed(new[old].operands, groups=_components(old.attributes["pairs"], ranks))

    def descend(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        if old.opcode not in CONTROL_FLOW:
            return None
        if old.opcode == "while" and counters_of(old):
            inner = [confine_permutes(region, ranks) for region in regions(old)]
        else:
            inner = [everywhere(region, lambda c: rewrite(c, confine)) for region in regions(old)]
        return old.changed(new[old].operands, regions=tuple(inner))

    steers = any(x.opcode in CONTROL_FLOW for x in entry.instructions)
    return rewrite(entry, descend) if steers else entry


def _components(pairs: Groups, ranks: int) -> Groups:
    """The chains and rings that the pairs form. A rank in no pair is alone."""
    target_of = {pair[0]: pair[1] for pair in pairs}
    heads = sorted(set(range(ranks)).difference(target_of.values()))
    components, seen = [], set()
    for rank in (*heads, *range(ranks)):
        members = []
        while rank not in seen:
            seen.add(rank)
            members.append(rank)
            rank = target_of.get(rank, rank)
        if members:
            components.append(tuple(sorted(members)))
    return tuple(components)
