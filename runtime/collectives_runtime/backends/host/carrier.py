"""What we ask of MPI or Gloo.

Neither can take back a receive. So they only ever write to buffers of ours, and a call that has
raised leaves nothing behind that could write to the caller's arrays.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from collectives_runtime.backends.messages import Message
from collectives_runtime.memory.streams import Request

#: The most that a rank hands to a library for one peer at a time. It bounds our buffers.
MESSAGE_BYTES = 4 << 20


class Tag(enum.IntEnum):
    """Keeps apart the traffic of calls that run side by side."""

    COLLECTIVE = 0
    MESSAGE = 1
    #: From a message's sender. Its receiver's words have the next number.
    GREETING = 2
    UNUSED = 4


class HostLibrary(Protocol):
    """Arrays are flat, dense, apart and not empty. Those that only move are bytes."""

    name: str

    def reduces(self, dtype: np.dtype, op: str) -> bool:
        """Whether the library's own reduction keeps the contract."""

    def reduce(self, x: np.ndarray, out: np.ndarray | None, op: str, root: int | None) -> Request:
        """For every rank if `root` is None. Otherwise `out` is None on the others."""

    def all_gather(self, x: np.ndarray, out: np.ndarray) -> Request: ...

    def broadcast(self, array: np.ndarray, root: int) -> Request: ...

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], tags: tuple[int, int]
    ) -> Request:
        """Post all together, with a tag for each side. At most one message goes each way between
        two ranks. Unless its tags are COLLECTIVE, it has one peer, and needs no `open`."""

    def open(self) -> None:
        """Before each collective that may move data, on all ranks, once they have agreed on it."""


def spans(length: int, itemsize: int = 1) -> Iterator[slice]:
    step = MESSAGE_BYTES // itemsize
    return (slice(start, start + step) for start in range(0, length, step))
