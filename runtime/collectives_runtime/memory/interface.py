"""What thunks need of the memory that arrays live in."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from collectives_runtime.ops.buckets import Bucket
from collectives_runtime.ops.epilogues import Epilogue

from .foreign import Array, check_writable
from .tensors import empty_tensor, is_tensor
from .windows import Region, owner_of, region_of

#: Takes its inputs and its outputs.
OnArrays = Callable[[Sequence[Array], Sequence[Array]], None]


class Request(Protocol):
    """Work under way. It holds the arrays that it reads and writes until it has finished."""

    def is_completed(self) -> bool:
        """Whether it has finished or failed. It does not block."""

    def wait(self) -> None:
        """Ends by the deadline, and raises the group's failure if the work cannot finish."""


class _Done:
    def is_completed(self) -> bool:
        return True

    def wait(self) -> None:
        pass


class DeviceHooks(NamedTuple):
    """What the native dispatcher needs in order to launch on a GPU, as native/device.h reads it."""

    #: DLPack's device type, and the device's number.
    kind: int
    index_: int
    array_type: type
    #: Takes the device's number, and gives an object whose `ptr` is the stream's handle.
    current_stream: Callable[[int], Any]
    #: Its `settled` names the stream on which a launch needs no `before_launch`.
    order: Any
    #: Of in_flight.py's open batch: its arrays, the address of its limits, and what ends it.
    held: list[object]
    batch: int
    seal: Callable[[], None]
    #: Takes a stream's handle, and gives that of the communication stream, which then follows it.
    fork: Callable[[int], int]
    #: The device's CUcontext, and the addresses of cuCtxGetCurrent and cuStreamIsCapturing.
    context: int
    get_context: int
    is_capturing: int


class Memory(ABC):
    """On a GPU, every method only launches work, on the current stream."""

    #: numpy or cupy
    xp: Any
    is_device = False
    #: Whether a profiler wants to see the labels given to `scope`.
    is_profiled = False
    #: None on the host.
    device_hooks: DeviceHooks | None = None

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

    def scope(self, operands: Sequence[Any], label: str = "") -> AbstractContextManager[Any]:
        """Make current the device and stream on which `operands` are used."""
        return contextlib.nullcontext()

    def before_launch(self) -> int:
        """Order the collective that follows after this rank's earlier ones. Returns the handle of
        the current stream, or 0 on the host."""
        return 0

    def hold(self, arrays: object, nbytes: int) -> None:  # noqa: B027
        """Keep `arrays` alive until the collective just launched, of `nbytes`, has finished."""

    def checkpoint(self, arrays: object) -> Request:
        """Completes with all that the current stream has been given, and holds `arrays` till then.
        Waiting for it makes the stream that is current then wait."""
        return _Done()

    def refuse_capture(self) -> None:  # noqa: B027
        """Raise ArgumentError if a graph is being captured, for a call in which the host waits."""

    def load_fold(self, dtype: np.dtype, op: str) -> object:
        """Load what `fold` needs now, so that no launch has to."""
        return None

    def in_background(self) -> AbstractContextManager[Any]:
        """On a GPU: launch on the communication stream, after the current stream's work."""
        raise NotImplementedError

    def background_checkpoint(self) -> Request:
        """Like `checkpoint`, for the communication stream."""
        raise NotImplementedError

    def packing_launcher(self, inner: object, bucket: Bucket) -> object:
        """On a GPU: a native launcher that packs, calls `inner`, and unpacks."""
        raise NotImplementedError

    def fill(self, array: Array, value: np.ndarray) -> None:
        """Set every element of a dense array."""
        if not any(value.tobytes()):
            self.zero(array)
            return
        with self.constant(value) as element:
            self.copy(array, self.xp.broadcast_to(element, array.shape))

    @abstractmethod
    def constant(self, values: np.ndarray) -> AbstractContextManager[Array]:
        """Like `scratch`, holding a few `values`. A graph keeps them."""

    @abstractmethod
    def from_host(self, values: np.ndarray) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """Waits for the current stream. Raises ArgumentError where that cannot be done."""

    @abstractmethod
    def pack(
        self, bucket: Bucket, members: Sequence[Array], packed: Array, *, unpacks: bool = False
    ) -> None:
        """Copy dense arrays into their places in `packed`, or out of them."""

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
    def copy(self, target: Any, source: Any) -> None:
        """Between arrays, windows or regions of one shape and type that do not overlap."""

    @abstractmethod
    def zero(self, array: Array) -> None:
        """Clear the bytes of a dense array."""

    @abstractmethod
    def fold(self, parts: Array, op: str, out: Array) -> None:
        """Reduce the rows of dense `parts` into `out` by our rules. `out` may be the first row."""

    def load_epilogue(self, epilogue: Epilogue) -> OnArrays:
        """For dense arrays that are not empty, and are apart unless it `may_overwrite` them."""
        raise NotImplementedError

    @abstractmethod
    def divide(self, array: Array, divisor: int) -> None:
        """Divide a dense float32 or float64 array in place."""

    @abstractmethod
    def _check_resident(self, region: Region, name: str) -> None: ...


def as_bytes(array: Array) -> Array:
    """A flat view of a dense array's bytes."""
    return array.reshape(-1).view(np.uint8)
