"""Ops that combine elements. Those that take NumPy or CuPy (`xp`) make no host read."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.programs.array_type import PRED
from collectives.programs.ir import Computation, Instruction
from collectives.programs.shape_rules import without
from collectives_runtime.memory.foreign import Array
from collectives_runtime.ops.epilogues import COMBINERS, neutral_term
from collectives_runtime.ops.numerics import arithmetic_dtype, identity, kind_of
from collectives_runtime.ops.pointwise import apply_pointwise, convert

UFUNCS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ARRAY_METHODS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_BOOL_METHODS = {"or": "any", "and": "all"}


def identity_of(combiner: str, dtype: np.dtype) -> np.ndarray:
    """The number that changes nothing when a reduce takes it in."""
    return neutral_term(combiner, dtype) if combiner in COMBINERS else identity(dtype, combiner)


def apply_to_elements(xp: Any, scalar: Computation, arguments: Sequence[Array]) -> list[Array]:
    """Run a computation of scalars on whole arrays, element by element."""
    values = dict(zip(scalar.parameters, arguments, strict=True))
    for x in scalar.instructions:
        if x.opcode == "constant":
            wide = arithmetic_dtype(x.dtype)
            number = x.attributes["value"].astype(wide)[()]
            values[x] = convert(xp, xp.full((), number, wide), x.dtype)
        elif x.opcode != "parameter":
            operands = [values[operand] for operand in x.operands]
            values[x] = apply_pointwise(xp, x.opcode, operands, x.attributes, x.dtype)
    return xp.broadcast_arrays(*(values[x] for x in scalar.results), *arguments)[
        : len(scalar.results)
    ]


def _combine(
    xp: Any, combiner: str | Computation, left: Sequence[Array], right: Sequence[Array]
) -> list[Array]:
    if isinstance(combiner, str):
        return [apply_pointwise(xp, combiner, [*left, *right], {}, left[0].dtype)]
    return apply_to_elements(xp, combiner, [*left, *right])


def _fold_pairs(
    xp: Any, combiner: str | Computation, arrays: list[Array], axes: Sequence[int]
) -> list[Array]:
    """Reduce by combining neighbours, so the combiner need not be commutative."""
    kept = without(range(arrays[0].ndim), axes)
    shape = (math.prod(arrays[0].shape[a] for a in axes), *without(arrays[0].shape, axes))
    rows = [x.transpose(*sorted(axes), *kept).reshape(shape) for x in arrays]
    odd_rows = []
    while (count := len(rows[0])) > 1:
        if count % 2:
            odd_rows.append([x[-1] for x in rows])
        rows = _combine(xp, combiner, [x[: count - 1 : 2] for x in rows], [x[1::2] for x in rows])
    total = [x[0] for x in rows]
    for row in reversed(odd_rows):
        total = _combine(xp, combiner, total, row)
    return total


def reduce(
    xp: Any, instruction: Instruction, operands: Sequence[Array], axes: Sequence[int]
) -> Array:
    """Reduce the first half of the operands over `axes`, starting from the second half."""
    combiner, index = instruction.attributes["combiner"], instruction.attributes.get("index", 0)
    method = None
    if isinstance(combiner, str):  # narrow floats are rounded once, at the end
        operands = [convert(xp, x, arithmetic_dtype(x.dtype)) for x in operands]
        method = (_BOOL_METHODS if instruction.dtype == PRED else _ARRAY_METHODS).get(combiner)
    arrays, initial = list(operands[: len(operands) // 2]), operands[len(operands) // 2 :]
    if arrays[0].size == 0:
        result = xp.broadcast_to(initial[index], instruction.shape)
    else:
        if method and axes:
            totals = [getattr(arrays[0], method)(tuple(axes)).astype(arrays[0].dtype, copy=False)]
        else:
            totals = _fold_pairs(xp, combiner, arrays, axes)
        result = _combine(xp, combiner, initial, totals)[index]
    return convert(xp, result, instruction.dtype)


def reduce_window(xp: Any, instruction: Instruction, operands: Sequence[Array]) -> Array:
    given, rank, count = instruction.attributes, len(instruction.shape), len(operands) // 2

    def windows(x: Array) -> Array:
        steps = zip(x.strides * 2, given["strides"] + given["dilations"], strict=True)
        shape = instruction.shape + given["sizes"]
        return xp.lib.stride_tricks.as_strided(x, shape, tuple(a * b for a, b in steps))

    # NumPy cannot restride bfloat16, and widening is exact.
    wide = [windows(convert(xp, x, arithmetic_dtype(x.dtype))) for x in operands[:count]]
    arrays = [convert(xp, view, x.dtype) for view, x in zip(wide, operands, strict=False)]
    return reduce(xp, instruction, [*arrays, *operands[count:]], range(rank, 2 * rank))


def put(instruction: Instruction, operands: Sequence[np.ndarray]) -> np.ndarray:
    combiner, count = instruction.attributes["combiner"], len(operands) // 2
    inside = (operands[count] >= 0) & (operands[count] < len(operands[0]))
    results = [x.copy() for x in operands[:count]]
    positions, *updates = (x[inside] for x in operands[count:])
    if not combiner:
        results[0][positions] = updates[0]
    elif isinstance(combiner, str):
        UFUNCS[combiner].at(results[0], positions, updates[0])
    else:
        for chosen in _rounds(positions):
            at = positions[chosen]
            sides = [x[at] for x in results], [x[chosen] for x in updates]
            for result, combined in zip(results, _combine(np, combiner, *sides), strict=True):
                result[at] = combined
    return results[instruction.attributes.get("index", 0)]


def _rounds(positions: np.ndarray) -> list[np.ndarray]:
    """Round n numbers the n-th update of every position, so that none in a round collide."""
    by_position = np.argsort(positions, kind="stable")
    ordered = positions[by_position]
    turns = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    return np.split(by_position[np.argsort(turns)], np.cumsum(np.bincount(turns))[:-1])


@functools.cache
def _capturable_product() -> Any:
    """cupy.matmul refuses stream capture. This is slow, but takes any type; fusions are fast."""
    import cupy

    return cupy.ReductionKernel("T x, T y", "T z", "x * y", "a + b", "z = a", "0", "inner_product")


def dot(xp: Any, instruction: Instruction, lhs: Array, rhs: Array) -> Array:
    dtypes = [arithmetic_dtype(x.dtype) for x in (instruction, lhs, rhs)]
    same_kind = [dtype for dtype in dtypes if kind_of(dtype) == kind_of(dtypes[0])]
    accumulator = np.result_type(*same_kind)

    def as_matrices(x: Array, side: str) -> Array:
        batch = instruction.attributes[f"{side}_batch"]
        contracting = instruction.attributes[f"{side}_contracting"]
        parts = batch, without(range(x.ndim), batch + contracting), contracting
        shape = [math.prod(x.shape[d] for d in part) for part in parts]
        return convert(xp, x, accumulator).transpose(sum(parts, ())).reshape(shape)

    left, right = as_matrices(lhs, "lhs"), as_matrices(rhs, "rhs")
    if xp is np:
        product = left @ right.swapaxes(1, 2)
    else:
        product = _capturable_product()(left[:, :, None], right[:, None], axis=3)
    return convert(xp, product, instruction.dtype).reshape(instruction.shape)


def sort(xp: Any, instruction: Instruction, operands: Sequence[Array]) -> Array:
    """A stable sort under any comparator: a bitonic network, with ties going by position."""
    axis, comparator = instruction.attributes["dimension"], instruction.attributes["comparator"]
    length = instruction.shape[axis]
    places = xp.arange(length)
    arrays = [x.swapaxes(axis, -1) for x in operands]
    arrays.append(xp.broadcast_to(places, arrays[0].shape))

    def less(left: list[Array], right: list[Array]) -> Array:
        pairs = zip(left[:-1], right[:-1], strict=True)
        return apply_to_elements(xp, comparator, [x for pair in pairs for x in pair])[0]

    for level in range(max(length - 1, 0).bit_length()):
        for flip in [(2 << level) - 1] + [1 << bit for bit in reversed(range(level))]:
            partners = xp.where((places ^ flip) < length, places ^ flip, places)
            others = [x.take(partners, axis=-1) for x in arrays]
            first = less(arrays, others) | (~less(others, arrays) & (arrays[-1] < others[-1]))
            stay = first == (places < partners)
            arrays = [
                apply_pointwise(xp, "select", [stay, x, other], {}, x.dtype)
                for x, other in zip(arrays, others, strict=True)
            ]
    return arrays[instruction.attributes.get("index", 0)].swapaxes(axis, -1)
