"""What thunks need of the memory that arrays live in."""

import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .foreign import Array, check_writable
from .local_kernels import LocalKernels
from .streams import Streams
from .tensors import empty_tensor, is_tensor
from .windows import Region, owner_of, region_of


class Memory(ABC):
    """Where a back end's arrays live."""

    #: numpy or cupy
    xp: Any
    is_device = False
    streams: Streams
    kernels: LocalKernels

    def locate(self, operand: Any, name: str, *, written: bool = False) -> Region:
        """The region of an array or window, which must live in this memory."""
        region = region_of(operand, name)
        self._check_resident(region, name)
        if written:
            check_writable(owner_of(operand), region.view)
        return region

    def bounds(self, region: Region) -> tuple[int, int]:
        """The addresses between which `region` lies, whatever its shifts turn out to be."""
        view = region.view
        low = high = self.address(view)
        if self.is_dense(view):
            reaches = [view.nbytes]
        else:
            reaches = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True)]
            high += view.itemsize
        for reach in reaches + [shift.limit * shift.stride for shift in region.shifts]:
            if reach < 0:
                low += reach
            else:
                high += reach
        return low, high

    def result_for(self, x: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """A new array; a tensor if `x` is one."""
        owner = owner_of(x)
        return (
            empty_tensor(owner, shape, dtype) if is_tensor(owner) else self.allocate(shape, dtype)
        )

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """A new array on the current device and stream."""
        try:
            return self.xp.ndarray(shape, dtype)
        except ValueError:  # CuPy allocates no fp8, but views bytes as it
            raw = self.xp.ndarray((math.prod(shape) * dtype.itemsize,), np.uint8)
            return raw.view(dtype).reshape(shape)

    def stand_in(self, like: Array) -> Array:
        """A dense array for work that goes on after its call has returned, and holds it."""
        return self.allocate(like.shape, like.dtype)

    @abstractmethod
    def from_host(self, values: np.ndarray) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Waits for the current stream. Raises ArgumentError where that cannot be done."""

    @abstractmethod
    def view_as(self, raw: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """An array over the first bytes of `raw`."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def is_dense(self, array: Array) -> bool: ...

    @abstractmethod
    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> AbstractContextManager[Array]:
        """A dense array for the work launched inside the `with`."""

    @abstractmethod
    def _check_resident(self, region: Region, name: str) -> None: ...


def as_bytes(array: Array) -> Array:
    """A flat view of a dense array's bytes."""
    return array.reshape(-1).view(np.uint8)
