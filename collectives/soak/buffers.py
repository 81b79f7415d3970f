"""Memory for the arrays of a pass, and what it must hold before and after."""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.arguments import ceil_div

#: Passes take turns among this many sets of data. It is odd, since buffers alternate in pairs.
VERSIONS = 5
_GAP_BYTE = 0xA5

#: From an array of bytes, an offset, a length and a type, makes a view.
MakeView = Callable[[Any, int, int, np.dtype], Any]


class _Placed(NamedTuple):
    start: int
    step: int
    before: np.ndarray
    after: np.ndarray


class CheckedBuffer:
    """Inputs and the gaps between arrays are checked too, so a stray write shows."""

    def __init__(self, memory: Any, make_view: MakeView) -> None:
        self.memory, self._make_view = memory, make_view
        self._placed: list[_Placed] = []
        self._used = 0

    def place(self, before: np.ndarray, after: np.ndarray, step: int, *, is_aligned: bool) -> Any:
        start = self._used + (0 if is_aligned else before.itemsize)
        self._used = (ceil_div(start + before[0].nbytes, PACKET) + 1) * PACKET
        assert self._used <= self.memory.nbytes, "the script has outgrown its memory"
        self._placed.append(_Placed(start, step, before, after))
        return self._make_view(self.memory, start, before.shape[1], before.dtype)

    def images(self) -> np.ndarray:
        """The bytes in use: before and after a pass, by version."""
        images = np.full((2, VERSIONS, self._used), _GAP_BYTE, np.uint8)
        for start, _, before, after in self._placed:
            images[:, :, start : start + before[0].nbytes].view(before.dtype)[:] = before, after
        return images

    def describe(self, offset: int, version: int, found: int) -> tuple[int, str]:
        """The step that a wrong byte belongs to, and what is wrong."""
        at = max(0, bisect_right(self._placed, offset, key=lambda placed: placed.start) - 1)
        start, step, before, after = self._placed[at]
        due = np.frombuffer(after[version].tobytes(), np.uint8)
        if not 0 <= offset - start < due.size:
            return step, f"{found:#04x} was written just outside an array"
        element, byte = divmod(offset - start, after.itemsize)
        return step, (
            f"element {element} of an {'input' if before is after else 'output'} of "
            f"{after.shape[1]} should be {after[version, element]}, but its byte {byte} is "
            f"{found:#04x} and not {due[offset - start]:#04x}"
        )
