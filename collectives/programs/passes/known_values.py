"""Values that depend only on ids and constants, and so are known when a program is compiled."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from collectives.programs.array_type import U32
from collectives.programs.ir import (
    CONTROL_FLOW,
    IDS,
    Computation,
    Instruction,
    ancestors,
    constant,
    regions,
    reshape,
    rewrite,
)
from collectives.programs.local_ops import LOCAL, evaluate
from collectives.programs.program import ids_of
from collectives_runtime.ops.pointwise import POINTWISE

MAX_KNOWN_ELEMENTS = 1 << 16


class Ranks(NamedTuple):
    """How many ranks run a program, and as how many replicas."""

    total: int
    replicas: int

    def lookup(self, table: np.ndarray) -> Instruction:
        """An instruction whose value on each rank is that rank's row of `table`."""
        if (table == table[0]).all():
            return constant(table[0])
        rank = Instruction("partition-id")
        if self.replicas > 1:
            partitions = constant(self.total // self.replicas, U32)
            first = Instruction("multiply", [Instruction("replica-id"), partitions])
            rank = Instruction("add", [first, rank])
        starts = [rank] + [constant(0, U32)] * (table.ndim - 1)
        row = Instruction("dynamic-slice", [constant(table), *starts], shape=(1, *table.shape[1:]))
        return reshape(row, table.shape[1:])


def unknown_sources(
    computation: Computation, given: Collection[Instruction] = ()
) -> dict[Instruction, Instruction]:
    """For each value that ids, constants and `given` do not settle: one that it waits for."""
    sources: dict[Instruction, Instruction] = {}
    for x in computation.instructions:
        if x.opcode == "constant" or x.opcode in IDS or x in given:
            continue
        source = next((sources[operand] for operand in x.operands if operand in sources), None)
        if source or x.opcode not in LOCAL or x.type.size > MAX_KNOWN_ELEMENTS:
            sources[x] = source or x
    return sources


class KnownValues:
    """Evaluates a computation's known values on demand, for all ranks at once."""

    def __init__(self, computation: Computation, ranks: Ranks) -> None:
        self.ranks = ranks
        self.unknown = unknown_sources(computation)
        # Axis 0 is the rank. It has length one where all ranks agree by construction.
        self._values: dict[Instruction, np.ndarray] = {}

    def by_rank(self, instruction: Instruction) -> np.ndarray:
        for x in ancestors([instruction], stop=self._values.__contains__):
            if x not in self._values:
                self._values[x] = self._evaluate(x)
        return np.broadcast_to(self._values[instruction], (self.ranks.total, *instruction.shape))

    def _evaluate(self, x: Instruction) -> np.ndarray:
        if x.opcode in IDS:
            ranks = range(self.ranks.total)
            return np.array([ids_of(rank, *self.ranks)[x.opcode] for rank in ranks], x.dtype)
        operands = [self._values[operand] for operand in x.operands]
        count = max(map(len, operands), default=1)
        operands = [np.broadcast_to(value, (count, *value.shape[1:])) for value in operands]
        if x.opcode in POINTWISE:
            return evaluate(np, x, operands)
        return np.stack(
            [evaluate(np, x, [v[rank, ...] for v in operands]) for rank in range(count)]
        )


def sink_known_operands(computation: Computation, ranks: Ranks) -> Computation:
    """Tell loops and branches which of their unchanging operands are constants or tables by id."""
    if not any(x.opcode in CONTROL_FLOW for x in computation.instructions):
        return computation
    known = KnownValues(computation, ranks)

    def stand_in(x: Instruction) -> Instruction | None:
        if x.opcode == "constant":
            return x.copied({})
        small = x.type.size * ranks.total <= MAX_KNOWN_ELEMENTS * 16
        if x in known.unknown or x.dtype.kind not in "biu" or not small:
            return None
        return ranks.lookup(known.by_rank(x))

    def sink(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        if old.opcode not in CONTROL_FLOW:
            return None
        is_loop, last = old.opcode == "while", regions(old)[-1]
        operands = old.operands if is_loop else old.operands[1:]
        fixed = {
            index: value
            for index, x in enumerate(operands)
            if (not is_loop or last.results[index] is last.parameters[index])
            and (value := stand_in(x))
        }

        def specialise(region: Computation) -> Computation:
            parameters = [x.copied({}) for x in region.parameters]
            copies = region.copies([fixed.get(i, x) for i, x in enumerate(parameters)])
            given, effects = ([copies[x] for x in xs] for xs in (region.results, region.effects))
            if is_loop and region is last:  # the loop still carries them, untouched
                given = [parameters[i] if i in fixed else x for i, x in enumerate(given)]
            return sink_known_operands(Computation(parameters, given, effects), ranks)

        return old.changed(new[old].operands, regions=tuple(map(specialise, regions(old))))

    return rewrite(computation, sink)
