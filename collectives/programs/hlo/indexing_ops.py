"""Readers of the HLO ops that combine, pick or reorder elements: reduce, gather, scatter, sort."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from collectives.programs.array_type import PRED, S32, ArrayType
from collectives.programs.hlo.local_ops import compare, full_like, total_order_key
from collectives.programs.hlo.syntax import Statement
from collectives.programs.ir import (
    Computation,
    Instruction,
    constant,
    cut,
    fill,
    parameter,
    reshape,
)
from collectives.programs.shape_rules import OPERATORS, without
from collectives_runtime.errors import ArgumentError

_ON_BOOL = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def combiner_of(function: Computation) -> str | Computation:
    """The opcode, if the function is one plain operator on its two parameters."""
    root, *others = function.results
    if others or root.opcode not in OPERATORS or set(root.operands) != set(function.parameters):
        return function
    return _ON_BOOL.get(root.opcode, root.opcode) if root.dtype == PRED else root.opcode


def _each_result(
    statement: Statement, operands: Sequence[Instruction], count: int, **attributes: object
) -> list[Instruction]:
    """An op of several results becomes one op for each, so that unused ones cost nothing."""
    return [
        Instruction(statement.opcode, operands, statement.name, index=index, **attributes)
        for index in range(count)
    ]


def read_reduce(
    statement: Statement, operands: list[Instruction], function: Computation
) -> list[Instruction]:
    dimensions, combiner = tuple(sorted(statement.integers("dimensions"))), combiner_of(function)
    count = len(operands) // 2
    return _each_result(statement, operands, count, dimensions=dimensions, combiner=combiner)


def read_reduce_window(
    statement: Statement, operands: list[Instruction], function: Computation
) -> list[Instruction]:
    count, rank = len(operands) // 2, len(operands[0].shape)
    fields = statement.attributes.get("window", "").strip("{}").split()
    window = {key: value.split("x") for key, value in (field.split("=") for field in fields)}
    sizes, strides, spread, dilations = (
        tuple(map(int, window.get(key, "1" * rank)))
        for key in ("size", "stride", "lhs_dilate", "rhs_dilate")
    )
    edges = zip(window.get("pad", ["0_0"] * rank), spread, strict=True)
    padding = tuple((*map(int, edge.split("_")), step - 1) for edge, step in edges)
    arrays, initial = operands[:count], operands[count:]
    if any(map(any, padding)):
        pairs = zip(arrays, initial, strict=True)
        arrays = [Instruction("pad", pair, padding=padding) for pair in pairs]
    geometry = {"sizes": sizes, "strides": strides, "dilations": dilations}
    return _each_result(
        statement, arrays + initial, count, combiner=combiner_of(function), **geometry
    )


def read_sort(
    statement: Statement, arrays: list[Instruction], comparator: Computation
) -> list[Instruction]:
    dimension = statement.integer("dimensions")
    return _each_result(statement, arrays, len(arrays), dimension=dimension, comparator=comparator)


def read_top_k(statement: Statement, x: Instruction) -> list[Instruction]:
    last, k = len(x.shape) - 1, statement.shape.leaves[0].shape[-1]
    scalars = [parameter(ArrayType(dtype, ())) for dtype in (x.dtype, x.dtype, S32, S32)]
    direction = "LT" if statement.attributes.get("largest") == "false" else "GT"
    before = compare(total_order_key(scalars[0]), direction, total_order_key(scalars[1]))
    arrays = [x, Instruction("iota", dtype=S32, shape=x.shape, dimension=last)]
    attributes: dict[str, Any] = {"dimension": last, "comparator": Computation(scalars, [before])}
    return [cut(Instruction("sort", arrays, index=i, **attributes), last, 0, k) for i in (0, 1)]


class _Addressing:
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand.

    That array's dimensions are `window_dims`, which run along the operand, and the rest, which
    run along the indices.
    """

    def __init__(
        self, statement: Statement, keys: Sequence[str], x: Instruction, shape: tuple[int, ...]
    ) -> None:
        self.x, self.shape = x, shape
        self.window_dims, collapsed, self.indexed, self.x_batch, self.indices_batch = (
            statement.integers(key, "") for key in keys
        )
        self.vector_dim = statement.integer("index_vector_dim")
        along = without(range(len(x.shape)), collapsed + self.x_batch)
        self.window_dim_of = dict(zip(along, self.window_dims, strict=True))
        self.dtype = S32 if x.type.size < 2**31 else np.dtype(np.int64)

    def positions(self, indices: Instruction) -> tuple[Instruction, Instruction]:
        """Flat positions with each window clamped, and whether it lay inside to begin with."""
        if self.vector_dim == len(indices.shape):
            indices = reshape(indices, (*indices.shape, 1))
        index_dims = without(range(len(indices.shape)), [self.vector_dim])
        batch_dims = without(range(len(self.shape)), self.window_dims)
        ramp_dim_of = dict(self.window_dim_of)
        for axis, index_dim in zip(self.x_batch, self.indices_batch, strict=True):
            ramp_dim_of[axis] = batch_dims[index_dims.index(index_dim)]
        total = fill(constant(0, self.dtype), self.shape)
        inside = fill(constant(True), self.shape)

        def add(steps: Instruction, axis: int) -> Instruction:
            stride = full_like(steps, math.prod(self.x.shape[axis + 1 :]))
            return Instruction("add", [total, Instruction("multiply", [steps, stride])])

        for axis, dim in ramp_dim_of.items():
            total = add(
                Instruction("iota", dtype=self.dtype, shape=self.shape, dimension=dim), axis
            )
        for component, axis in enumerate(self.indexed):
            start = cut(indices, self.vector_dim, component, component + 1)
            start = reshape(start, without(start.shape, [self.vector_dim]))
            start = Instruction("broadcast", [start], shape=self.shape, dimensions=batch_dims)
            size = self.shape[self.window_dim_of[axis]] if axis in self.window_dim_of else 1
            if size > self.x.shape[axis]:
                raise ArgumentError(
                    f"a window of {size} does not fit dimension {axis} of the operand"
                )
            last = min(self.x.shape[axis] - size, np.iinfo(start.dtype).max)
            clamped = Instruction("clamp", [full_like(start, 0), start, full_like(start, last)])
            inside = Instruction("and", [inside, compare(clamped, "EQ", start)])
            total = add(Instruction("convert", [clamped], dtype=self.dtype), axis)
        return total, inside


