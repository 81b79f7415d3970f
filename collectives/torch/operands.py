"""Tensors and operators as torch.distributed passes them, in the form that our calls take."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed import ReduceOp

from collectives_runtime.errors import ArgumentError

Tensors = list[torch.Tensor]

#: By their values. That is also the hash of a ReduceOp, which takes far less time to ask for.
_OPERATORS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}
_AVERAGED_INTEGERS = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32),
}


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements, copied only if they have gaps.

    As on other back ends, ranks may differ in shape, and autograd learns nothing of a call."""
    if type(tensor) is not torch.Tensor and hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()  # the result of a functional collective
    if tensor.layout is not torch.strided:
        raise ArgumentError(
            'the "collectives" back end takes sparse tensors only in a sum on CPUs; call '
            "to_dense(), or give an embedding sparse=False"
        )
    return tensor.data if tensor.dim() == 1 else tensor.data.reshape(-1)


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    _check_alike(tensors)
    return torch.cat([flat(tensor) for tensor in tensors])


class LastSteps(list[Callable[[], object]]):
    """What remains to be done once a call has finished."""

    def target(self, tensor: torch.Tensor) -> torch.Tensor:
        """Like `flat`, for a tensor that the call writes."""
        elements = flat(tensor)
        if tensor.dim() > 1 and elements.data_ptr() != tensor.data_ptr():
            self.append(partial(_spread, elements, [tensor]))
        return elements

    def flattened(self, x: Any, out: Any) -> tuple[Any, Any]:
        """A call's two sides, each of which is a tensor, a list or None."""
        target = _each(self.target, out)
        return target if x is out else _each(flat, x), target

    def joined_target(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        _check_alike(tensors)
        elements = flat(tensors[0]).new_empty(sum(sizes_of(tensors)))
        self.append(partial(_spread, elements, tensors))
        return elements

    def as_sum(
        self, op: ReduceOp, inputs: Tensors, outputs: Tensors, size: int
    ) -> tuple[Tensors, Tensors, int]:
        """For an operator that we lack: what to add, where, and the terms for each element."""
        xs, kind = list(map(flat, inputs)), op.op
        if kind not in (ReduceOp.PREMUL_SUM, ReduceOp.AVG):
            raise ArgumentError(f"{kind} is not an operator; use one of ReduceOp's")
        if all(map(_is_inexact, xs)):
            return [(x * op.__getstate__()[1]).to(x.dtype) for x in xs], outputs, 1
        if kind != ReduceOp.AVG or any(x.dtype not in _AVERAGED_INTEGERS for x in xs):
            found = " and ".join(sorted({str(x.dtype) for x in xs}))
            raise ArgumentError(f"{kind.name} does not take {found}; convert to a float type")
        # As on NCCL it is truncated, but the sum cannot wrap: it is of quotients and remainders.
        sums = []
        for x, out in zip(xs, map(self.target, outputs), strict=False):
            _check_alike([x, out])
            sums.append(out.new_empty((len(out), 2), dtype=torch.int64))
            self.insert(0, partial(_finish_average, sums[-1], out, size))
        return [torch.stack([x.long() // size, x.long() % size], dim=1) for x in xs], sums, 2


def operator_of(options: Any, inputs: Tensors) -> str | None:
    """Our name for it, if we have it for these."""
    name = _OPERATORS.get(hash(options.reduceOp))
    return None if name == "avg" and not all(map(_is_inexact, inputs)) else name


def _each(convert: Callable[[torch.Tensor], torch.Tensor], side: Any) -> Any:
    if isinstance(side, torch.Tensor):
        return convert(side)
    return side and list(map(convert, side))


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def sizes_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def counts_of(tensors: Sequence[torch.Tensor]) -> list[int] | None:
    """None if they are all equal."""
    sizes = sizes_of(tensors)
    return sizes if len(set(sizes)) > 1 else None


def check_sizes(name: str, pieces: Sequence[torch.Tensor], like: torch.Tensor) -> None:
    if set(sizes_of(pieces)) - {like.numel()}:
        raise ArgumentError(
            f"{name} needs tensors of {like.numel()} elements each, not {sizes_of(pieces)}"
        )


def _check_alike(tensors: Sequence[torch.Tensor]) -> None:
    if len(kinds := {(tensor.dtype, tensor.device) for tensor in tensors}) != 1:
        found = " and ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds)) or "nothing"
        raise ArgumentError(f"the list holds {found}; pass tensors of one type on one device")


def _use_on_this_stream(temporary: torch.Tensor) -> None:
    if temporary.is_cuda:
        temporary.record_stream(torch.cuda.current_stream(temporary.device))


def _finish_average(sums: torch.Tensor, out: torch.Tensor, size: int) -> None:
    _use_on_this_stream(sums)
    quotients, remainders = sums.unbind(dim=1)
    floor = quotients + remainders // size
    # `data` may be written in a thread that is not in the caller's inference mode.
    out.data.copy_(floor + ((floor < 0) & (remainders % size != 0)))


def _spread(elements: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    _use_on_this_stream(elements)
    for tensor, piece in zip(tensors, elements.split(sizes_of(tensors)), strict=True):
        tensor.data.copy_(piece.view(tensor.shape))
