"""An all-reduce's total as a matrix, and how arrays of other shapes lie over it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from collectives.programs.ir import Instruction
from collectives_runtime.ops.epilogues import Varies


class RowLayout(NamedTuple):
    rows: int
    width: int

    def size_of(self, varies: Varies) -> int:
        rows = self.rows if Varies.BY_ROW in varies else 1
        return rows * (self.width if Varies.BY_COLUMN in varies else 1)

    def is_full(self, x: Instruction) -> bool:
        return x.type.size == self.rows * self.width

    def first_axis_in_row(self, shape: Sequence[int]) -> int | None:
        """Of a full array. None if its axes do not end where the rows do."""
        axes = range(len(shape) + 1)
        return next((axis for axis in axes if math.prod(shape[axis:]) == self.width), None)

    def varies_along(self, shape: Sequence[int], axes: Sequence[int]) -> Varies:
        """How a full array varies if it changes only along `axes`."""
        first, found = self.first_axis_in_row(shape), Varies.NOWHERE
        for axis in axes:
            if shape[axis] > 1:
                if first is None:
                    return Varies.EVERYWHERE
                found |= Varies.BY_ROW if axis < first else Varies.BY_COLUMN
        return found

    def spreads_rows(self, broadcast: Instruction) -> bool:
        """Whether it repeats one number for each row along that row."""
        if not self.is_full(broadcast) or broadcast.operands[0].type.size != self.rows:
            return False
        kept = self.varies_along(broadcast.shape, broadcast.attributes["dimensions"])
        return kept in Varies.BY_ROW

    def reduces_rows(self, reduce: Instruction) -> bool:
        source = reduce.operands[0]
        if not self.is_full(source) or reduce.type.size != self.rows:
            return False
        return self.varies_along(source.shape, reduce.attributes["dimensions"]) in Varies.BY_COLUMN
