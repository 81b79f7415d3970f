"""How a tile flows from an instruction to its operands."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from collectives.programs.fusion.indices import (
    Axis,
    Coordinates,
    Guard,
    Index,
    Start,
    ravel,
    unravel,
)
from collectives.programs.ir import Instruction
from collectives.programs.shape_rules import without


class Read(NamedTuple):
    """An instruction's elements at `coordinates`, wherever all the guards hold."""

    instruction: Instruction
    coordinates: Coordinates
    guards: tuple[Guard, ...] = ()


class ProductShape(NamedTuple):
    """A dot, seen as `batch` products of an m x k and a k x n matrix."""

    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(dot: Instruction) -> "ProductShape":
        (lhs, rhs), given = dot.operands, dot.attributes
        return ProductShape(
            math.prod(lhs.shape[d] for d in given["lhs_batch"]),
            math.prod(without(lhs.shape, given["lhs_batch"] + given["lhs_contracting"])),
            math.prod(without(rhs.shape, given["rhs_batch"] + given["rhs_contracting"])),
            math.prod(lhs.shape[d] for d in given["lhs_contracting"]),
        )


def summed_axis(
    instruction: Instruction, taken: frozenset[Axis], preferred: Sequence[Axis] = ()
) -> Axis:
    """The axis that a reduce or a dot runs along; all its dimensions are flattened into it.

    Reusing one of the root's axes lets a softmax find the row that it reduces already loaded.
    """
    if instruction.opcode == "dot":
        extent = ProductShape.of(instruction).k
    else:
        extent = instruction.operands[0].type.size // instruction.type.size
    fresh = (Axis(f"k{number}", extent) for number in itertools.count())
    candidates = itertools.chain(preferred, fresh)
    return next(axis for axis in candidates if axis.extent == extent and axis not in taken)


def summed_reads(instruction: Instruction, at: Coordinates, along: Axis) -> list[Read]:
    """What a reduce or a dot reads of each operand, to give its elements `at`."""
    given = instruction.attributes
    if instruction.opcode == "reduce":
        operand, initial = instruction.operands
        return [_interleaved(operand, {}, at, given["dimensions"], along), Read(initial, ())]
    lhs, rhs = instruction.operands
    batch_rank, lhs_end = len(given["lhs_batch"]), len(lhs.shape) - len(given["lhs_contracting"])
    sides = (("lhs", lhs, at[batch_rank:lhs_end]), ("rhs", rhs, at[lhs_end:]))
    return [
        _interleaved(
            operand,
            dict(zip(given[f"{side}_batch"], at[:batch_rank], strict=True)),
            free,
            given[f"{side}_contracting"],
            along,
        )
        for side, operand, free in sides
    ]


def operand_reads(instruction: Instruction, at: Coordinates) -> list[Read]:
    """What any other instruction reads of each operand, to give its elements `at`."""
    operands, given = instruction.operands, instruction.attributes
    match instruction.opcode:
        case "broadcast":
            source = tuple(at[d] for d in given["dimensions"])
        case "transpose":
            source = tuple(at[given["dimensions"].index(d)] for d in range(len(at)))
        case "reshape":
            source = unravel(ravel(at, instruction.shape), operands[0].shape)
        case "slice":
            source = tuple(i * r.step + r.start for i, r in zip(at, given["ranges"], strict=True))
        case "reverse":
            source = tuple(
                i * -1 + (instruction.shape[d] - 1) if d in given["dimensions"] else i
                for d, i in enumerate(at)
            )
        case "dynamic-slice":
            return _dynamic_slice_reads(instruction, at)
        case "concatenate":
            return _concatenate_reads(instruction, at)
        case "pad":
            return _pad_reads(instruction, at)
        case _:
            return [Read(operand, at) for operand in operands]
    return [Read(operands[0], source)]


def _interleaved(
    operand: Instruction,
    batch: dict[int, Index],
    free: Coordinates,
    summed: Sequence[int],
    along: Axis,
) -> Read:
    positions = unravel(Index.of(along), [operand.shape[d] for d in summed])
    placed, rest = batch | dict(zip(summed, positions, strict=True)), iter(free)
    rank = len(operand.shape)
    return Read(operand, tuple(placed[d] if d in placed else next(rest) for d in range(rank)))


def _dynamic_slice_reads(instruction: Instruction, at: Coordinates) -> list[Read]:
    operand, *starts = instruction.operands
    dimensions = zip(at, starts, operand.shape, instruction.shape, strict=True)
    source = tuple(i + Index.of(Start(start, n - size + 1)) for i, start, n, size in dimensions)
    return [Read(operand, source), *(Read(start, ()) for start in starts)]


def _concatenate_reads(instruction: Instruction, at: Coordinates) -> list[Read]:
    d = instruction.attributes["dimension"]
    reads, index = [], at[d]
    for piece in instruction.operands:
        reads.append(Read(piece, (*at[:d], index, *at[d + 1 :]), (Guard(index, piece.shape[d]),)))
        index = index + -piece.shape[d]
    return reads


def _pad_reads(instruction: Instruction, at: Coordinates) -> list[Read]:
    operand, filler = instruction.operands
    source, guards = [], []
    dimensions = zip(at, operand.shape, instruction.attributes["padding"], strict=True)
    for index, length, (low, _, interior) in dimensions:
        position, gap = divmod(index + -low, interior + 1)
        source.append(position)
        guards += [Guard(position, length), Guard(gap, 1)]
    return [Read(operand, tuple(source), tuple(guards)), Read(filler, ())]
