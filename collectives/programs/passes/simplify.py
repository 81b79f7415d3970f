"""Constant folding, shared subexpressions, and ops that do nothing. Dead code goes by itself."""

from collections.abc import Hashable, Mapping
from functools import partial
from itertools import chain

import numpy as np

from collectives.programs.ir import (
    COLLECTIVES,
    Computation,
    Instruction,
    constant,
    everywhere,
    regions,
    reshape,
    rewrite,
    transpose,
)
from collectives.programs.local_ops import LOCAL, evaluate
from collectives.programs.passes.known_values import Ranks, sink_known_operands
from collectives_runtime.ops.offset_map import clamp_start

# Larger values are cheaper to compute in a fused kernel than to store.
MAX_FOLDED_ELEMENTS = 1024


def simplify_program(entry: Computation, ranks: Ranks) -> Computation:
    """With its loops and branches, which learn what is known of their operands."""
    tidy = partial(simplify, ranks=ranks.total)
    entry = everywhere(entry, tidy)
    informed = sink_known_operands(entry, ranks)
    return entry if informed is entry else everywhere(informed, tidy)


def simplify(computation: Computation, ranks: int) -> Computation:
    seen: dict[Hashable, Instruction] = {}
    effects = set(computation.effects)

    def simplest(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction:
        x = new[old]
        if old in effects:
            return x
        while simpler := _fold(x) or _simplify_movement(x) or _simplify_other(x, ranks):
            x = simpler
        return x if x.opcode == "parameter" else seen.setdefault(_identity(x), x)

    return rewrite(computation, simplest)


def _identity(x: Instruction) -> Hashable:
    if x.opcode == "constant":
        value = x.attributes["value"]
        return x.type, value.tobytes() if x.type.size <= MAX_FOLDED_ELEMENTS else id(value)
    return x.opcode, x.operands, *(item for item in x.attributes.items() if item[0] != "tuple_id")


def _fold(x: Instruction) -> Instruction | None:
    if x.opcode not in LOCAL or any(operand.opcode != "constant" for operand in x.operands):
        return None
    if x.type.size > (1 if x.opcode in ("broadcast", "iota") else MAX_FOLDED_ELEMENTS):
        return None
    return constant(evaluate(np, x, [operand.attributes["value"] for operand in x.operands]))


def _simplify_movement(x: Instruction) -> Instruction | None:
    if not x.operands:
        return None
    source, given = x.operands[0], x.attributes
    match x.opcode:
        case "reshape" | "slice" | "dynamic-slice" | "broadcast" if x.type == source.type:
            return source
        case "reshape" if source.opcode == "reshape":
            return reshape(source.operands[0], x.shape)
        case "broadcast" if x.type.size == source.type.size:
            return reshape(source, x.shape)
        case "transpose" if source.opcode == "transpose":
            first = source.attributes["dimensions"]
            return transpose(source.operands[0], [first[d] for d in given["dimensions"]])
        case "transpose":
            moved = [d for d in given["dimensions"] if source.shape[d] != 1]
            return reshape(source, x.shape) if moved == sorted(moved) else None
        case "dynamic-slice":
            return _static_slice(x)
        case "dynamic-update-slice" if x.operands[1].type == x.type:
            return x.operands[1]
        case "concatenate":
            return source if len(x.operands) == 1 else _reassembled(x)
        case "pad" if not any(map(any, given["padding"])):
            return source
    return None


def _static_slice(x: Instruction) -> Instruction | None:
    source, *starts = x.operands
    ranges = []
    for start, extent, size in zip(starts, source.shape, x.shape, strict=True):
        if size != extent and start.opcode != "constant":
            return None
        first = clamp_start(int(start.attributes.get("value", 0)), extent, size)
        ranges.append(range(first, first + size))
    return Instruction("slice", [source], x.name, ranges=tuple(ranges))


def _reassembled(x: Instruction) -> Instruction | None:
    """The array of which a concatenation joins all the pieces, in order."""
    axis, start = x.attributes["dimension"], 0
    for piece in x.operands:
        if piece.opcode != "slice" or piece.operands != x.operands[0].operands:
            return None
        if piece.attributes["ranges"][axis] != range(start, start + piece.shape[axis]):
            return None
        start += piece.shape[axis]
    (whole,) = x.operands[0].operands
    return whole if whole.type == x.type else None


def _simplify_other(x: Instruction, ranks: int) -> Instruction | None:
    given = x.attributes
    if x.opcode in COLLECTIVES - {"piecewise-transfer", "ragged-all-to-all"}:
        parties = given["pairs"] if "pairs" in given else given["groups"]
        alone = len(parties) == ranks and all(len(set(party)) == 1 for party in parties)
        return x.operands[0] if alone else None
    match x.opcode:
        case "convert" | "bitcast-convert" if x.dtype == x.operands[0].dtype:
            return x.operands[0]
        case "async-done" if x.operands[0].opcode not in COLLECTIVES:
            return x.operands[0]
        case "reduce-window":
            return _tiled_reduce(x)
        case "get-tuple-element" if x.operands[0].opcode == "while":
            loop, index = x.operands[0], given["index"]
            body = regions(loop)[1]
            return loop.operands[index] if body.results[index] is body.parameters[index] else None
    return None


def _tiled_reduce(x: Instruction) -> Instruction | None:
    """Windows that tile the operand exactly are a reshape and a reduce, which fusion knows."""
    given, source = x.attributes, x.operands[0]
    sizes = given["sizes"]
    covered = tuple(count * size for count, size in zip(x.shape, sizes, strict=True))
    tiles = sizes == given["strides"] and set(given["dilations"]) <= {1} and covered == source.shape
    if not tiles or len(x.operands) != 2:
        return None
    split = reshape(source, list(chain(*zip(x.shape, sizes, strict=True))))
    inner = tuple(range(1, len(split.shape), 2))
    operands = [split, x.operands[1]]
    return Instruction("reduce", operands, x.name, dimensions=inner, combiner=given["combiner"])
