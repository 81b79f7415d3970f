"""What to ask of NCCL so that one call keeps our numeric contract. This needs no GPU."""

from typing import NamedTuple

import numpy as np

from collectives_runtime.ops.numerics import BFLOAT16, BOOL, FLOAT32, kind_of, simplest_form

#: NCCL's codes are the positions.
_TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16".split()  # noqa: SIM905
_OPERATORS = "sum", "prod", "max", "min", "avg"
_ON_BYTES = {"or": "max", "and": "min", "xor": "sum"}


class Wire(NamedTuple):
    """A reduction as NCCL sees it."""

    dtype: np.dtype
    op: str
    #: Whether the elements go through sources/wire.cu, which also divides an average.
    converts: bool = False
    #: Whether the result is divided by the ranks afterwards.
    divides: bool = False

    @property
    def codes(self) -> tuple[int, int]:
        """NCCL's, for the type and the operator."""
        return _TYPES.index(self.dtype.name), _OPERATORS.index(self.op)


def wire_for(dtype: np.dtype, op: str, ranks: int) -> Wire | None:
    """None for bitwise operators on integers, and for complex products.

    >>> wire_for(BFLOAT16, "avg", 8).op, wire_for(FLOAT32, "max", 8).dtype.name
    ('avg', 'int32')
    """
    form, op = simplest_form(dtype, op)
    if form == BOOL:
        return Wire(np.dtype("uint8"), _ON_BYTES[op], converts=True)
    if op in _ON_BYTES or kind_of(form) == "c":
        return None
    if kind_of(form) != "f":
        return Wire(np.dtype("int32"), op, converts=True) if form.itemsize == 2 else Wire(form, op)
    if op in ("min", "max"):  # NCCL's own would drop NaN
        return Wire(np.dtype(f"i{max(form.itemsize, 4)}"), op, converts=True)
    if form.itemsize == 1:
        return Wire(FLOAT32, "sum" if op == "avg" else op, converts=True)
    # NCCL's average first multiplies by 1 / ranks, which is exact only for a power of 2.
    if op != "avg" or (form.itemsize == 2 and ranks.bit_count() == 1):
        return Wire(form, op)
    if form.itemsize == 2 and form != BFLOAT16:  # whose sum could overflow before its division
        return Wire(FLOAT32, "sum", converts=True)
    return Wire(form, "sum", divides=True)
