"""The functions of NCCL that make and end a communicator. native/nccl.c calls the others."""

import ctypes
import functools
from typing import Any

from cupy.cuda import nccl

from collectives_runtime.errors import CollectiveError

_IN_PROGRESS = 7


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def version() -> int:
    """23207 for 2.32.7."""
    return nccl.get_version()


@functools.cache
def _library() -> ctypes.CDLL:
    version()  # so that CuPy finds and loads it
    library = ctypes.CDLL("libnccl.so.2")
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def address_of(name: str) -> int | None:
    return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value


def unique_id() -> bytes:
    _connecting("ncclGetUniqueId", ctypes.byref(identity := _UniqueId()))
    return bytes(identity)


def init_rank(identity: bytes, rank: int, size: int) -> int:
    """Blocks until all ranks have come. Returns the communicator's handle."""
    handle = ctypes.c_void_p()
    _connecting(
        "ncclCommInitRank", ctypes.byref(handle), size, _UniqueId.from_buffer_copy(identity), rank
    )
    return handle.value or 0


def has_failed(handle: int) -> bool:
    error = ctypes.c_int()
    status = _library().ncclCommGetAsyncError(ctypes.c_void_p(handle), ctypes.byref(error))
    return bool(status) or error.value not in (0, _IN_PROGRESS)


def abort(handle: int) -> None:
    _library().ncclCommAbort(ctypes.c_void_p(handle))


def destroy(handle: int) -> None:
    """It waits for every graph that has captured the communicator, and may for the host's ranks."""
    _library().ncclCommDestroy(ctypes.c_void_p(handle))


def _connecting(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise CollectiveError(
            f"NCCL could not connect ({_library().ncclGetErrorString(status).decode()}). In a job "
            "on several hosts each rank needs a GPU of its own; NCCL_DEBUG=WARN shows other causes"
        )
