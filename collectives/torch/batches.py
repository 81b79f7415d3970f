"""`batch_isend_irecv` as one call, with one handle, as on NCCL.

PyTorch hands a batch to a process group that is written in Python one message at a time, and does
not say that they belong together. Only its frame tells.
"""

from collections.abc import Callable, Sequence
from types import FrameType

import torch.distributed as dist

_BATCH = dist.batch_isend_irecv.__code__


class Batches:
    """One process group's."""

    def __init__(self) -> None:
        #: The batch that has been issued: its frame, its handle, and how many messages are to come.
        self._open: tuple[FrameType, dist.Work, int] | None = None

    def work_for(
        self, method: FrameType, issue: Callable[[Sequence[dist.P2POp]], dist.Work]
    ) -> dist.Work | None:
        """`method` is the frame of the group's `send` or `recv`. None if it is in no batch."""
        frame = method.f_back and method.f_back.f_back  # through isend or irecv
        if not frame or frame.f_code is not _BATCH:
            return None
        if self._open and self._open[0] is frame:
            _, work, left = self._open
        else:
            operations = frame.f_locals[_BATCH.co_varnames[0]]
            work, left = issue(operations), len(operations)
        self._open = (frame, work, left - 1) if left > 1 else None
        return work
