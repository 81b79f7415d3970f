"""A page of host memory that several ranks of a host map, and their GPUs too."""

import contextlib
import mmap
import weakref
from collections.abc import Sequence
from typing import Any

from cupy.cuda import runtime

from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.host import segments
from collectives_runtime.errors import CollectiveError

from . import driver
from .streams import DeviceStreams

#: What is raised where ranks cannot share memory.
CANNOT_MAP = runtime.CUDARuntimeError, CollectiveError, OSError


class SharedPage:
    def __init__(self, mapping: segments.SharedMapping, streams: DeviceStreams) -> None:
        self._mapping, self.on_host = mapping, mapping.address
        self.on_device = driver.map_host_memory(mapping.address, mapping.nbytes)
        weakref.finalize(self, _unpin, streams, mapping).atexit = False

    @classmethod
    def offered(
        cls, files: contextlib.ExitStack, streams: DeviceStreams
    ) -> tuple["SharedPage", segments.Offer]:
        """New zeros, which peers can accept until `files` closes."""
        mapping, offer = files.enter_context(segments.exported(mmap.PAGESIZE))
        return cls(mapping, streams), offer

    @classmethod
    def accepted(cls, offer: segments.Offer, streams: DeviceStreams) -> "SharedPage":
        return cls(segments.map_offer(offer, mmap.PAGESIZE), streams)

    def arrivals(self, offsets: Sequence[int]) -> Any:
        """native/arrivals.h's Arrivals, with this rank's word at the first offset."""
        words = [(self.on_host + offset, self.on_device + offset) for offset in offsets]
        return native.Arrivals(self._mapping, words)


def _unpin(streams: DeviceStreams, mapping: segments.SharedMapping) -> None:
    with streams.scope(()):
        driver.unmap_host_memory(mapping.address)
