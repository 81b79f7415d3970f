"""The functions of NCCL that CuPy does not bind: all-to-all, and symmetric windows."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from collectives.bench.harness.job import Job
from collectives_runtime.errors import ArgumentError

_PARAMETERS: dict[str, list[Any]] = {
    "ncclGetVersion": [POINTER(c_int)],
    "ncclAlltoAll": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
    "ncclMemAlloc": [POINTER(c_void_p), c_size_t],
    "ncclMemFree": [c_void_p],
    "ncclCommWindowRegister": [c_void_p, c_void_p, c_size_t, POINTER(c_void_p), c_int],
    "ncclCommWindowDeregister": [c_void_p, c_void_p],
}
_SYMMETRIC = 1  # NCCL_WIN_COLL_SYMMETRIC


def release() -> str:
    from cupy.cuda import nccl

    code = nccl.get_version()
    return f"NCCL {code // 10000}.{code // 100 % 100}.{code % 100}"


def all_to_all(comm: Any) -> Callable[[int, int, int, int, int], None]:
    """Return what a method of CuPy's communicator would be."""
    function, handle = _function("ncclAlltoAll"), comm.comm
    return lambda x, out, count, dtype, stream: function(x, out, count, dtype, handle, stream)


@contextmanager
def symmetric_window(job: Job, comm: Any, nbytes: int) -> Iterator[Any]:
    """Yield an array of bytes that NCCL has mapped on every rank. Collective over the job."""
    address, window = c_void_p(), c_void_p()
    with job.refusing_together():
        register = _function("ncclCommWindowRegister")
        _function("ncclMemAlloc")(byref(address), nbytes)
    try:
        with job.refusing_together():
            register(comm.comm, address, nbytes, byref(window), _SYMMETRIC)
            if not window.value:  # It reports success even so, and would run its ordinary kernels.
                raise ArgumentError("NCCL makes no symmetric windows between these GPUs")
    except ArgumentError:
        _function("ncclMemFree")(address)
        raise
    cupy = job.device.xp
    unowned = cupy.cuda.UnownedMemory(address.value, nbytes, None, cupy.cuda.Device().id)
    yield cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(unowned, 0))
    # Not after an error, when peers may be gone and each of these would wait for them.
    job.device.synchronize()
    job.barrier()
    _function("ncclCommWindowDeregister")(comm.comm, window)
    _function("ncclMemFree")(address)


def _function(name: str) -> Callable[..., None]:
    """Return a function of the library that CuPy has loaded, or raise ArgumentError."""
    from cupy.cuda import nccl

    try:
        library, version = ctypes.CDLL("libnccl.so.2"), c_int()
    except OSError as error:
        raise ArgumentError(f"{name} needs NCCL's shared library ({error})") from None
    _bound(library, "ncclGetVersion")(byref(version))
    if version.value != nccl.get_version():  # Its communicator would mean nothing to this one.
        raise ArgumentError("CuPy's NCCL is not the libnccl.so.2 on the path; keep one of the two")
    if not hasattr(library, name):
        raise ArgumentError(f"{release()} has no {name}; 2.28 has")
    return _bound(library, name)


def _bound(library: Any, name: str) -> Callable[..., None]:
    function = getattr(library, name)
    function.argtypes = _PARAMETERS[name]

    def checked(*arguments: object) -> None:
        if status := function(*arguments):
            raise ArgumentError(f"{name} failed with status {status}; NCCL_DEBUG=WARN shows why")

    return checked
