"""Memory that the ranks of one host map from each other.

Each rank's part is a file with no name, which the kernel frees with its last mapping, however the
processes end. Peers open it through /proc, which only the same user may do.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from collectives_runtime.errors import CollectiveError
from collectives_runtime.memory.available import available_bytes

# The mmap module would hold a file descriptor for each mapping, and those run out.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = (ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p)
_libc.mremap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _map(nbytes: int, flags: int, descriptor: int = -1) -> int:
    return _checked(
        _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    )


class SharedMapping:
    """Bytes that stay mapped for as long as this object, or an array made from it, lives."""

    def __init__(self, descriptor: int, nbytes: int) -> None:
        self.nbytes, self.address = nbytes, _map(nbytes, mmap.MAP_SHARED, descriptor)
        # Other exit handlers may still use arrays.
        weakref.finalize(self, _libc.munmap, self.address, nbytes).atexit = False

    def make_private(self) -> None:
        """Put a copy at the same address, so that no peer's write reaches our arrays any more."""
        copy = _map(self.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        ctypes.memmove(copy, self.address, self.nbytes)
        _checked(_libc.mremap(copy, self.nbytes, self.nbytes, _MREMAP_TO_ADDRESS, self.address))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}


#: Every rank's part, by position.
Segment = list[SharedMapping]


class Offer(NamedTuple):
    """How peers find one rank's part."""

    path: str
    #: Random, because a peer in another container would find some other file at `path`.
    name: str


class NoSegment(CollectiveError):
    """Raised on all ranks together, so the group stays usable."""


def map_segment(
    nbytes: int, members: tuple[int, ...], position: int, share: Callable[[Any], list[Any]]
) -> Segment:
    """Collective. `nbytes` of zeros for each rank; `share` gathers a value from all of them."""

    def together(step: Callable[[], Any]) -> list[Any]:
        try:
            result = step()
        except OSError as error:
            result = error
        results = share(result)
        for rank, theirs in zip(members, results, strict=True):
            if isinstance(theirs, OSError):
                raise NoSegment(
                    f"rank {rank} could not map {nbytes} bytes of shared memory for each of "
                    f"{len(members)} ranks ({theirs})"
                )
        return results

    segment: Segment = []
    together(lambda: _require(nbytes * len(members)))  # before any rank takes its part
    with contextlib.ExitStack() as files:
        offers = together(lambda: files.enter_context(exported(nbytes))[1])
        together(lambda: segment.extend(map_offer(offer, nbytes) for offer in offers))
    return segment


@contextlib.contextmanager
def exported(nbytes: int) -> Iterator[tuple[SharedMapping, Offer]]:
    """New zeros, which peers can map until the block ends. Raises OSError."""
    _require(nbytes)
    name = f"collectives-{secrets.token_hex(8)}"
    with open(os.memfd_create(name), "r+b", buffering=0) as file:
        os.fchmod(file.fileno(), 0o600)
        # Taking the pages now puts them near this core, and turns SIGBUS into an error.
        os.posix_fallocate(file.fileno(), 0, nbytes)
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        yield SharedMapping(file.fileno(), nbytes), Offer(path, name)


def map_offer(offer: Offer, nbytes: int) -> SharedMapping:
    """What a peer has exported. Raises OSError."""
    if offer.name not in os.readlink(offer.path):
        raise OSError("the ranks do not see each other's processes")
    with open(offer.path, "r+b", buffering=0) as file:
        if offer.name not in os.readlink(f"/proc/self/fd/{file.fileno()}"):
            raise OSError("the peer has withdrawn its offer")
        return SharedMapping(file.fileno(), nbytes)


def _require(nbytes: int) -> None:
    # Reserving more than there is would bring the kernel's out-of-memory killer, not an error.
    if nbytes > (available := available_bytes()):
        raise OSError(f"only {available} bytes are available")
