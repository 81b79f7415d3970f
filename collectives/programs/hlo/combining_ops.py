"""Readers of the HLO ops that apply a function of scalars to arrays: map, reduce and sort."""

import re
from collections.abc import Sequence
from typing import Any

from collectives.programs.array_type import S32, ArrayType
from collectives.programs.hlo.local_ops import compare, total_order_key
from collectives.programs.hlo.syntax import Statement
from collectives.programs.ir import (
    Computation,
    Instruction,
    cut,
    fill,
    parameter,
)
from collectives.programs.shape_rules import OPERATORS, combiner_for
from collectives_runtime.errors import ArgumentError


def combiner_of(function: Computation) -> str | Computation:
    """The opcode, if the function is one plain operator on its two parameters."""
    root, *others = function.results
    if others or root.opcode not in OPERATORS or set(root.operands) != set(function.parameters):
        return function
    return combiner_for(root.opcode, root.dtype)


def apply_to_arrays(function: Computation, arrays: Sequence[Instruction]) -> list[Instruction]:
    """The ops of a function of scalars, on whole arrays."""
    takes = tuple(ArrayType(x.dtype, ()) for x in arrays)
    if function.parameter_types != takes or len({x.shape for x in arrays}) != 1:
        raise ArgumentError("to_apply must take a scalar of each operand, and those one shape")
    values = dict(zip(function.parameters, arrays, strict=True))
    for x in function.instructions:
        if x.opcode == "constant":
            values[x] = fill(x.copied({}), arrays[0].shape)
        elif x.opcode != "parameter":
            values[x] = x.changed(values[operand] for operand in x.operands)
    return [values[x] for x in function.results]


def read_map(_: Statement, arrays: list[Instruction], function: Computation) -> list[Instruction]:
    return apply_to_arrays(function, arrays)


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
    fields = re.findall(r"\b(\w++)\s*+=\s*+([\w\-]++)", statement.attributes.get("window", ""))
    window = {key: value.split("x") for key, value in fields}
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
    last = len(x.shape) - 1
    k = statement.shape.leaves[0].shape[-1] if statement.has_shape else statement.integer("k")
    scalars = [parameter(ArrayType(dtype, ())) for dtype in (x.dtype, x.dtype, S32, S32)]
    direction = "GT" if statement.flag("largest", default=True) else "LT"
    before = compare(total_order_key(scalars[0]), direction, total_order_key(scalars[1]))
    arrays = [x, Instruction("iota", dtype=S32, shape=x.shape, dimension=last)]
    attributes: dict[str, Any] = {"dimension": last, "comparator": Computation(scalars, [before])}
    return [cut(Instruction("sort", arrays, index=i, **attributes), last, 0, k) for i in (0, 1)]