_GATHER_KEYS = ("offset_dims", "collapsed_slice_dims", "start_index_map")
_SCATTER_KEYS = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")


def _flat(x: Instruction) -> Instruction:
    return reshape(x, [x.type.size])


def read_gather(statement: Statement, x: Instruction, indices: Instruction) -> Instruction:
    keys = (*_GATHER_KEYS, "operand_batching_dims", "start_indices_batching_dims")
    addressing = _Addressing(statement, keys, x, statement.shape.leaves[0].shape)
    return Instruction("take", [_flat(x), addressing.positions(indices)[0]], statement.name)


def read_scatter(
    statement: Statement, operands: list[Instruction], function: Computation
) -> list[Instruction]:
    combiner = "" if function.results == function.parameters[1:] else combiner_of(function)
    if len(operands) != 3 or not isinstance(combiner, str):
        raise ArgumentError(f"scatter can only set one array, or apply one of {list(OPERATORS)}")
    x, indices, updates = operands
    keys = (*_SCATTER_KEYS, "input_batching_dims", "scatter_indices_batching_dims")
    positions, inside = _Addressing(statement, keys, x, updates.shape).positions(indices)
    positions = Instruction("select", [inside, positions, full_like(positions, -1)])
    flat = map(_flat, (x, positions, updates))
    return [reshape(Instruction("put", flat, statement.name, combiner=combiner), x.shape)]
