"""The memory of a `moe_all_to_all`: one allocation that peers map, and the arrays in it."""

import sys
from typing import Any

import numpy as np

from collectives_runtime.memory.tensors import is_tensor
from collectives_runtime.memory.windows import owner_of
from collectives_runtime.ops.calls import ArrayInfo, Call
from collectives_runtime.ops.experts import (
    INT32,
    ExpertDispatch,
    ExpertOptions,
    Operands,
    check_combine,
    check_dispatch,
)
from collectives_runtime.ops.numerics import FLOAT8, FLOAT32

from .communicator import Communicator

#: By the names that ops/experts.py gives them. They are tensors if the call's are.
Arrays = dict[str, Any]
#: Rows that start on just a cache line are written 4% more slowly.
_ALIGNMENT = 4096


class TokenBuffers:
    def __init__(self, communicator: Communicator, experts: ExpertOptions) -> None:
        """Collective. It also opens the back end and loads the usual kernels, so a graph can hold
        the first calls."""
        self._communicator, self._memory, self.experts = communicator, communicator.memory, experts
        choices = [ArrayInfo((0, experts.top_k), dtype) for dtype in (INT32, FLOAT32)]
        x, float8 = (ArrayInfo((0, experts.hidden), dtype) for dtype in (experts.dtype, FLOAT8[0]))
        scales = ArrayInfo((0, experts.most_scale_bytes), np.dtype("uint8"))
        self.plain = plain = check_dispatch(experts, [x, *choices])
        scaled = check_dispatch(experts, [float8, *choices, scales])
        communicator.plan(plain)  # which checks the algorithm before anything is sent
        communicator.agree_on("moe_all_to_all", f"{experts}, algorithm={experts.algorithm}")
        for call in plain, check_combine(experts, 0, experts.results):
            communicator.plan_ahead(call)
        nbytes = max(sum(map(_room, self._contents(call).values())) for call in (plain, scaled))
        self._bytes = communicator.empty(nbytes, "uint8")
        self._arrays: dict[tuple[tuple[ArrayInfo, ...], bool], Arrays] = {}

    def for_dispatch(self, dispatch: Call, like: Any) -> tuple[Arrays, list[Any]]:
        """All the arrays, and those among them that are the call's results."""
        assert isinstance(dispatch.spec, ExpertDispatch)
        key = dispatch.spec.rows, is_tensor(owner_of(like))
        if not (arrays := self._arrays.get(key)):
            arrays, start = {}, 0
            for name, info in self._contents(dispatch).items():
                arrays[name] = self._view(start, info, as_tensor=key[1])
                start += _room(info)
            self._arrays[key] = arrays
        for name, tensor in arrays.items() if key[1] else ():
            if tensor.requires_grad:  # its last user's history, or gradient, would pile up
                arrays[name] = tensor.detach()
        return arrays, [arrays[name] for name in dispatch.spec.buffers]

    def new_result(self, like: Any, tokens: int) -> Any:
        shape, memory = (tokens, self.experts.hidden), self._memory
        if is_tensor(owner_of(like)):
            return memory.result_for(like, shape, self.experts.dtype)
        with memory.streams.scope(()):
            return memory.allocate(shape, self.experts.dtype)

    def free(self) -> None:
        """Collective, unless the group has ended, and let go of them."""
        if self._communicator.usable:
            self._communicator.free(self._bytes)

    def _contents(self, dispatch: Call) -> Operands:
        """In the order in which they lie. Where the rows are not sorted, results are the outbox."""
        assert isinstance(dispatch.spec, ExpertDispatch)
        outbox = {"outbox": self.experts.outbox} if self.experts.is_sorted else {}
        return outbox | {"results": self.experts.results} | dispatch.spec.buffers

    def _view(self, start: int, info: ArrayInfo, *, as_tensor: bool) -> Any:
        raw = self._bytes[start : start + info.nbytes]
        if not as_tensor:
            return self._memory.view_as(raw, *info)
        torch = sys.modules["torch"]
        # No stream has to wait for another, which a capture would not allow.
        capsule = raw.__dlpack__(stream=-1 if self._memory.is_device else None)
        with torch.inference_mode(False):  # it outlives the mode of this call
            return torch.from_dlpack(capsule).view(getattr(torch, info.dtype.name)).view(info.shape)


def _room(info: ArrayInfo) -> int:
    return info.nbytes + -info.nbytes % _ALIGNMENT
