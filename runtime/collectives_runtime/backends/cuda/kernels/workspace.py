"""Device memory that the ranks of a group map over CUDA IPC."""

import bisect
import contextlib
import ctypes
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.backends.cuda.device.memory import DeviceMemory
from collectives_runtime.backends.cuda.device.monitor import DeviceMonitor
from collectives_runtime.backends.interface import Share
from collectives_runtime.errors import CollectiveError
from collectives_runtime.faults.health import Health

from . import abi
from .compiler import KernelVariant
from .launches import Peers


class MappingFailed(CollectiveError):
    """Raised on every rank of the group, if any of them failed."""


class IpcMapping:
    """One allocation of each rank, mapped by all. Collective to make and to close."""

    def __init__(self, own: Any, position: int, share: Share) -> None:
        """`own` is a cupy.cuda.Memory, whose base can be exported, as a pool's block cannot."""
        self.own, self._position, self._share = own, position, share
        #: By position, in this process's address space.
        self.addresses: list[int] = []
        handle = problem = None
        try:
            handle = runtime.ipcGetMemHandle(own.ptr)
        except runtime.CUDARuntimeError as error:
            problem = str(error)
        handles = share(handle)
        try:
            for peer, theirs in enumerate(handles if all(handles) else ()):
                mapped = own.ptr if peer == position else runtime.ipcOpenMemHandle(theirs)
                self.addresses.append(mapped)
        except runtime.CUDARuntimeError as error:
            problem = str(error)
        views = self.agree(problem, self.addresses)
        #: What each peer adds to one of our addresses to get its own for the same byte.
        self.translation = cupy.asarray(np.array([view[position] - own.ptr for view in views]))
        runtime.deviceSynchronize()

    def agree(self, problem: str | None, value: Any = None) -> list[Any]:
        """Every rank's `value`; or, if any has a `problem`, close and raise."""
        problems, values = zip(*self._share((problem, value)), strict=True)
        for position, theirs in enumerate(problems):
            if theirs:
                self.close()
                raise MappingFailed(f"position {position} cannot map its peers' memory: {theirs}")
        return list(values)

    def close(self) -> None:
        """No kernel may be running. Afterwards `own` can be freed."""
        for peer, address in enumerate(self.addresses):
            if peer != self._position:
                with contextlib.suppress(runtime.CUDARuntimeError):
                    runtime.ipcCloseMemHandle(address)
        self._share(None)


class PeerMemory:
    """A group's workspaces, and the arrays from its `empty`."""

    def __init__(
        self,
        memory: DeviceMemory,
        monitor: DeviceMonitor,
        health: Health,
        share: Share,
        topology: Topology,
    ) -> None:
        """Collective. Raises MappingFailed unless every rank has written to and read every peer."""
        position, timeout = health.position, health.timeout
        self._position, self._share = position, share
        self._bases: list[int] = []
        self._arrays: dict[int, IpcMapping] = {}

        def run(kernel: str, threads: int, *arguments: Any) -> None:
            memory.launch(memory.function(KernelVariant("setup"), kernel), threads, *arguments)
            with health.blocking():  # peer access that is advertised but broken can hang
                runtime.deviceSynchronize()

        own = _allocate(abi.WORKSPACE_BYTES, share)
        runtime.memsetAsync(own.ptr, 0, own.size, memory.stream().ptr)
        run("clear_mailbox", 1 << 16, ctypes.c_uint64(own.ptr))
        self._workspace = workspace = IpcMapping(own, position, share)
        size = len(workspace.addresses)
        self.peers = Peers(position, workspace.addresses, monitor.address, timeout, topology)

        run("greet_peers", size, self.peers.arguments())
        share(None)
        run("verify_peers", 1, self.peers.arguments())
        verified = monitor.status.verified == (1 << size) - 1
        workspace.agree(None if verified else "a test write or read gave the wrong value")

    def allocate(self, nbytes: int) -> Any:
        """Collective. An allocation that cannot be mapped is staged like any other array."""
        own = _allocate(nbytes, self._share)
        with contextlib.suppress(MappingFailed):
            self._arrays[own.ptr] = IpcMapping(own, self._position, self._share)
            bisect.insort(self._bases, own.ptr)
        return own

    def remove(self, base: int) -> None:
        """Collective."""
        if base in self._arrays:
            self._bases.remove(base)
            self._arrays.pop(base).close()

    def translation(self, address: int) -> int:
        """The device address of the table for the mapped array that holds `address`, or 0."""
        index = bisect.bisect(self._bases, address)
        if index:
            mapping = self._arrays[self._bases[index - 1]]
            if address < mapping.own.ptr + mapping.own.size:
                return mapping.translation.data.ptr
        return 0

    def close(self) -> None:
        """Collective."""
        for base in list(self._arrays):  # in the order made, which all ranks share
            self.remove(base)
        self._workspace.close()
        del self._workspace


def allocate_exportable(nbytes: int) -> Any:
    """A cupy.cuda.Memory. CuPy's pool may be holding the room for it."""
    try:
        return cupy.cuda.Memory(nbytes)
    except runtime.CUDARuntimeError:
        cupy.get_default_memory_pool().free_all_blocks()
        return cupy.cuda.Memory(nbytes)


def _allocate(nbytes: int, share: Share) -> Any:
    """Memory outside CuPy's pool, on every rank or on none."""
    own = problem = None
    try:
        own = allocate_exportable(nbytes)
    except (runtime.CUDARuntimeError, OverflowError) as error:
        problem = str(error)
    for position, theirs in enumerate(share(problem)):
        if theirs:
            raise MappingFailed(f"position {position} cannot allocate {nbytes} bytes: {theirs}")
    return own
