"""One GPU's streams: which is current, and what has to live until it gets somewhere."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
from cupy.cuda import runtime

from collectives_runtime.backends.cuda.extension import LaunchArguments, native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.flight_recorder import Timer
from collectives_runtime.memory.streams import DeviceHooks, Request, Streams
from collectives_runtime.memory.tensors import is_tensor
from collectives_runtime.memory.windows import owner_of

from . import driver
from .reaper import Reaper

_DLPACK_CUDA = 2
#: The share of a GPU's memory that may be kept alive for calls that have not finished.
_HELD_SHARE = 1 / 16


class _Operands(threading.local):
    """Of the call that this thread is in."""

    of_torch = are_all_tensors = False


_operands = _Operands()


class DeviceStreams(Streams):
    def __init__(self, device: int) -> None:
        self.device = device
        # Nsight sets the first when it collects NVTX.
        self.is_profiled = "NVTX_INJECTION64_PATH" in os.environ or "COLLECTIVES_NVTX" in os.environ

    @functools.cached_property
    def native(self) -> Any:
        """native/device.h's Device."""
        with self.scope(()), driver.relaxed_capture():
            reaper = Reaper(self.make_current)
            reaper.device = native.Device(
                find=driver.address_of,
                context=driver.current_context(),
                highest_priority=driver.highest_priority(),
                current_stream=self._handle,
                wake_reaper=reaper.wake,
                most_held_bytes=int(runtime.memGetInfo()[1] * _HELD_SHARE),
            )
        return reaper.device

    @functools.cached_property
    def device_hooks(self) -> DeviceHooks:  # type: ignore[override]
        with self.scope(()):
            return DeviceHooks(
                kind=_DLPACK_CUDA,
                index_=self.device,
                array_type=cupy.ndarray,
                current_stream=cupy.cuda.get_current_stream,
                context=driver.current_context(),
                get_context=driver.address_of("cuCtxGetCurrent"),
            )

    def make_current(self) -> None:
        """Also gives a new thread its context, which the driver's calls need."""
        runtime.setDevice(self.device)

    def scope(self, operands: Sequence[Any], label: str = "") -> Any:
        return _Scope(self, operands, label if self.is_profiled else "")

    def current(self) -> int:
        return cupy.cuda.get_current_stream(self.device).ptr

    def is_capturing(self) -> bool:
        return driver.is_capturing(self.current())

    def refuse_capture(self) -> None:
        if self.is_capturing():
            raise ArgumentError("the host takes part in this call, so make it outside the graph")

    def launch(
        self, number: int, owners: object, nbytes: int, *, is_async: bool
    ) -> LaunchArguments:
        """Describes the call whose `scope` this thread is in."""
        kinds = _operands.of_torch, _operands.are_all_tensors
        return LaunchArguments(self.current(), number, owners, nbytes, *kinds, is_async)

    def checkpoint(self, arrays: object, nbytes: int = 0) -> Request:
        return self._groupless.checkpoint(self.launch(0, arrays, nbytes, is_async=True))

    def are_idle(self) -> bool:
        """CuPy's current stream, and PyTorch's."""
        torch = sys.modules.get("torch")
        of_torch = torch is not None and torch.cuda.is_initialized()
        return all(foreign_stream(self._handle(kind)).done for kind in {False, of_torch})

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[Any]:
        """For work that the host waits for. It gets a stream that follows no other, and may go on
        during a capture."""
        with self.scope(()), driver.relaxed_capture():
            stream = cupy.cuda.Stream(non_blocking=True)
            with using_stream(stream):
                yield stream
            stream.synchronize()

    @functools.cached_property
    def _groupless(self) -> Any:
        status = self._sound_status = abi.Status()
        return native.Queue(
            device=self.native,
            status=ctypes.addressof(status),
            share=0,
            timer=Timer(),
            explain=driver.raise_error,
            after_failure=None,
            await_connections=None,
        )

    def _handle(self, of_torch: bool) -> int:
        if of_torch:
            return sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device)
        return self.current()


class _Scope:
    """A class, because a generator would cost every windowed call a microsecond."""

    __slots__ = ("_kinds", "_label", "_previous_device", "_previous_stream", "_streams")

    def __init__(self, streams: DeviceStreams, operands: Sequence[Any], label: str) -> None:
        self._streams, self._label = streams, label
        self._previous_stream: Any = None
        self._kinds = None
        if given := [x for x in operands if x is not None]:
            of_torch = any(is_tensor(x) and x.is_cuda for x in map(owner_of, given))
            self._kinds = of_torch, of_torch and all(map(is_tensor, given))

    def __enter__(self) -> None:
        streams, previous = self._streams, runtime.getDevice()
        # A new thread reports device 0, and going back to that would open a context there.
        is_real = previous == streams.device or driver.current_context()
        self._previous_device = previous if is_real else streams.device
        streams.make_current()
        if (
            self._kinds
            and self._kinds[0]
            and (handle := streams._handle(True)) != streams.current()
        ):
            self._previous_stream = cupy.cuda.get_current_stream()
            foreign_stream(handle).use()
        self._swap_kinds()
        if self._label:
            cupy.cuda.nvtx.RangePush(self._label)

    def __exit__(self, *_: object) -> None:
        if self._label:
            cupy.cuda.nvtx.RangePop()
        self._swap_kinds()
        if self._previous_stream:
            self._previous_stream.use()
        if self._previous_device != self._streams.device:
            runtime.setDevice(self._previous_device)

    def _swap_kinds(self) -> None:
        if kinds := self._kinds:
            self._kinds = _operands.of_torch, _operands.are_all_tensors
            _operands.of_torch, _operands.are_all_tensors = kinds


class _Handle:
    """In the CUDA stream protocol."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def foreign_stream(handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_Handle(handle))


@contextlib.contextmanager
def using_stream(stream: Any) -> Iterator[None]:
    """CuPy's own `with stream` forgets a stream that the user chose with `Stream.use()`."""
    previous = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield
    finally:
        previous.use()
