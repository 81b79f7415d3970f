"""`batch_isend_irecv` as one call, with one handle, as on NCCL.

PyTorch hands us a batch one message at a time, and only its frame tells that they belong together.
Its own way, coalescing, needs 2.14, and would take from CPU tensors their handle for each message.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from types import FrameType

import torch
import torch.distributed as dist

from collectives_runtime.execution.address_computation import Spans

from .operands import LastSteps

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


def keeping_the_last(recvs: list[Recv], steps: LastSteps) -> list[Recv]:
    """A batch's recvs may share memory, as PyTorch's pipelines do to connect stages. Those that
    overlap only in part land elsewhere, and are copied in their order."""
    bounds = [(start := out.data_ptr(), start + out.nbytes) for out, _, _ in recvs]
    if all(a[1] <= b[0] for a, b in pairwise(sorted(bounds))):
        return recvs
    places = [(*span, out.stride()) for span, (out, _, _) in zip(bounds, recvs, strict=True)]
    last = {place: at for at, place in enumerate(places)}
    spans, apart = Spans(place[:2] for place in last), []
    for at, (out, peer, tag) in enumerate(recvs):
        if last[places[at]] != at:
            out = torch.empty_like(out)
        elif spans.meets(*bounds[at]) > 1:
            out = steps.joined_target([out])
        apart.append((out, peer, tag))
    return apart
