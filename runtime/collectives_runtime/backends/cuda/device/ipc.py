"""Device memory that other ranks of a host map: allocate, export, map, and free after them."""

import contextlib
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from collectives_runtime.backends.interface import Share
from collectives_runtime.errors import CollectiveError

#: Of the GPU. An allocation of over half a page shares its pages with no other.
_PAGE = 2 << 20

#: Memory of groups that this rank has left, each with what tells that it may be freed.
_retired: list[tuple[Callable[[], bool], object]] = []


class MappingFailed(CollectiveError):
    """Raised on every rank that takes part, if any of them failed."""


def allocate_exportable(nbytes: int) -> Any:
    """A cupy.cuda.Memory, whose base can be exported, as that of a pool's block cannot.

    A large one is whole pages, or else peers' scattered accesses take up to half as long again."""
    if nbytes > _PAGE // 2:
        nbytes += -nbytes % _PAGE
    try:
        return cupy.cuda.Memory(nbytes)
    except runtime.CUDARuntimeError:  # CuPy's pool may be holding the room for it
        cupy.get_default_memory_pool().free_all_blocks()
        return cupy.cuda.Memory(nbytes)


def export(own: Any) -> bytes:
    return runtime.ipcGetMemHandle(own.ptr)


def map_exported(handle: bytes) -> int:
    return runtime.ipcOpenMemHandle(handle)


def unmap(address: int) -> None:
    with contextlib.suppress(runtime.CUDARuntimeError):
        runtime.ipcCloseMemHandle(address)


def retire(memory: object, until: Callable[[], bool]) -> None:
    """Keep `memory` until the peers have unmapped it, and then until `free_retired`."""
    _retired.append((until, memory))


def free_retired(can_free: Callable[[], bool]) -> None:
    """Freeing waits for the GPU, so first ask whether it `can_free` without waiting for a peer."""
    due = [entry for entry in _retired if entry[0]()]
    if due and can_free():
        _retired[:] = [entry for entry in _retired if not any(entry is other for other in due)]


class IpcMapping:
    """One allocation of each rank, mapped by all. Collective to make."""

    def __init__(self, own: Any, position: int, share: Share) -> None:
        self.own, self._position, self._share = own, position, share
        #: By position, in this process's address space.
        self.addresses: list[int] = []
        handle = problem = None
        try:
            handle = export(own)
        except runtime.CUDARuntimeError as error:
            problem = str(error)
        handles = share(handle)
        try:
            for peer, theirs in enumerate(handles if all(handles) else ()):
                self.addresses.append(own.ptr if peer == position else map_exported(theirs))
        except runtime.CUDARuntimeError as error:
            problem = str(error)
        #: What each peer adds to one of our addresses to get its own for the same byte.
        self.offsets = [view[position] - own.ptr for view in self.agree(problem, self.addresses)]

    def agree(self, problem: str | None, value: Any = None) -> list[Any]:
        """Every rank's `value`; or, if any has a `problem`, close and raise."""
        problems, values = zip(*self._share((problem, value)), strict=True)
        for position, theirs in enumerate(problems):
            if theirs:
                self.close()
                raise MappingFailed(f"position {position} cannot map its peers' memory: {theirs}")
        return list(values)

    def unmap(self) -> None:
        """Local. No kernel of this rank's may be using it."""
        for peer, address in enumerate(self.addresses):
            if peer != self._position:
                unmap(address)

    def close(self) -> None:
        """Collective. Afterwards `own` can be freed."""
        self.unmap()
        self._share(None)
