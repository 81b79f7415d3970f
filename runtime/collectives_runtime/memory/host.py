"""The memory of NumPy arrays and CPU tensors."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.epilogues import Epilogue, run_with_numpy
from collectives_runtime.ops.numerics import reduce_in_order
from collectives_runtime.ops.row_steps import RowStep

from .foreign import Array
from .interface import Memory, as_bytes
from .local_kernels import LocalKernels, OnArrays
from .streams import Streams
from .windows import Region, region_of


class HostKernels(LocalKernels):
    def copy(self, target: Any, source: Any) -> None:
        region_of(target, "the target").view[...] = region_of(source, "the source").view

    def zero(self, array: Array) -> None:
        as_bytes(array).fill(0)

    def fill(self, array: Array, value: np.ndarray) -> None:
        array[...] = value

    def fold(self, parts: Array, op: str, out: Array) -> None:
        out[...] = reduce_in_order(parts, op)

    def load_epilogue(self, epilogue: Epilogue) -> OnArrays:
        return partial(run_with_numpy, epilogue)

    def load_row_step(self, step: RowStep) -> Callable[..., None]:
        return lambda *arrays: step.function(*arrays, *step.numbers)

    def divide(self, array: Array, divisor: int) -> None:
        with np.errstate(all="ignore"):
            array /= divisor

    def constant(self, values: np.ndarray) -> AbstractContextManager[Array]:
        return contextlib.nullcontext(values)

    def pack(
        self, bucket: Bucket, members: Sequence[Array], packed: Array, *, unpacks: bool = False
    ) -> None:
        rows = bucket.output_rows if unpacks else bucket.input_rows
        table = as_bytes(packed).reshape(rows, bucket.row_bytes)
        for member, start, length in zip(members, bucket.starts, bucket.lengths, strict=True):
            sides = table[:, start : start + length], as_bytes(member).reshape(rows, length)
            np.copyto(*sides[:: -1 if unpacks else 1])


class HostMemory(Memory):
    xp, streams, kernels = np, Streams(), HostKernels()

    def from_host(self, values: np.ndarray) -> Array:
        return values

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def view_as(self, raw: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return np.ndarray(shape, dtype, raw)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> AbstractContextManager[Array]:
        return contextlib.nullcontext(np.empty(shape, dtype))

    def _check_resident(self, region: Region, name: str) -> None:
        if type(region.view) is not np.ndarray:
            raise ArgumentError(
                f"{name} is on a GPU, but this call works on the host; copy it there with "
                "cupy.asnumpy, or use cc.init(backend='cuda')"
            )
