"""Arithmetic on the rows of an all-reduce's result: what it is made of, and what it computes."""

import enum
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .numerics import BFLOAT16, BOOL, INTEGERS, arithmetic_dtype, identity
from .pointwise import POINTWISE, apply_pointwise

#: The types of an all-reduce that can have an epilogue, and of any value in one.
TOTAL_TYPES = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
VALUE_TYPES = (BOOL, *INTEGERS, *TOTAL_TYPES)
#: With the operator of each.
COMBINERS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
#: An epilogue's kernel takes so many inputs, and so many results.
MAX_ARRAYS = 8
#: A reduction is a binary tree over so many bytes of the total's row. The trees follow in order.
TREE_BYTES = 16 << 10

_NOT_ON_FLOATS = frozenset({"real", "imag", "complex"})
_ON_ANY_TYPE = frozenset({"convert", "bitcast-convert", "select", "compare"})
_ON_INTEGERS = frozenset(
    {"add", "subtract", "multiply", "negate", "abs", "maximum", "minimum", "clamp"}
    | {"and", "or", "xor", "not"}
)
_ON_BOOLS = frozenset({"and", "or", "xor", "not"})
#: NumPy takes about so many elements at a time, which then stay in the cache.
_BATCH = 1 << 16


class Varies(enum.Flag):
    """Along which axes of the rows a value changes. Its array holds just those."""

    NOWHERE = 0
    BY_ROW = 1
    BY_COLUMN = 2
    EVERYWHERE = 3


class RowValue(NamedTuple):
    #: "input", "constant", "reduce", or one of POINTWISE.
    opcode: str
    dtype: np.dtype
    #: Indices of earlier values.
    operands: tuple[int, ...] = ()
    #: An input's `Varies`, a constant's bytes, a compare's direction, or a reduce's combiner.
    #: A reduce runs along each row, in float32 or float64.
    detail: Any = None


def can_apply(opcode: str, dtype: np.dtype) -> bool:
    """Whether an epilogue may hold a pointwise op whose last operand has this type."""
    if dtype in TOTAL_TYPES:
        return opcode in POINTWISE and opcode not in _NOT_ON_FLOATS
    others = _ON_BOOLS if dtype == BOOL else _ON_INTEGERS
    return dtype in VALUE_TYPES and (opcode in _ON_ANY_TYPE or opcode in others)


@dataclass(frozen=True)
class Epilogue:
    """The same function on each of any number of rows. Its first value is the all-reduce's total,
    an input like the others, which each rank has for itself."""

    width: int
    values: tuple[RowValue, ...]
    #: Indices of values that vary by row.
    results: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.values[0].dtype

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        return self._indices_of("input")

    @cached_property
    def reductions(self) -> tuple[int, ...]:
        return self._indices_of("reduce")

    @cached_property
    def varies(self) -> tuple[Varies, ...]:
        """For each value."""
        found: list[Varies] = []
        for opcode, _, operands, detail in self.values:
            along = detail if opcode == "input" else Varies.NOWHERE
            for operand in operands:
                along |= found[operand]
            found.append(Varies.BY_ROW if opcode == "reduce" else along)
        return tuple(found)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]

    def may_overwrite(self, index: int) -> bool:
        """Whether result `index` may be the very array that is input `index`."""
        if index >= min(len(self.inputs), len(self.results)):
            return False
        pair = self.inputs[index], self.results[index]
        forms = {(self.varies[at], self.values[at].dtype.itemsize) for at in pair}
        return len(forms) == 1 and self.varies[pair[0]] == Varies.EVERYWHERE

    def _indices_of(self, opcode: str) -> tuple[int, ...]:
        return tuple(index for index, value in enumerate(self.values) if value.opcode == opcode)


class EpilogueBuilder:
    """Each method gives the index of a value. Equal ones are made once."""

    def __init__(self, width: int, dtype: np.dtype) -> None:
        self._width = width
        self.values: list[RowValue] = []
        self.total = self.input(dtype, Varies.EVERYWHERE)

    def input(self, dtype: np.dtype, varies: Varies) -> int:
        self.values.append(RowValue("input", dtype, (), varies))
        return len(self.values) - 1

    def constant(self, number: Any, dtype: np.dtype) -> int:
        return self._add(RowValue("constant", dtype, (), np.array(number, dtype).tobytes()))

    def apply(
        self, opcode: str, *operands: int, dtype: np.dtype | None = None, detail: Any = None
    ) -> int:
        """By default the result has the type of the last operand."""
        last = self.values[operands[-1]].dtype
        return self._add(RowValue(opcode, last if dtype is None else dtype, operands, detail))

    def convert(self, operand: int, dtype: np.dtype) -> int:
        is_same = self.values[operand].dtype == dtype
        return operand if is_same else self.apply("convert", operand, dtype=dtype)

    def reduce(self, combiner: str, operand: int) -> int:
        """Narrow floats are widened first, and stay so."""
        wide = self.convert(operand, arithmetic_dtype(self.values[operand].dtype))
        return self.apply("reduce", wide, detail=combiner)

    def build(self, *results: int) -> Epilogue:
        return Epilogue(self._width, tuple(self.values), results)

    def _add(self, value: RowValue) -> int:
        if value not in self.values:
            self.values.append(value)
        return self.values.index(value)


