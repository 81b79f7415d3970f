"""Windows: dynamic slices that copy nothing, and the memory that they stand for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .arguments import as_int, as_tuple
from .errors import ArgumentError
from .foreign import Array, borrow, on_gpu
from .offset_map import clamp_start

#: The most device offsets that one kernel operand takes.
MAX_SHIFTS = 4


class Shift(NamedTuple):
    """A displacement of `clamp(start, 0, limit) * stride` bytes that only the GPU knows."""

    start: Array
    limit: int
    stride: int


class Region(NamedTuple):
    """The elements of `view`, displaced by the sum of `shifts`."""

    view: Array
    shifts: tuple[Shift, ...] = ()


class Window:
    """`sizes` elements of `buffer` from `starts`, which are read and clamped at each use."""

    __slots__ = ("_array", "_starts", "buffer", "dtype", "shape")

    def __init__(self, buffer: Any, starts: Sequence[Any], sizes: Sequence[int]) -> None:
        self.buffer = buffer
        self._array = array = borrow(buffer, "the buffer")
        self.dtype = array.dtype
        starts, sizes = as_tuple(starts, "starts"), as_tuple(sizes, "sizes")
        if not len(starts) == len(sizes) == array.ndim:
            raise ArgumentError(
                f"a window on shape {array.shape} needs {array.ndim} starts and sizes, "
                f"not {len(starts)} and {len(sizes)}"
            )
        self.shape = tuple([as_int(size, "a size", minimum=0) for size in sizes])
        for size, extent in zip(self.shape, array.shape, strict=True):
            if size > extent:
                raise ArgumentError(
                    f"sizes {self.shape} exceed the buffer's shape {array.shape}; "
                    "only starts are clamped, so pass smaller sizes"
                )
        self._starts = [start if type(start) is int else self._check(start) for start in starts]

    def __repr__(self) -> str:
        return f"<window {self.shape} on {self.dtype.name}{list(self._array.shape)}>"

    def _check(self, start: Any) -> int | Array:
        if not hasattr(start, "__dlpack__"):
            return as_int(start, "a start")
        start = borrow(start, "a start")
        if start.ndim or start.dtype.kind not in "iu":
            raise ArgumentError(
                "a start must be an int or a 0-d integer array, not an array of "
                f"{start.dtype.name} with shape {start.shape}"
            )
        if type(self._array) is np.ndarray and on_gpu(start):
            raise ArgumentError("a start is on the GPU but the buffer is not; pass int(start)")
        return start

    def region(self) -> Region:
        array, index, shifts = self._array, [], []
        for start, size, extent, stride in zip(
            self._starts, self.shape, array.shape, array.strides, strict=True
        ):
            if size == extent:
                start = 0
            elif type(start) is int or type(start) is np.ndarray:
                start = clamp_start(int(start), extent, size)
            else:
                shifts.append(Shift(start, extent - size, stride))
                start = 0
            index.append(slice(start, start + size))
        return Region(array[tuple(index)] if index else array, tuple(shifts))


def region_of(operand: Any, name: str) -> Region:
    """Where an array or window lies."""
    if type(operand) is Region:
        return operand
    return operand.region() if type(operand) is Window else Region(borrow(operand, name))


def owner_of(operand: Any) -> Any:
    """The user's array behind an operand."""
    return operand.buffer if type(operand) is Window else operand
