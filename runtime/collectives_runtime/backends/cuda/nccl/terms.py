"""What a group's calls on NCCL leave to be compared, in native/nccl.c and in mark.cu."""

from typing import Any

import numpy as np

from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.faults.comparison import Terms


class TermReader:
    def __init__(self, communicator: Any, marks: abi.GroupMarks, owner: object = None) -> None:
        """`communicator` is native/nccl.h's, and `owner` keeps the marks."""
        self._communicator, self._marks, self._owner = communicator, marks, owner
        self._slots, self._read = np.ctypeslib.as_array(marks.replays), 0

    def take(self) -> Terms | None:
        """Nothing here calls CUDA."""
        calls, replayed = self._communicator.take_terms(), self._marks.replayed
        if not calls and replayed <= self._read:
            return None
        steps = np.arange(self._read + 1, replayed + 1, dtype=np.uint64)
        slots = self._slots[steps % abi.REPLAY_SLOTS]
        ahead = ((slots >> 32) - steps).astype(np.int32)
        digests = np.where(ahead, np.nan, slots & 0xFFFFFFFF)
        if (on_its_way := np.flatnonzero(ahead < 0)).size:
            digests = digests[: on_its_way[0]]
        self._read += len(digests)
        return Terms(np.frombuffer(calls, np.int64).reshape(-1, 3), digests)
