"""Puts off the C libraries' exit handlers while a daemon thread is inside one of them.

Python's exit frees the objects that such a thread may be waiting for, after the last moment at
which Python could join it. So the pause is an exit handler of C's.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

_libc = ctypes.CDLL(None)
_libc.calloc.restype = ctypes.c_void_p
_wishes: list[int] = []


@contextlib.contextmanager
def lingering_at_exit(seconds: int) -> Iterator[None]:
    """If the process exits during the block, it pauses first. The library must have started up."""
    pause = _pause()
    _wishes.append(seconds)
    pause.value = max(_wishes)
    try:
        yield
    finally:
        _wishes.remove(seconds)
        pause.value = max(_wishes, default=0)


@functools.cache
def _pause() -> ctypes.c_long:
    """The seconds of a timespec that outlives Python. Later handlers run before earlier ones."""
    timespec = _libc.calloc(2, ctypes.sizeof(ctypes.c_long))
    _libc["__cxa_atexit"](_libc.nanosleep, ctypes.c_void_p(timespec), None)
    return ctypes.c_long.from_address(timespec)
