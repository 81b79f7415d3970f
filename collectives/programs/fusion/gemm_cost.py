"""A model of how long a product's kernels take on an H100, in microseconds.

It is a pure function of shapes and types, so all ranks choose alike without a word between them.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from collectives.programs.fusion.reads import ProductShape
from collectives.programs.fusion.tiling import ceil_div
from collectives.programs.ir import Instruction

_LAUNCH = 2.0
_MEMORY_BYTES = 2.9e6
# Rates of one multiprocessor, per microsecond.
_CACHE_BYTES = 9.0e4
_MULTIPLY_ADDS = {1: 4.5e6, 2: 3.05e6, 4: 0.33e6}  # by item size; float32 takes six passes
_POINTWISE_OPS = 9.0e4
_CUBLAS_FLOAT32_MULTIPLY_ADDS = 0.19e6
#: How much slower a product is whose lines are not 16-byte aligned.
_UNALIGNED = 3.0


class Tiles(NamedTuple):
    """One way to tile a product."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    transposed: bool = False


class Operand(NamedTuple):
    """What it takes to get one element of an operand to the tensor cores."""

    loaded_bytes: int
    ops: int
    aligned: bool


def streaming_time(arrays: Iterable[Instruction]) -> float:
    """A kernel that reads or writes each of the arrays once."""
    return _LAUNCH + sum(x.type.nbytes for x in arrays) / _MEMORY_BYTES


def tiled_time(
    shape: ProductShape,
    dtype: np.dtype,
    tiles: Tiles,
    operands: tuple[Operand, Operand],
    multiprocessors: int,
) -> float:
    """The time of the busiest multiprocessor, if memory kept up."""
    blocks = shape.batch * ceil_div(shape.m, tiles.m) * ceil_div(shape.n, tiles.n)
    sides = list(zip(operands, (tiles.m * tiles.k, tiles.n * tiles.k), strict=True))
    multiplying = tiles.m * tiles.n * tiles.k / _MULTIPLY_ADDS[dtype.itemsize]
    loading = sum(x.loaded_bytes * count for x, count in sides) / _CACHE_BYTES
    # Only one operand can go from registers to the tensor cores; the other must be stored first.
    weights = (2, 1) if tiles.transposed else (1, 2)
    computing = sum(w * x.ops * count for w, (x, count) in zip(weights, sides, strict=True))
    step = max(multiplying, loading) + computing / _POINTWISE_OPS
    step *= 1 if all(x.aligned for x in operands) else _UNALIGNED
    return _LAUNCH + ceil_div(blocks, multiprocessors) * ceil_div(shape.k, tiles.k) * step


def cublas_time(shape: ProductShape, dtype: np.dtype, aligned: bool, multiprocessors: int) -> float:
    """cuBLAS splits long sums over blocks, so it keeps every multiprocessor busy."""
    rate = _CUBLAS_FLOAT32_MULTIPLY_ADDS if dtype.itemsize >= 4 else _MULTIPLY_ADDS[2]
    rate /= 1 if aligned or dtype.itemsize >= 4 else _UNALIGNED
    return 2 * _LAUNCH + math.prod(shape) / (rate * multiprocessors)
