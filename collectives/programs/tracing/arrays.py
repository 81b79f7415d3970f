"""Traced functions that make and rearrange arrays, named as in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.programs.ir import Instruction
from collectives.programs.tracing.traced import (
    Traced,
    as_axis,
    common_dtype,
    instruction_of,
    program_dtype,
    stretch,
)
from collectives_runtime.arguments import as_int, as_ints, as_shape, as_tuple
from collectives_runtime.errors import ArgumentError


def constant(value: Any, dtype: Any = None) -> Traced:
    """An array that is part of the program, for instance a table to index by partition_id()."""
    return Traced(instruction_of(value, None if dtype is None else program_dtype(dtype)))


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Traced:
    return Traced(stretch(instruction_of(x), as_shape(shape)))


def full(shape: int | Sequence[int], value: Any, dtype: Any = np.float32) -> Traced:
    return broadcast_to(constant(value, dtype), shape)


def zeros(shape: int | Sequence[int], dtype: Any = np.float32) -> Traced:
    return full(shape, 0, dtype)


def arange(stop: int, dtype: Any = np.int32) -> Traced:
    shape = (as_int(stop, "stop", minimum=0),)
    return Traced(Instruction("iota", dtype=program_dtype(dtype), shape=shape, dimension=0))


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Traced:
    if not len(arrays):
        raise ArgumentError("concatenate was given no arrays; pass at least one")
    dtype = common_dtype(arrays)
    pieces = [instruction_of(x, dtype) for x in arrays]
    return Traced(Instruction("concatenate", pieces, dimension=as_axis(axis, len(pieces[0].shape))))


def pad(x: Any, widths: Sequence[Sequence[int]], value: Any = 0) -> Traced:
    """Add `value` on both sides: `widths` holds (before, after) for each axis."""
    array = instruction_of(x)
    padding = tuple((*as_ints(pair, "a width"), 0) for pair in as_tuple(widths, "widths"))
    return Traced(Instruction("pad", [array, instruction_of(value, array.dtype)], padding=padding))


def dynamic_slice(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Traced:
    """`sizes` elements from `starts`, each clamped so that the slice lies inside."""
    operands = map(instruction_of, (x, *as_tuple(starts, "starts")))
    return Traced(Instruction("dynamic-slice", operands, shape=as_shape(sizes)))


def dynamic_update_slice(x: Any, update: Any, starts: Sequence[Any]) -> Traced:
    """`x` with `update` written at `starts`, which clamp as in dynamic_slice."""
    operands = map(instruction_of, (x, update, *as_tuple(starts, "starts")))
    return Traced(Instruction("dynamic-update-slice", operands))
