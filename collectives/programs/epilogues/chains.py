"""Which of the ops that follow an all-reduce its epilogue can hold."""

from collections.abc import Sequence

from collectives.programs.array_type import HLO_NAMES
from collectives.programs.epilogues.rows import RowLayout
from collectives.programs.epilogues.sides import (
    MAX_SIDE_DEPTH,
    Side,
    SideReader,
    pointwise_obstacle,
)
from collectives.programs.fusion.groups import MAX_OPS
from collectives.programs.ir import Instruction
from collectives.programs.passes.boxes import Declined
from collectives_runtime.ops.epilogues import COMBINERS, MAX_ARRAYS, TOTAL_TYPES, Varies
from collectives_runtime.ops.pointwise import POINTWISE

#: They only put an epilogue's value in another shape.
VIEWS = frozenset({"reshape", "broadcast", "async-done"})
MAX_REDUCTIONS = 8
#: One block reduces a row. A longer one is better split over the GPU by a kernel of its own.
MAX_REDUCED_WIDTH = 1 << 17
_MAX_WIDTHS_TRIED = 3

#: Each operand of a member is another member, or a side operand.
Operands = tuple[Instruction | Side, ...]


class Chain:
    """An all-reduce and its members, which hold a number for each element or for each row."""

    def __init__(self, total: Instruction, width: int) -> None:
        self.total = total
        self.layout = RowLayout(total.type.size // width, width)
        #: In running order, from the all-reduce on.
        self.members: dict[Instruction, Operands] = {total: ()}
        #: Why each op that reads a member is not one.
        self.left_out: dict[Instruction, str] = {}
        self._sides: set[Side] = set()
        self._ops = self._reductions = 0

    def arithmetic(self) -> list[Instruction]:
        return [x for x in self.members if x is not self.total and x.opcode not in VIEWS]

    def side_inputs(self) -> set[Instruction]:
        sides = (side for read in self.members.values() for side in read if isinstance(side, Side))
        return {part.instruction for side in sides for part in side.parts() if not part.operands}

    def drop_last_op(self, reason: str) -> None:
        """With the views that come after it."""
        while (x := self.members.popitem()[0]).opcode in VIEWS:
            self.left_out[x] = reason
        self.left_out[x] = reason

    def grow(self, followers: Sequence[Instruction], reader: SideReader) -> None:
        """`followers` are all that need the total, and nothing that must run after it."""
        from_total = {self.total, *followers}
        for x in followers:
            if self.members.keys().isdisjoint(x.operands):
                continue
            try:
                self._check(x)
                if late := [y for y in x.operands if y in from_total and y not in self.members]:
                    raise Declined(f"it needs %{late[0].name}, which is computed from the total")
                self._add(x, reader)
            except Declined as reason:
                self.left_out[x] = str(reason)

    def _check(self, x: Instruction) -> None:
        if x.opcode in POINTWISE:
            if reason := pointwise_obstacle(x):
                raise Declined(reason)
        elif x.opcode == "reduce":
            self._check_reduce(x)
        elif x.opcode not in VIEWS:
            raise Declined(f"an epilogue has no {x.opcode}")
        elif x.opcode == "broadcast" and not self.layout.spreads_rows(x):
            raise Declined("it does not repeat a row's number along that row")

    def _check_reduce(self, x: Instruction) -> None:
        combiner = x.attributes["combiner"]
        if not isinstance(combiner, str):
            raise Declined("its combiner is more than one op")
        if combiner not in COMBINERS or x.dtype not in TOTAL_TYPES:
            raise Declined(f"an epilogue does not reduce {HLO_NAMES[x.dtype]}")
        if not self.layout.reduces_rows(x):
            raise Declined("it reduces along another axis than the last")
        if self.layout.width > MAX_REDUCED_WIDTH:
            raise Declined(f"an epilogue reduces rows of at most {MAX_REDUCED_WIDTH:,} elements")
        if self._reductions == MAX_REDUCTIONS:
            raise Declined(f"an epilogue holds at most {MAX_REDUCTIONS} reductions")

    def _add(self, x: Instruction, reader: SideReader) -> None:
        if x.opcode in VIEWS:
            self.members[x] = x.operands
            return
        # Computing a side operand saves its kernel, but may take more room than reading it.
        for depth in (MAX_SIDE_DEPTH, 0):
            operands = tuple(self._operand(x, y, reader, depth) for y in x.operands)
            sides = self._sides.union(*(y.parts() for y in operands if isinstance(y, Side)))
            computed = sum(bool(side.operands) for side in sides)
            if self._ops + computed >= MAX_OPS:
                limit = f"holds at most {MAX_OPS} ops"
            elif len(sides) - computed >= MAX_ARRAYS:
                limit = f"reads at most {MAX_ARRAYS - 1} more arrays"
            else:
                self.members[x], self._sides = operands, sides
                self._ops += 1
                self._reductions += x.opcode == "reduce"
                return
        raise Declined(f"an epilogue {limit}")

    def _operand(
        self, x: Instruction, operand: Instruction, reader: SideReader, depth: int
    ) -> Instruction | Side:
        if operand in self.members:
            return operand
        varies = Varies.EVERYWHERE if self.layout.is_full(operand) else Varies.BY_ROW
        if x.opcode == "reduce" and operand is x.operands[1]:
            varies = Varies.NOWHERE
        return reader.read(operand, varies, self.total, self.layout, depth)


def longest_chain(
    total: Instruction, followers: Sequence[Instruction], reader: SideReader
) -> Chain:
    """Rows lie along the total's last axis, or along that of a reshape of it if more then fits."""
    reshapes = (x for x in followers if x.opcode == "reshape" and x.type.size == total.type.size)
    widths = dict.fromkeys(x.shape[-1] if x.shape else 1 for x in (total, *reshapes))
    chains = [Chain(total, width) for width in list(widths)[:_MAX_WIDTHS_TRIED]]
    for chain in chains:
        chain.grow(followers, reader)
    return max(chains, key=lambda chain: len(chain.arithmetic()))
