"""The operands of an epilogue that do not come from the total, each in its smallest form."""

from typing import NamedTuple

from collectives.programs.array_type import HLO_NAMES
from collectives.programs.epilogues.order import Precedence
from collectives.programs.epilogues.rows import RowLayout
from collectives.programs.fusion.operands import only_widens
from collectives.programs.ir import Computation, Instruction
from collectives.programs.passes.boxes import Declined
from collectives_runtime.ops.epilogues import VALUE_TYPES, Varies, can_apply
from collectives_runtime.ops.pointwise import POINTWISE

#: How many pointwise ops deep an epilogue goes to compute a side operand itself.
MAX_SIDE_DEPTH = 6


class Side(NamedTuple):
    """A value whose elements, in order, are those of the rows, the columns, both or neither."""

    instruction: Instruction
    varies: Varies
    #: If the epilogue computes it. Otherwise it is a constant or an input.
    operands: tuple["Side", ...] = ()

    @property
    def is_constant(self) -> bool:
        return self.instruction.opcode == "constant" and self.instruction.type.size == 1

    def parts(self) -> set["Side"]:
        """Itself, and all that it is computed from, but for constants."""
        own = set() if self.is_constant else {self}
        return own.union(*(operand.parts() for operand in self.operands))


def pointwise_obstacle(x: Instruction) -> str | None:
    """Why no epilogue can hold this pointwise op, if none can."""
    for dtype in (y.dtype for y in (x, *x.operands)):
        if dtype not in VALUE_TYPES:
            return f"an epilogue does not compute in {HLO_NAMES[dtype]}"
    if not can_apply(x.opcode, dtype := x.operands[-1].dtype):
        return f"an epilogue has no {x.opcode} of {HLO_NAMES[dtype]}"
    return None


class SideReader:
    def __init__(self, computation: Computation, order: Precedence) -> None:
        self._only_for = order.only_for
        #: What earlier epilogues compute, which is read and not computed again.
        self.taken: set[Instruction] = set()
        #: Values that only repeat smaller ones, and so need never be in memory.
        self._repeated: set[Instruction] = set()
        for x in computation.instructions:
            keeps_places = x.opcode in POINTWISE or x.opcode == "reshape"
            if x.opcode in ("broadcast", "iota") or (
                keeps_places and self._repeated.issuperset(x.operands)
            ):
                self._repeated.add(x)

    def read(
        self, x: Instruction, varies: Varies, total: Instruction, layout: RowLayout, depth: int
    ) -> Side:
        """For the epilogue of `total`. Raises Declined if it would be written out in full."""

        def follow(y: Instruction, varies: Varies = varies, depth: int = depth) -> Side:
            return self.read(y, varies, total, layout, depth)

        is_full = varies == Varies.EVERYWHERE
        if x.opcode == "reshape":
            return follow(x.operands[0])
        if x.opcode == "broadcast" and x.operands[0].type.size == 1:
            return follow(x.operands[0], Varies.NOWHERE)
        if x.opcode in ("broadcast", "iota") and is_full:
            small = _smallest(x, layout)
            is_given = x.operands and x.operands[0].type.size == small.instruction.type.size
            return follow(x.operands[0], small.varies) if is_given else small
        if x.opcode in POINTWISE and not pointwise_obstacle(x):
            is_cheap = self._only_for.get(x) is total or not is_full or x in self._repeated
            if only_widens(x) or (depth > 0 and is_cheap and x not in self.taken):
                return Side(x, varies, tuple(follow(y, depth=depth - 1) for y in x.operands))
        if is_full and x in self._repeated:
            raise _written_in_full(x)
        return Side(x, varies)


def _smallest(x: Instruction, layout: RowLayout) -> Side:
    """A full broadcast or iota, as one over just the rows or just the columns."""
    axes = x.attributes["dimensions"] if x.operands else (x.attributes["dimension"],)
    varies, first = layout.varies_along(x.shape, axes), layout.first_axis_in_row(x.shape)
    if x.opcode == "iota" and x.shape[axes[0]] == x.type.size:  # it repeats nothing
        return Side(x, Varies.EVERYWHERE)
    if first is None or varies == Varies.EVERYWHERE:
        raise _written_in_full(x)
    shape = tuple(
        n if (Varies.BY_ROW if axis < first else Varies.BY_COLUMN) in varies else 1
        for axis, n in enumerate(x.shape)
    )
    return Side(x.changed(x.operands, shape=shape), varies)


def _written_in_full(x: Instruction) -> Declined:
    return Declined(f"its operand %{x.name} repeats a smaller array, and would be written in full")
