"""Readers of HLO's collectives. Their groups become lists of flattened ids."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from collectives.programs.array_type import F32
from collectives.programs.hlo.combining_ops import apply_to_arrays, combiner_of
from collectives.programs.hlo.participants import read_groups, read_pairs
from collectives.programs.hlo.syntax import Module, Statement
from collectives.programs.ir import COLLECTIVES, Computation, Instruction, cast, cut, reshape
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import REDUCIBLE
from collectives_runtime.ops.replica_groups import Groups

OPCODES = COLLECTIVES - {"piecewise-transfer", "all-reduce-fusion"}
REDUCING = {"all-reduce", "reduce-scatter"}


def read_collective(
    module: Module,
    statement: Statement,
    operands: Sequence[Instruction],
    function: Computation | None,
    tuple_id: int,
) -> list[Instruction]:
    """A tuple becomes one collective for each array, so that each can be rewritten or dropped.
    Those that remain find each other by `tuple_id`."""
    opcode, name = statement.opcode, statement.name
    if opcode == "collective-permute":
        if "slice_sizes" in statement.attributes:
            raise ArgumentError("in-place collective-permute is not supported; permute a slice")
        pairs = read_pairs(module, statement)
        return _packed(operands, lambda x: Instruction(opcode, [x], name, pairs=pairs))
    arrays = [x for x in operands if x.shape]
    if "dimensions" in statement.attributes and 0 < len(arrays) < len(operands):
        # A scalar has no axis to cut. PyTorch/XLA passes one through to order its collectives.
        moved = iter(read_collective(module, statement, arrays, function, tuple_id))
        return [next(moved) if x.shape else x for x in operands]
    groups = read_groups(module, statement)
    if "dimensions" in statement.attributes and not arrays:
        raise ArgumentError("a scalar has no dimension to cut or join; reshape it to [1] first")
    if opcode == "all-to-all":
        return _all_to_all(statement, operands, groups)
    if opcode == "ragged-all-to-all":
        return [Instruction(opcode, operands, name, groups=groups)]
    attributes: dict[str, Any] = {"groups": groups}
    if opcode in ("all-gather", "reduce-scatter"):
        attributes["dimension"] = statement.integer("dimensions")
    if function is not None:
        attributes["combiner"] = combiner_of(function)
        if attributes["combiner"] is function:
            return [_reduce_locally(statement, x, groups, function) for x in operands]
    if len(operands) > 1:
        attributes["tuple_id"] = tuple_id
    # The runtime reduces two float8 formats in float32, and rounds once. So do we, for the others.
    wide = [x if function is None or x.dtype in REDUCIBLE else cast(x, F32) for x in operands]
    results = [Instruction(opcode, [x], name, **attributes) for x in wide]
    return [cast(y, x.dtype) for x, y in zip(operands, results, strict=True)]


def _packed(
    operands: Sequence[Instruction], move: Callable[[Instruction], Instruction]
) -> list[Instruction]:
    """The runtime permutes no lists, so the arrays of each type travel end to end."""
    moved = {}
    for dtype in dict.fromkeys(x.dtype for x in operands):
        arrays = [x for x in dict.fromkeys(operands) if x.dtype == dtype]
        if len(arrays) == 1:
            moved[arrays[0]] = move(arrays[0])
            continue
        flat = [reshape(x, [x.type.size]) for x in arrays]
        whole = move(Instruction("concatenate", flat, dimension=0))
        ends = pairwise(accumulate((x.type.size for x in arrays), initial=0))
        for x, (start, stop) in zip(arrays, ends, strict=True):
            moved[x] = reshape(cut(whole, 0, start, stop), x.shape)
    return [moved[x] for x in operands]


def _reduce_locally(
    statement: Statement, x: Instruction, groups: Groups, function: Computation
) -> Instruction:
    """The runtime knows only plain operators, so move the data and apply any other here."""
    if statement.opcode == "all-reduce":
        row, axis = reshape(x, (1, *x.shape)), 0
        moved = Instruction("all-gather", [row], statement.name, groups=groups, dimension=axis)
    else:
        axis = statement.integer("dimensions")
        moved = _exchange(statement, x, groups, axis)
    total, *others = _pieces(moved, axis, len(groups[0]))
    for other in others:
        (total,) = apply_to_arrays(function, [total, other])
    return reshape(total, x.shape) if moved.opcode == "all-gather" else total


def _exchange(statement: Statement, x: Instruction, groups: Groups, axis: int) -> Instruction:
    return Instruction("all-to-all", [x], statement.name, groups=groups, split=axis, concat=axis)


def _pieces(x: Instruction, axis: int, count: int) -> list[Instruction]:
    length = x.shape[axis] // count
    return [cut(x, axis, i * length, (i + 1) * length) for i in range(count)]


def _all_to_all(
    statement: Statement, operands: Sequence[Instruction], groups: Groups
) -> list[Instruction]:
    if "dimensions" in statement.attributes:
        return [_exchange(statement, x, groups, statement.integer("dimensions")) for x in operands]
    if len(operands) != len(groups[0]) or len({x.type for x in operands}) != 1:
        raise ArgumentError(f"it needs {len(groups[0])} operands of one type, one for each member")
    shape = operands[0].shape
    joined = Instruction("concatenate", [reshape(x, shape or (1,)) for x in operands], dimension=0)
    received = _exchange(statement, joined, groups, 0)
    return [reshape(piece, shape) for piece in _pieces(received, 0, len(operands))]