def rms_norm(width: int, dtype: np.dtype, weight_dtype: np.dtype, eps: float) -> Epilogue:
    """From a total, a residual and a weight to the normed sum and the sum."""
    make, wide = EpilogueBuilder(width, dtype), arithmetic_dtype(dtype)
    summed = make.apply("add", make.total, make.input(dtype, Varies.EVERYWHERE))
    weight = make.convert(make.input(weight_dtype, Varies.BY_COLUMN), wide)
    x = make.convert(summed, wide)
    squares = make.reduce("add", make.apply("multiply", x, x))
    mean = make.apply("divide", squares, make.constant(width, wide))
    scale = make.apply("rsqrt", make.apply("add", mean, make.constant(eps, wide)))
    normed = make.apply("multiply", make.apply("multiply", x, scale), weight)
    return make.build(make.convert(normed, dtype), summed)


def run_with_numpy(
    epilogue: Epilogue, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> None:
    """On dense arrays that are not empty, and are apart unless the epilogue `may_overwrite`."""
    width, rows = epilogue.width, inputs[0].size // epilogue.width
    indices = (*epilogue.inputs, *epilogue.results)
    matrices = [
        array.reshape(
            rows if Varies.BY_ROW in varies else 1, width if Varies.BY_COLUMN in varies else 1
        )
        for array, varies in zip(
            (*inputs, *outputs), (epilogue.varies[index] for index in indices), strict=True
        )
    ]
    height, length = max(1, _BATCH // width), width if epilogue.reductions else _BATCH
    with np.errstate(all="ignore"):
        for top in range(0, rows, height):
            for left in range(0, width, length):
                tile = slice(top, top + height), slice(left, left + length)
                parts = [_part(matrix, *tile) for matrix in matrices]
                values = _evaluate(epilogue, parts[: len(inputs)])
                for index, target in zip(epilogue.results, parts[len(inputs) :], strict=True):
                    target[...] = values[index]


def _part(matrix: np.ndarray, rows: slice, columns: slice) -> np.ndarray:
    whole = slice(None)
    return matrix[rows if len(matrix) > 1 else whole, columns if matrix.shape[1] > 1 else whole]


def _evaluate(epilogue: Epilogue, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    values: list[np.ndarray] = []
    given = iter(inputs)
    for opcode, dtype, indices, detail in epilogue.values:
        operands = [values[index] for index in indices]
        if opcode == "input":
            values.append(next(given).copy())  # a result may be this value, and lie on another
        elif opcode == "constant":
            values.append(np.frombuffer(detail, dtype).reshape(1, 1))
        elif opcode == "reduce":
            terms = np.broadcast_to(operands[0], (len(inputs[0]), epilogue.width))
            values.append(_reduce_rows(terms, detail, TREE_BYTES // epilogue.dtype.itemsize))
        else:
            values.append(apply_pointwise(np, opcode, operands, {"direction": detail}, dtype))
    return values


def neutral_term(combiner: str, dtype: np.dtype) -> np.ndarray:
    """It leaves even the sign of a zero as it is, so padding a tree changes no bit."""
    return np.array(-0.0, dtype) if combiner == "add" else identity(dtype, COMBINERS[combiner])


def _reduce_rows(terms: np.ndarray, combiner: str, tree: int) -> np.ndarray:
    """In the order of sources/row_reductions.cuh, which only the width and the type decide."""
    compute = POINTWISE[combiner].compute
    combine = getattr(np, compute) if isinstance(compute, str) else partial(compute, np)
    rows, width = terms.shape
    tree = min(tree, 1 << (width - 1).bit_length())
    if missing := -width % tree:
        padding = np.full((rows, missing), neutral_term(combiner, terms.dtype))
        terms = np.concatenate([terms, padding], axis=1)
    for _ in range(tree.bit_length() - 1):
        terms = combine(terms[:, ::2], terms[:, 1::2])
    total = terms[:, :1]
    for column in range(1, terms.shape[1]):
        total = combine(total, terms[:, column : column + 1])
    return total
