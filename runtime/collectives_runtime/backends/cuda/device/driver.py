"""The few calls of the CUDA driver that CuPy lacks, or makes too slowly."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from cuda.bindings import driver as cuda

from collectives_runtime.backends.cuda.kernels.launches import LaunchAddresses
from collectives_runtime.errors import CollectiveError

#: A CUfunction.
Function = Any

#: The release whose signatures our C code expects.
_API_VERSION = 12000


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """One of cuda-bindings' functions. Returns its first result, if it has any."""
    status, *results = function(*arguments)
    if status:
        raise CollectiveError(f"{function.__name__} failed with {status.name} ({int(status)})")
    return results[0] if results else None


def raise_error(status: int) -> NoReturn:
    """For one that our C code has met."""
    raise CollectiveError(f"CUDA failed with {cuda.CUresult(status).name} ({status})")


@functools.cache
def address_of(name: str) -> int:
    """Of a driver function, for C code to call."""
    return int(call(cuda.cuGetProcAddress, name.encode(), _API_VERSION, 0))


def attribute(device: int, name: str) -> int:
    """`name` is one of CUdevice_attribute, without the prefix."""
    which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call(cuda.cuDeviceGetAttribute, which, device)


def load_function(cubin: bytes, name: str, shared_bytes: int = 0) -> Function:
    """Load a kernel into the current context now, so that no launch has to."""
    module = call(cuda.cuModuleLoadData, cubin)
    function = call(cuda.cuModuleGetFunction, module, name.encode())
    if shared_bytes:
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cuda.cuFuncSetAttribute, function, limit, shared_bytes)
    return function


def is_capturing(stream: int) -> bool:
    # The default stream cannot be captured, and asking can disturb a capture.
    return bool(stream and call(cuda.cuStreamIsCapturing, stream))


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate during a capture, which PyTorch's mode of capture forbids."""
    exchange = cuda.cuThreadExchangeStreamCaptureMode
    previous = call(exchange, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        call(exchange, previous)


def make_context(device: int) -> None:
    """It takes half a second, through which CuPy would keep other threads from running."""
    call(cuda.cuDevicePrimaryCtxRetain, device)


def current_context() -> int:
    """0 if this thread has none."""
    return int(call(cuda.cuCtxGetCurrent))


def map_host_memory(address: int, nbytes: int) -> int:
    """Pin memory that we have allocated, and return the address at which the GPU sees it."""
    flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
    call(cuda.cuMemHostRegister, address, nbytes, flags)
    return int(call(cuda.cuMemHostGetDevicePointer, address, 0))


def unmap_host_memory(address: int) -> None:
    call(cuda.cuMemHostUnregister, address)


def highest_priority() -> int:
    """The blocks of such a stream are scheduled before those of others."""
    return cuda.cuCtxGetStreamPriorityRange()[2]


class Launcher:
    """A launch with everything packed ahead. Change `arguments` in place between launches."""

    def __init__(
        self,
        function: Function,
        blocks: int,
        threads: int,
        *arguments: Any,
        shared_bytes: int = 0,
        early: bool = False,
    ) -> None:
        """`arguments` are ctypes objects, one for each of the kernel's parameters.

        An `early` kernel may be scheduled while the one before it drains, and waits by itself.
        """
        self.arguments, self._function = arguments, function
        self._config = config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        if early:
            overlap = cuda.CUlaunchAttribute()
            ids = cuda.CUlaunchAttributeID
            overlap.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        self._stream = ctypes.c_uint64.from_address(config.hStream.getPtr())
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._parameters = ctypes.addressof(self._pointers)

    @property
    def addresses(self) -> LaunchAddresses:
        return LaunchAddresses(
            launch=address_of("cuLaunchKernelEx"),
            config=self._config.getPtr(),
            stream=ctypes.addressof(self._stream),
            function=int(self._function),
            parameters=self._parameters,
        )

    def launch(self, stream: int) -> None:
        self._stream.value = stream
        call(cuda.cuLaunchKernelEx, self._config, self._function, self._parameters, 0)
