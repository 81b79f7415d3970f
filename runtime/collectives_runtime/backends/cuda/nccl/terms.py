"""What a group's calls on NCCL leave to be compared, in native/nccl.c and in mark.cu."""

from typing import Any

import numpy as np

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.faults.comparison import Terms


class TermReader:
    def __init__(
        self, communicator: Any, marks: abi.GroupMarks, weight: int, owner: object = None
    ) -> None:
        """`communicator` is native/nccl.h's, and `owner` keeps the marks."""
        self._communicator, self._marks, self._owner = communicator, marks, owner
        self._weight = weight
        self._slots, self._read = np.ctypeslib.as_array(marks.replays), 0

    def take(self) -> Terms | None:
        """Nothing here calls CUDA."""
        (numbers, calls), replayed = self._communicator.take_terms(), self._marks.replayed
        replays = self._read_replays(replayed) if replayed > self._read else b""
        return Terms(numbers, calls, replays) if calls or replays else None

    def _read_replays(self, replayed: int) -> bytes:
        steps = np.arange(self._read + 1, replayed + 1, dtype=np.uint64)
        slots = self._slots[steps % abi.REPLAY_SLOTS]
        ahead = ((slots >> 32) - steps).astype(np.int32)
        digests = np.where(ahead, np.nan, slots & 0xFFFFFFFF)
        if (on_its_way := np.flatnonzero(ahead < 0)).size:
            digests = digests[: on_its_way[0]]
        self._read += len(digests)
        return (digests * self._weight).tobytes()
