"""Copies and arithmetic that involve no other rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.epilogues import Epilogue
from collectives_runtime.ops.experts import OwnStep
from collectives_runtime.ops.row_steps import RowStep

from .foreign import Array

#: Takes its inputs and its outputs.
OnArrays = Callable[[Sequence[Array], Sequence[Array]], None]


class LocalKernels(ABC):
    """On a GPU, every method only launches work, on the current stream."""

    @abstractmethod
    def copy(self, target: Any, source: Any) -> None:
        """Between arrays, windows or regions of one shape and type that do not overlap."""

    @abstractmethod
    def zero(self, array: Array) -> None:
        """Clear the bytes of a dense array."""

    @abstractmethod
    def fill(self, array: Array, value: np.ndarray) -> None:
        """Set every element of a dense array."""

    @abstractmethod
    def constant(self, values: np.ndarray) -> AbstractContextManager[Array]:
        """Like `Memory.scratch`, holding a few `values`. A graph keeps them."""

    @abstractmethod
    def pack(
        self, bucket: Bucket, members: Sequence[Array], packed: Array, *, unpacks: bool = False
    ) -> None:
        """Copy dense arrays into their places in `packed`, or out of them."""

    @abstractmethod
    def fold(self, parts: Array, op: str, out: Array) -> None:
        """Reduce the rows of dense `parts` into `out` by our rules. `out` may be the first row."""

    def load_fold(self, dtype: np.dtype, op: str) -> object:
        """Load what `fold` needs now, so that no launch has to."""
        return None

    @abstractmethod
    def divide(self, array: Array, divisor: int) -> None:
        """Divide a dense float32 or float64 array in place."""

    @abstractmethod
    def load_epilogue(self, epilogue: Epilogue) -> OnArrays:
        """For dense arrays that are not empty, and are apart unless it `may_overwrite` them."""

    @abstractmethod
    def load_row_step(self, step: RowStep) -> Callable[..., None]:
        """A function of the step's arrays, none of which is empty."""

    def adjoin(
        self, inner: object, steps: Sequence[OwnStep], counts: tuple[int, int], precede: bool
    ) -> object:
        """A launcher that runs `steps` before the launcher `inner` or after it, or None. `counts`
        are of the call's inputs and results."""
        return None
