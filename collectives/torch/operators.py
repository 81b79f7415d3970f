"""Our calls as operators of PyTorch's, each with its results' shapes and its backward.

All take `x`, the group's number, the group's size, and the algorithm, and then their own options.
None takes the rank unless a shape depends on it, so that simulated ranks share compiled code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from collectives.api.for_torch import GroupForTorch
from collectives.api.group import Group
from collectives.api.group_numbers import group_numbered, hold_numbers_in
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import check_axis
from collectives_runtime.ops.offset_map import clamp_start, shard_overlap

Ints = Sequence[int]

_library = torch.library.Library("collectives", "DEF")
operators = torch.ops.collectives


def _number_as_tensor(number: int) -> Tensor:
    """An ordinary tensor on the CPU, whatever mode the group is made in: a backward saves it."""
    with torch.inference_mode(False):
        return torch.from_numpy(np.array([number]))


hold_numbers_in(_number_as_tensor)


class _Backward:
    """What a backward knows of its call."""

    def __init__(self, ctx: Any) -> None:
        self._number, *self.saved = ctx.saved_tensors
        self.size, self._algorithm, self._name = ctx.size, ctx.algorithm, ctx.name_of_call
        self.input_shape = ctx.input_shape

    def call(self, name: str, grad: Tensor, *options: Any) -> Tensor:
        algorithm = self._algorithm if name == self._name else "auto"  # each call has its own
        return getattr(operators, name)(grad, self._number, self.size, algorithm, *options)


class _Linear:
    """A call from one tensor to one, which is known by its `shape` and its `transpose`."""

    results = "Tensor"
    shape: Callable[..., list[int]]
    transpose: Callable[..., Tensor]

    @classmethod
    def fake(cls, x: Tensor, size: int, *options: Any) -> Tensor:
        return x.new_empty(cls.shape(list(x.shape), size, *options))

    @staticmethod
    def to_save(result: Tensor, *options: Any) -> tuple[Tensor, ...]:
        return ()

    @classmethod
    def gradients(cls, backward: _Backward, grad: Tensor, *options: Any) -> tuple[Tensor, ...]:
        return (cls.transpose(backward, grad, *options),)


def _register(kind: Any) -> None:
    """Make `operators.<kind.name>`. `kind.options` is the schema of the last arguments of its
    `run`, `fake` and `to_save`, tensors first. `gradients` takes the options that are no tensors,
    and gives one for `x` and for each that is."""

    def run(x: Tensor, number: Tensor, size: int, algorithm: str, *options: Any) -> Any:
        group = GroupForTorch(numbered(number))
        return kind.run(group, plain(x), algorithm, *options)

    def fake(x: Tensor, number: Tensor, size: int, algorithm: str, *options: Any) -> Any:
        return kind.fake(x, size, *options)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, number, ctx.size, ctx.algorithm, *options = inputs
        ctx.options = [option for option in options if not isinstance(option, Tensor)]
        ctx.name_of_call, ctx.input_shape = kind.name, x.shape
        ctx.save_for_backward(number, *kind.to_save(output, *options))
        if type(number) is Tensor:  # and not a tracer's. The caller may drop the group.
            ctx.group = numbered(number)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        of_x, *of_others = kind.gradients(_Backward(ctx), *grads, *ctx.options)
        return of_x, None, None, None, *of_others, *[None] * len(ctx.options)

    common = "Tensor x, Tensor group, SymInt size, str algorithm"
    define(
        f"{kind.name}({common}, {kind.options}) -> {kind.results}", run, fake, remember, backward
    )


def define(schema: str, run: Any, fake: Any, remember: Any, backward: Any) -> None:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(operators, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_autograd(operator, backward, setup_context=remember, lib=_library)
    # A rank whose graph has no use for a result must still make the call, and in its place.
    _register_effectful_op(operator, _EffectType.ORDERED)


def plain(x: Tensor) -> Tensor:
    return x.detach().contiguous()


def numbered(number: Tensor) -> Any:
    """The group or `moe_all_to_all`."""
    if (group := group_numbered(int(number))) is None:
        raise ArgumentError("the group of this call is gone; keep it until the backward has run")
    return group


def _resized(shape: list[int], axis: int, length: Callable[[int], int]) -> list[int]:
    axis = check_axis(axis, "axis", tuple(shape))
    return [*shape[:axis], length(shape[axis]), *shape[axis + 1 :]]


@_register
class _AllReduce(_Linear):
    name, options = "all_reduce", "str op"

    @staticmethod
    def run(group: Group, x: Tensor, algorithm: str, op: str) -> Tensor:
        return group.all_reduce(x, op=op, algorithm=algorithm)

    @staticmethod
    def shape(shape: list[int], size: int, op: str) -> list[int]:
        return shape

    @staticmethod
    def transpose(backward: _Backward, grad: Tensor, op: str) -> Tensor:
        return backward.call("all_reduce", grad, op)


@_register
class _AllReduceRmsNorm:
    name, options = "all_reduce_rms_norm", "Tensor residual, Tensor weight, float eps"
    results = "(Tensor, Tensor)"

    @staticmethod
    def run(
        group: Group, x: Tensor, algorithm: str, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        operands = x, plain(residual), plain(weight)
        return group.all_reduce_rms_norm(*operands, eps=eps, algorithm=algorithm)

    @staticmethod
    def fake(x: Tensor, size: int, *options: Any) -> tuple[Tensor, Tensor]:
        return x.new_empty(x.shape), x.new_empty(x.shape)

    @staticmethod
    def to_save(
        results: tuple[Tensor, Tensor], residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, ...]:
        return results[1], weight

    @staticmethod
    def gradients(
        backward: _Backward, of_normed: Tensor, of_summed: Tensor, eps: float
    ) -> tuple[Tensor, ...]:
        summed, weight = backward.saved
        wide = torch.promote_types(summed.dtype, torch.float32)
        scale = (summed.to(wide).square().mean(-1, keepdim=True) + eps).rsqrt()
        unit, of_unit = summed * scale, of_normed * weight.to(wide)
        through_norm = scale * (of_unit - unit * (of_unit * unit).mean(-1, keepdim=True))
        of_residual = (of_summed + through_norm).to(summed.dtype)
        of_weight = (of_normed * unit).sum_to_size(weight.shape).to(weight.dtype)
        return backward.call("all_reduce", of_residual, "sum"), of_residual, of_weight


@_register
class _AllGather(_Linear):
    name, options = "all_gather", "int axis, SymInt[]? counts"

    @staticmethod
    def run(group: Group, x: Tensor, algorithm: str, axis: int, counts: Ints | None) -> Tensor:
        return group.all_gather(x, axis=axis, counts=counts, algorithm=algorithm)

    @staticmethod
    def shape(shape: list[int], size: int, axis: int, counts: Ints | None) -> list[int]:
        return _resized(shape, axis, lambda own: sum(counts) if counts else own * size)

    @staticmethod
    def transpose(backward: _Backward, grad: Tensor, axis: int, counts: Ints | None) -> Tensor:
        own = backward.input_shape[axis]
        return backward.call("reduce_scatter", grad, "sum", axis, counts, own)


@_register
class _ReduceScatter(_Linear):
    """`own` is this rank's entry of `counts`, if there are any."""

    name, options = "reduce_scatter", "str op, int axis, SymInt[]? counts, SymInt own"

    @staticmethod
    def run(
        group: Group, x: Tensor, algorithm: str, op: str, axis: int, counts: Ints | None, own: int
    ) -> Tensor:
        return group.reduce_scatter(x, op=op, axis=axis, counts=counts, algorithm=algorithm)

    @staticmethod
    def shape(
        shape: list[int], size: int, op: str, axis: int, counts: Ints | None, own: int
    ) -> list[int]:
        return _resized(shape, axis, lambda whole: own if counts else whole // size)

    @staticmethod
    def transpose(
        backward: _Backward, grad: Tensor, op: str, axis: int, counts: Ints | None, own: int
    ) -> Tensor:
        share = grad / backward.size if op == "avg" else grad
        return backward.call("all_gather", share, axis, counts)


@_register
class _AllToAll(_Linear):
    name, options = "all_to_all", "int split, int concat, SymInt[]? sent, SymInt[]? due"

    @staticmethod
    def run(
        group: Group, x: Tensor, algorithm: str, split: int, concat: int, sent: Any, due: Any
    ) -> Tensor:
        return group.all_to_all(
            x,
            split_axis=split,
            concat_axis=concat,
            send_counts=sent,
            recv_counts=due,
            algorithm=algorithm,
        )

    @staticmethod
    def shape(
        shape: list[int], size: int, split: int, concat: int, sent: Any, due: Any
    ) -> list[int]:
        if due:
            return _resized(shape, 0, lambda _: sum(due))
        piece = _resized(shape, split, lambda whole: whole // size)
        return _resized(piece, concat, lambda own: own * size)

    @staticmethod
    def transpose(
        backward: _Backward, grad: Tensor, split: int, concat: int, sent: Any, due: Any
    ) -> Tensor:
        return backward.call("all_to_all", grad, concat, split, due, sent)


@_register
class _Permute(_Linear):
    name, options = "permute", "SymInt[] sources, SymInt[] targets"

    @staticmethod
    def run(group: Group, x: Tensor, algorithm: str, sources: Ints, targets: Ints) -> Tensor:
        return group.permute(x, list(zip(sources, targets, strict=True)), algorithm=algorithm)

    @staticmethod
    def shape(shape: list[int], size: int, sources: Ints, targets: Ints) -> list[int]:
        return shape

    @staticmethod
    def transpose(backward: _Backward, grad: Tensor, sources: Ints, targets: Ints) -> Tensor:
        return backward.call("permute", grad, targets, sources)


@_register
class _AllGatherSlice(_Linear):
    name, options = "all_gather_slice", "SymInt[] offsets, SymInt length, int axis"

    @staticmethod
    def run(
        group: Group, x: Tensor, algorithm: str, offsets: Ints, length: int, axis: int
    ) -> Tensor:
        return group.all_gather_slice(x, offsets, length, axis=axis, algorithm=algorithm)

    @staticmethod
    def shape(shape: list[int], size: int, offsets: Ints, length: int, axis: int) -> list[int]:
        return _resized(shape, axis, lambda _: length)

    @staticmethod
    def transpose(
        backward: _Backward, grad: Tensor, offsets: Ints, length: int, axis: int
    ) -> Tensor:
        return backward.call("return_slices", grad, offsets, backward.input_shape[axis], axis)


@_register
class _ReturnSlices(_Linear):
    """Adds each entry of each rank's slice to the shard that `all_gather_slice` took it from."""

    name, options = "return_slices", "SymInt[] offsets, SymInt shard, int axis"

    @staticmethod
    def run(
        group: Group, x: Tensor, algorithm: str, offsets: Ints, shard: int, axis: int
    ) -> Tensor:
        length, me = x.shape[axis], group.rank
        starts = [clamp_start(offset, shard * group.size, length) for offset in offsets]

        def overlap(owner: int, reader: int) -> tuple[int, int, int]:
            return shard_overlap(owner, shard, starts[reader], length) or (0, 0, 0)

        sent = [overlap(owner, me)[2] for owner in range(group.size)]
        places, _, due = zip(*(overlap(me, reader) for reader in range(group.size)), strict=True)
        rows = group.all_to_all(x.movedim(axis, 0), send_counts=sent, recv_counts=due)
        total = x.new_zeros(_resized(list(x.shape), axis, lambda _: shard))
        for place, piece in zip(places, rows.split(due), strict=True):
            total.movedim(axis, 0)[place : place + len(piece)].add_(piece)
        return total

    @staticmethod
    def shape(shape: list[int], size: int, offsets: Ints, shard: int, axis: int) -> list[int]:
        return _resized(shape, axis, lambda _: shard)

    @staticmethod
    def transpose(
        backward: _Backward, grad: Tensor, offsets: Ints, shard: int, axis: int
    ) -> Tensor:
        return backward.call("all_gather_slice", grad, offsets, backward.input_shape[axis], axis)
