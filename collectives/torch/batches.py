"""`batch_isend_irecv` as one call, with one handle, as on NCCL.

PyTorch hands us a batch one message at a time, and only its frame tells that they belong together.
Its own way, coalescing, needs 2.14, and would take from CPU tensors their handle for each message.
"""

from collections.abc import Callable, Sequence
from types import FrameType

import torch
import torch.distributed as dist

#: A tensor, its peer and its tag.
Recv = tuple[torch.Tensor, int, int]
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


def keeping_the_last(recvs: list[Recv]) -> list[Recv]:
    """A batch may receive into one tensor twice, as PyTorch's pipelines do to connect stages."""
    last = {out.data_ptr(): at for at, (out, _, _) in enumerate(recvs)}
    return [
        (out if last[out.data_ptr()] == at else torch.empty_like(out), peer, tag)
        for at, (out, peer, tag) in enumerate(recvs)
    ]
