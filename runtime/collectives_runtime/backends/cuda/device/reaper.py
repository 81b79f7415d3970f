"""Lets go of finished calls' arrays when no later call comes to do it."""

import threading
import time
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda.memory import PooledMemory

from collectives_runtime.memory.tensors import is_tensor
from collectives_runtime.memory.windows import Window

_NAP_SECONDS = 0.01


class Reaper:
    """A thread cannot know whether another is capturing a graph, which freeing memory would spoil.
    So it drops only arrays that go back to a pool, and parks the rest for the next call."""

    #: native/device.h's Device.
    device: Any

    def __init__(self, make_current: Callable[[], None]) -> None:
        self._make_current, self._is_needed = make_current, threading.Event()
        self._thread = threading.Thread(target=self._run, name="collectives-reaper", daemon=True)

    def wake(self) -> None:
        if not self._thread.ident:
            self._thread.start()
        self._is_needed.set()

    def _run(self) -> None:
        self._make_current()
        while self._is_needed.wait():
            self._is_needed.clear()
            time.sleep(_NAP_SECONDS)
            while not self.device.let_reaper_sleep():
                self._reap()
                time.sleep(_NAP_SECONDS)

    def _reap(self) -> None:
        finished = [arrays for batch in self.device.take_finished() for arrays in batch]
        self.device.parked.extend(arrays for arrays in finished if not _is_pooled(arrays))


def _is_pooled(held: object) -> bool:
    if isinstance(held, cupy.ndarray):
        return isinstance(held.data.mem, PooledMemory)
    if isinstance(held, Window):
        return _is_pooled((held.buffer, held.starts))
    if isinstance(held, list | tuple):
        return all(map(_is_pooled, held))
    return held is None or isinstance(held, int) or is_tensor(held)
