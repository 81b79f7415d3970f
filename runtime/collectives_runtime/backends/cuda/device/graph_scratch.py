"""Scratch memory for calls in graphs. Each graph has its own, because two may run side by side."""

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

import cupy

from . import driver
from .streams import DeviceStreams

_SEMAPHORE_BYTES = 64
_NO_DESTRUCTOR_SYNC = _MOVES = 1
_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p


class _Graph:
    def __init__(self, handle: c_void_p | None) -> None:
        """Without a `handle` it stands for graphs that we replay in turn, and never ends."""
        self.blocks: list[tuple[int, Any]] = []
        #: By size and user: the blocks that the graph's next call may have.
        self.idle: dict[Hashable, list[Any]] = defaultdict(list)
        # CUDA posts this from a thread of its own, which may be while Python shuts down.
        self._ended = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._ended, 0, 0)
        if handle:
            token = c_void_p()
            post = _libc.sem_post
            _call("cuUserObjectCreate", byref(token), self._ended, post, 1, _NO_DESTRUCTOR_SYNC)
            _call("cuGraphRetainUserObject", handle, token, 1, _MOVES)

    def take_end(self) -> bool:
        """True once: when all its copies are destroyed, and its last replay has finished."""
        if has_ended := not _libc.sem_trywait(self._ended):
            _libc.free(self._ended)
        return has_ended


class GraphScratch:
    """One GPU's. What a graph leaves goes to later ones, because freeing would spoil a capture."""

    def __init__(self, streams: DeviceStreams) -> None:
        self._streams = streams
        self._graphs: dict[Hashable, _Graph] = {}
        self._spare: dict[int, list[Any]] = defaultdict(list)

    @contextlib.contextmanager
    def lease(self, stream: int, nbytes: int, user: Hashable = None) -> Iterator[Any]:
        """A pointer for the graph that `stream` is capturing. Afterwards it goes to the next lease
        on that stream, or else of that `user`, whose calls must follow each other."""
        graph = self._graph_of(stream)
        idle = graph.idle[nbytes, user or stream]
        if not idle:
            spare = self._spare[nbytes]
            with driver.relaxed_capture():
                idle.append(spare.pop() if spare else cupy.cuda.alloc(nbytes))
            graph.blocks.append((nbytes, idle[-1]))
        pointer = idle.pop()
        try:
            yield pointer
        finally:
            idle.append(pointer)

    def claim(self, stream: int) -> None:
        """The graph that `stream` is capturing is one of ours, which we replay in turn."""
        self._streams.native.own_capture = _capture_of(stream)[0]

    def _graph_of(self, stream: int) -> _Graph:
        capture, handle = _capture_of(stream)
        key = None if capture == self._streams.native.own_capture else capture
        if key not in self._graphs:
            for ended in [key for key, graph in self._graphs.items() if graph.take_end()]:
                for nbytes, pointer in self._graphs.pop(ended).blocks:
                    self._spare[nbytes].append(pointer)
            self._graphs[key] = _Graph(None if key is None else handle)
        return self._graphs[key]


def _capture_of(stream: int) -> tuple[int, c_void_p]:
    """Its name, as native/device.c has it, and its graph."""
    number, graph = c_uint64(), c_void_p()
    outputs = byref(c_int()), byref(number), byref(graph), None, None
    _call("cuStreamGetCaptureInfo", c_void_p(stream), *outputs)
    return number.value + 1, graph


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(c_int)(driver.address_of(name))


def _call(name: str, *arguments: Any) -> None:
    if status := _function(name)(*arguments):
        driver.raise_error(status)
