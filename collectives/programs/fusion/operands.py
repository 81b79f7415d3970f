"""A product's operands: the type that they are multiplied in, and how they lie in memory."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from collectives.programs.array_type import BF16, DTYPES, F32
from collectives.programs.fusion.indices import Axis
from collectives.programs.fusion.values import Apply, BlockProgram, Load, Value
from collectives.programs.ir import Computation, Instruction, rewrite

F16, S8 = DTYPES["f16"], DTYPES["s8"]
_BYTE_SIZED = {DTYPES[name] for name in ("pred", "s8", "u8")}
#: The types whose every value each of these holds exactly.
_HOLDS = {
    BF16: {BF16, *_BYTE_SIZED},
    F16: {F16, *_BYTE_SIZED},
    F32: {F32, F16, BF16, *_BYTE_SIZED},
}
#: Generated kernels load 16 bytes at a time from arrays that start at a multiple of this.
ALIGNMENT = 16


def only_widens(x: Instruction) -> bool:
    return x.opcode == "convert" and x.operands[0].dtype in _HOLDS.get(x.dtype, ())


def narrowest(x: Instruction) -> Instruction:
    """The same numbers as `x`, before any converts that only widen them."""
    while only_widens(x):
        x = x.operands[0]
    return x


def multiply_bytes_directly(computation: Computation) -> Computation:
    """Let an integer product of widened int8 read the int8 itself, which tensor cores take."""

    def bytes_under(x: Instruction) -> Instruction:
        widened = x.opcode == "convert" and x.dtype.kind == "i" and x.operands[0].dtype == S8
        return x.operands[0] if widened else x

    def rule(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        return old.changed(new[bytes_under(x)] for x in old.operands) if old in found else None

    dots = (x for x in computation.instructions if x.opcode == "dot" and x.dtype.kind == "i")
    found = {x for x in dots if all(bytes_under(y).dtype == S8 for y in x.operands)}
    return rewrite(computation, rule) if found else computation


def multiplied_dtype(dot: Instruction) -> np.dtype | None:
    """The narrowest type that tensor cores take and that changes neither operand."""
    types = {x.dtype for x in dot.operands}
    if dot.dtype.kind == "i" and dot.dtype.itemsize <= 4:
        return S8 if types == {S8} else None
    if dot.dtype not in _HOLDS or not types <= _HOLDS[F32]:
        return None
    sources = {narrowest(x).dtype for x in dot.operands}
    return next(dtype for dtype, held in _HOLDS.items() if sources <= held)


def least_depth(dtype: np.dtype) -> int:
    """The fewest positions of k that tensor cores take at once."""
    return 32 if dtype.itemsize == 1 else 16


def before_widening(value: Value) -> Value:
    while isinstance(value, Apply) and only_widens(value.instruction):
        value = value.operands[0]
    return value


class Matrix(NamedTuple):
    """An operand that is read from input `slot` as it lies there, in lines of neighbours.

    Offsets and strides count elements.
    """

    slot: int
    dtype: np.dtype
    start: int
    lines: Axis
    within_line: Axis
    line_stride: int
    batch_stride: int

    @property
    def aligned(self) -> bool:
        distances = self.start, self.line_stride, self.batch_stride
        return all(n * self.dtype.itemsize % ALIGNMENT == 0 for n in distances)


def stored_matrices(program: BlockProgram) -> list[Matrix | None]:
    """Each operand of the product, or None for one that must be computed or gathered."""
    assert program.product is not None
    *batch, m, n = program.axes
    k, (lhs, rhs) = program.product.along, map(before_widening, program.product.operands)
    return [_matrix(lhs, batch, m, k), _matrix(rhs, batch, k, n)]


def _matrix(value: Value, batch: list[Axis], rows: Axis, columns: Axis) -> Matrix | None:
    if not isinstance(value, Load) or value.guards:
        return None
    strides = dict(value.offset.terms)
    batch_stride = strides.pop(batch[0], 0) if batch else 0
    for lines, within_line in ((rows, columns), (columns, rows)):
        # An axis of one element has no stride of its own.
        step = strides.get(within_line, int(within_line.extent == 1))
        line_stride = strides.get(lines, within_line.extent * (lines.extent == 1))
        affine = set(strides) <= {rows, columns} and batch_stride >= 0
        if affine and step == 1 and line_stride >= within_line.extent:
            start = value.offset.constant
            return Matrix(
                value.slot, value.dtype, start, lines, within_line, line_stride, batch_stride
            )
    return None
