"""The device memory that a group's kernels share: a workspace on each rank, and mapped arrays."""

import bisect
import contextlib
import ctypes
from typing import Any

import numpy as np
from cupy.cuda import runtime

from collectives_runtime.algorithms.launch_dimensions import CACHE_LINE
from collectives_runtime.backends.cuda.device import ipc
from collectives_runtime.backends.cuda.device.ipc import IpcMapping, MappingFailed
from collectives_runtime.backends.cuda.device.order import DeviceOrder
from collectives_runtime.backends.cuda.device.shared_page import CANNOT_MAP, SharedPage
from collectives_runtime.backends.interface import Share, sharing

from . import abi
from .compiler import KernelVariant
from .launches import Peers


class PeerMemory:
    def __init__(self, order: DeviceOrder) -> None:
        """Collective. Raises MappingFailed unless every rank has written to and read every peer."""
        health, kernels, monitor = order.health, order.memory.kernels, order.monitor
        self._health, self._streams = health, order.memory.streams
        self._share = share = sharing(order.bootstrap)
        self._bases: list[int] = []
        self._arrays: dict[int, IpcMapping] = {}

        def run(kernel: str, threads: int, *arguments: Any) -> None:
            kernels.launch(kernels.function(KernelVariant("setup"), kernel), threads, *arguments)
            with health.blocking():  # peer access that is advertised but broken can hang
                stream.synchronize()

        with self._streams.setting_up() as stream:
            own = _allocate(abi.WORKSPACE_BYTES, share)
            runtime.memsetAsync(own.ptr, 0, own.size, stream.ptr)
            run("clear_mailbox", 1 << 16, ctypes.c_uint64(own.ptr))
            self._workspace = workspace = IpcMapping(own, health.position, share)
            size, addresses = len(health.members), workspace.addresses
            self.peers = Peers(health.position, addresses, monitor.address, order.topology)

            run("greet_peers", size, self.peers.arguments())
            share(None)
            run("verify_peers", 1, self.peers.arguments())
            verified = monitor.status.verified == (1 << size) - 1
            workspace.agree(None if verified else "a test write or read gave the wrong value")
            self._page = _share_arrivals(order, share)

    def allocate(self, nbytes: int) -> Any:
        """Collective. An allocation that cannot be mapped is staged like any other array. Its last
        cache line has the table that `translation` gives."""
        with self._streams.setting_up() as stream:
            own = _allocate(nbytes, self._share, padding=-nbytes % CACHE_LINE + CACHE_LINE)
            with contextlib.suppress(MappingFailed):
                self._arrays[own.ptr] = mapping = IpcMapping(
                    own, self._health.position, self._share
                )
                bisect.insort(self._bases, own.ptr)
                table, kind = np.array(mapping.offsets, np.int64), runtime.memcpyHostToDevice
                at = self.translation(own.ptr)
                runtime.memcpyAsync(at, table.ctypes.data, table.nbytes, kind, stream.ptr)
        return own

    def remove(self, base: int) -> None:
        """Collective."""
        if base in self._arrays:
            self._bases.remove(base)
            with self._streams.scope(()):
                self._arrays.pop(base).close()

    def translation(self, address: int) -> int:
        """The device address of the table for the mapped array that holds `address`, or 0."""
        index = bisect.bisect(self._bases, address)
        if index:
            own = self._arrays[self._bases[index - 1]].own
            if address < (table := own.ptr + own.size - CACHE_LINE):
                return table
        return 0

    def close(self) -> None:
        """Local. The peers may still be using this rank's part."""
        mappings = [*self._arrays.values(), self._workspace]
        with self._streams.scope(()):
            for mapping in mappings:
                mapping.unmap()
        kept = [self._page, *(mapping.own for mapping in mappings)]
        ipc.retire(kept, self._health.have_all_left)
        self._arrays, self._bases = {}, []
        del self._workspace, self._page


def _share_arrivals(order: DeviceOrder, share: Share) -> SharedPage | None:
    """Collective. Ranks that cannot share a page do without, and wait in their kernels."""
    me, size, streams = order.health.position, len(order.health.members), order.memory.streams
    cannot_map = contextlib.suppress(*CANNOT_MAP)
    page = offer = None
    with contextlib.ExitStack() as files:
        if not me:
            with cannot_map:
                page, offer = SharedPage.offered(files, streams)
        if (offer := share(offer)[0]) and me:
            with cannot_map:
                page = SharedPage.accepted(offer, streams)
        if all(share(page is not None)) and page:
            words = [(me + step) % size * CACHE_LINE for step in range(size)]
            order.queue.use_arrivals(page.arrivals(words))
    return page


def _allocate(nbytes: int, share: Share, padding: int = 0) -> Any:
    """Memory outside CuPy's pool, on every rank or on none."""
    own = problem = None
    try:
        own = ipc.allocate_exportable(nbytes + padding)
    except (runtime.CUDARuntimeError, OverflowError) as error:
        problem = str(error)
    for position, theirs in enumerate(share(problem)):
        if theirs:
            raise MappingFailed(f"position {position} cannot allocate {nbytes} bytes: {theirs}")
    return own
