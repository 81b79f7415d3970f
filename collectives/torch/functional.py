"""The calls that autograd and torch.compile see. Dynamo traces all that is in this file."""

import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from collectives.api.group import Counts, Group
from collectives_runtime.arguments import as_int, as_tuple
from collectives_runtime.errors import ArgumentError

from . import named_groups
from .operators import operators

AnyGroup: TypeAlias = Group | dist.ProcessGroup | None


def all_reduce(
    x: Tensor, group: AnyGroup = None, *, op: str = "sum", algorithm: str = "auto"
) -> Tensor:
    """`Group.all_reduce`, whose backward is an all-reduce."""
    group = _group_for(x, group)
    return operators.all_reduce(x, *_common(group, algorithm), _checked_operator(x, op))


def all_reduce_rms_norm(
    x: Tensor,
    group: AnyGroup = None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    algorithm: str = "auto",
) -> tuple[Tensor, Tensor]:
    """`Group.all_reduce_rms_norm`, whose backward is the norm's and then an all-reduce."""
    for name, operand in ("residual", residual), ("weight", weight):
        if not isinstance(operand, Tensor):
            raise ArgumentError(
                f"{name} is a {type(operand).__name__}; pass a tensor, in the order "
                "all_reduce_rms_norm(x, group, residual, weight)"
            )
        check_tensor(operand, name)
        # One meta tensor among real ones would make PyTorch skip the call.
        if isinstance(x, Tensor) and operand.device != x.device:
            raise ArgumentError(f"{name} is on {operand.device}; move it to x's {x.device}")
    group = _group_for(x, group)
    options = residual, weight, _float(eps, "eps")
    return operators.all_reduce_rms_norm(x, *_common(group, algorithm), *options)


def all_gather(
    x: Tensor,
    group: AnyGroup = None,
    *,
    axis: int = 0,
    counts: Counts = None,
    algorithm: str = "auto",
) -> Tensor:
    """`Group.all_gather`, whose backward is a reduce-scatter."""
    group = _group_for(x, group)
    options = _int(axis, "axis"), _counts(counts, "counts", group)
    return operators.all_gather(x, *_common(group, algorithm), *options)


def reduce_scatter(
    x: Tensor,
    group: AnyGroup = None,
    *,
    op: str = "sum",
    axis: int = 0,
    counts: Counts = None,
    algorithm: str = "auto",
) -> Tensor:
    """`Group.reduce_scatter`, whose backward is an all-gather."""
    group = _group_for(x, group)
    counts = _counts(counts, "counts", group)
    own = counts[group.rank] if counts else 0
    options = _checked_operator(x, op), _int(axis, "axis"), counts, own
    return operators.reduce_scatter(x, *_common(group, algorithm), *options)


def all_to_all(
    x: Tensor,
    group: AnyGroup = None,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    send_counts: Counts = None,
    recv_counts: Counts = None,
    algorithm: str = "auto",
) -> Tensor:
    """`Group.all_to_all`, whose backward sends each piece back."""
    group = _group_for(x, group)
    axes = _int(split_axis, "split_axis"), _int(concat_axis, "concat_axis")
    sent = _counts(send_counts, "send_counts", group)
    due = _counts(recv_counts, "recv_counts", group)
    if sent and not due:  # a call of its own, because the backward needs them too
        due = all_to_all(torch.tensor(sent, device=x.device), group).tolist()
    return operators.all_to_all(x, *_common(group, algorithm), *axes, sent, due)


def permute(
    x: Tensor,
    group: AnyGroup = None,
    pairs: Sequence[Sequence[int]] | None = None,
    *,
    algorithm: str = "auto",
) -> Tensor:
    """`Group.permute`, whose backward goes from each target to its source."""
    group = _group_for(x, group)
    sources, targets = [], []
    for given in _listed(pairs, "pairs"):
        pair = _ints(given, "pairs")
        if len(pair) != 2:
            raise ArgumentError(f"pairs holds {pair}; write each pair as (source, target)")
        sources.append(pair[0])
        targets.append(pair[1])
    return operators.permute(x, *_common(group, algorithm), sources, targets)


def all_gather_slice(
    x: Tensor,
    group: AnyGroup = None,
    offsets: Sequence[int] | None = None,
    size: int | None = None,
    *,
    axis: int = 0,
    algorithm: str = "auto",
) -> Tensor:
    """`Group.all_gather_slice`, whose backward adds up each entry's gradients on its owner."""
    group = _group_for(x, group)
    options = _ints(offsets, "offsets"), _int(size, "size"), _int(axis, "axis")
    return operators.all_gather_slice(x, *_common(group, algorithm), *options)


def _group_for(x: Tensor, group: AnyGroup) -> Group:
    if not isinstance(x, Tensor):
        raise ArgumentError(
            f"x is a {type(x).__name__}; pass one tensor, or use the group's own call, which has "
            "no gradient"
        )
    check_tensor(x, "x")
    if isinstance(group, Group):
        return group
    if not torch.compiler.is_dynamo_compiling():
        return named_groups.group_on(group, x.is_cuda)
    name = "default" if group is None else group.group_name
    return getattr(named_groups, ("cuda_" if x.is_cuda else "cpu_") + name)


def check_tensor(tensor: Tensor, name: str) -> None:
    if tensor.layout != torch.strided:
        raise ArgumentError(f"{name} is {tensor.layout}; convert it with to_dense()")
    if unpack_dual(tensor).tangent is not None:  # PyTorch would take the result's for zero
        raise ArgumentError(f"{name} has a tangent, but there is no forward mode; use backward")


def _common(group: Group, algorithm: str) -> tuple[Tensor, int, str]:
    return group._number.tensor, group.size, _text(algorithm, "algorithm")


def _checked_operator(x: Tensor, op: str) -> str:
    if _text(op, "op") not in ("sum", "avg") and x.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"op={op!r} has no gradient; use 'sum' or 'avg', or pass x.detach()")
    return op


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {value!r}")
    return value


def _int(value: Any, name: str) -> Any:
    """A symbolic one stays so."""
    is_plain = isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
    return value if is_plain else as_int(value, name)


def _float(value: Any, name: str) -> float:
    is_number: bool = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or abs(value) > sys.float_info.max:
        raise ArgumentError(f"{name} must be a number that a float can hold, not {value!r}")
    return float(value)


def _listed(values: Any, name: str) -> Sequence[Any]:
    return values if isinstance(values, (list, tuple, range)) else as_tuple(values, name)


def _ints(values: Any, name: str) -> list[int]:
    if isinstance(values, Tensor):
        values = values.tolist()
    return [_int(value, name) for value in _listed(values, name)]


def _counts(values: Counts, name: str, group: Group) -> list[int] | None:
    if values is None:
        return None
    counts = _ints(values, name)
    if len(counts) != group.size:
        raise ArgumentError(
            f"{name} has {len(counts)} entries; give one for each of {group.size} ranks"
        )
    return counts
