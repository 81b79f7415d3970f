"""Readers of the HLO ops that move or compute one array."""

import re
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from collectives.programs.array_type import DTYPES, S32
from collectives.programs.hlo.syntax import Shape, Statement
from collectives.programs.ir import Instruction, constant, cut, fill, reshape, transpose
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import kind_of

_RANGE = re.compile(r"\[(-?\d+):(-?\d+)(?::(-?\d+))?\]")


def full_like(x: Instruction, value: float) -> Instruction:
    return fill(constant(value, x.dtype), x.shape)


def compare(a: Instruction, direction: str, b: Instruction) -> Instruction:
    return Instruction("compare", [a, b], direction=direction)


def total_order_key(x: Instruction) -> Instruction:
    """Integers that order as -NaN < -inf < -0 < +0 < inf < NaN."""
    if kind_of(x.dtype) != "f":
        return x
    bits = Instruction("bitcast-convert", [x], dtype=np.dtype(f"i{x.dtype.itemsize}"))
    flipped = Instruction("xor", [bits, full_like(bits, np.iinfo(bits.dtype).max)])
    return Instruction("select", [compare(bits, "LT", full_like(bits, 0)), flipped, bits])


def read_pointwise(statement: Statement, operands: Sequence[Instruction]) -> Instruction:
    opcode, name = statement.opcode, statement.name
    match opcode:
        case "bitcast-convert":
            return _reinterpret(*operands, dtype=statement.shape.leaves[0].dtype)
        case "convert":
            return Instruction(opcode, operands, name, dtype=statement.shape.leaves[0].dtype)
        case "compare":
            if statement.optional("type") == "TOTALORDER":
                operands = [total_order_key(x) for x in operands]
            return Instruction(opcode, operands, name, direction=statement.attribute("direction"))
        case "clamp" | "select":
            operands = [x if x.shape else fill(x, operands[1].shape) for x in operands]
    return Instruction(opcode, operands, name)


def _reinterpret(x: Instruction, *, dtype: np.dtype) -> Instruction:
    """The wider type's bytes lie along the narrower array's last dimension, lowest first."""

    def as_type(value: Instruction, target: np.dtype) -> Instruction:
        return Instruction("bitcast-convert", [value], dtype=target)

    if dtype.itemsize == x.dtype.itemsize:
        return as_type(x, dtype)
    source, target = (np.dtype(f"u{t.itemsize}") for t in (x.dtype, dtype))
    bits, narrow = as_type(x, source), min(source.itemsize, target.itemsize)
    if source.itemsize > narrow:
        shape = (*x.shape, source.itemsize // narrow)
        bits = Instruction("broadcast", [bits], shape=shape, dimensions=tuple(range(len(x.shape))))
    else:
        bits = Instruction("convert", [bits], dtype=target)
    last = len(bits.shape) - 1
    places = Instruction("iota", dtype=bits.dtype, shape=bits.shape, dimension=last)
    shifts = Instruction("multiply", [places, full_like(places, 8 * narrow)])
    if source.itemsize > narrow:
        parts = Instruction("shift-right-logical", [bits, shifts])
        return as_type(Instruction("convert", [parts], dtype=target), dtype)
    parts = Instruction("shift-left", [bits, shifts])
    whole = Instruction("reduce", [parts, constant(0, target)], dimensions=(last,), combiner="or")
    return as_type(whole, dtype)


def bitcast(statement: Statement, source: Shape, x: Instruction) -> Instruction:
    """A bitcast keeps the order in memory, which the two layouts give."""
    (target,), order = statement.shape.leaves, statement.shape.minor_to_major[::-1]
    in_memory = transpose(x, source.minor_to_major[::-1])
    if target.dtype != x.dtype:
        in_memory = Instruction("bitcast-convert", [in_memory], dtype=target.dtype)
    regrouped = reshape(in_memory, [target.shape[axis] for axis in order])
    return transpose(regrouped, [order.index(axis) for axis in range(len(order))])


def _broadcast(statement: Statement, x: Instruction) -> Instruction:
    dimensions = statement.integers("dimensions", None if x.shape else "")
    if statement.shape_text:
        shape = statement.shape.leaves[0].shape
        dimensions = dimensions if x.shape else ()
    else:  # XLA then takes them as the lengths of new leading dimensions
        shape = dimensions + x.shape
        dimensions = tuple(range(len(dimensions), len(shape)))
    if len(dimensions) != len(x.shape):
        raise ArgumentError(f"dimensions= must place each dimension of {x.type}")
    if not shape:  # which a to_apply may hold
        return reshape(x, shape)
    x = transpose(x, sorted(range(len(dimensions)), key=dimensions.__getitem__))
    # A dimension of length one may stretch.
    kept = [(d, n) for d, n in zip(sorted(dimensions), x.shape, strict=True) if n != 1]
    x, dimensions = reshape(x, [n for _, n in kept]), tuple(d for d, _ in kept)
    return Instruction("broadcast", [x], statement.name, shape=shape, dimensions=dimensions)


def _slice(statement: Statement, x: Instruction) -> Instruction:
    found = _RANGE.findall("".join(statement.attribute("slice").split()))
    ranges = tuple(range(int(start), int(stop), int(step or 1)) for start, stop, step in found)
    return Instruction("slice", [x], statement.name, ranges=ranges)


def _split_starts(x: Instruction, starts: Sequence[Instruction]) -> Sequence[Instruction]:
    """Older HLO gives all starts as one vector."""
    if len(starts) != 1 or starts[0].shape != (len(x.shape),):
        return starts
    return [reshape(cut(starts[0], 0, axis, axis + 1), ()) for axis in range(len(x.shape))]


def _dynamic_slice(statement: Statement, x: Instruction, *starts: Instruction) -> Instruction:
    operands, sizes = [x, *_split_starts(x, starts)], statement.integers("dynamic_slice_sizes")
    return Instruction("dynamic-slice", operands, statement.name, shape=sizes)


def _dynamic_update_slice(
    statement: Statement, x: Instruction, update: Instruction, *starts: Instruction
) -> Instruction:
    return Instruction(statement.opcode, [x, update, *_split_starts(x, starts)], statement.name)


def _pad(statement: Statement, x: Instruction, value: Instruction) -> Instruction:
    parts = statement.attribute("padding").split("x") if x.shape else []
    padding = tuple((*map(int, part.split("_")), 0)[:3] for part in parts)
    return Instruction("pad", [x, value], statement.name, padding=padding)


def _dot(statement: Statement, lhs: Instruction, rhs: Instruction) -> Instruction:
    keys = ("lhs_batch", "rhs_batch", "lhs_contracting", "rhs_contracting")
    dimensions = {key: statement.integers(f"{key}_dims", "") for key in keys}
    wider = max(lhs.dtype, rhs.dtype, key=lambda t: ("biufc".index(kind_of(t)), t.itemsize))
    dtype = statement.shape.leaves[0].dtype if statement.has_shape else wider
    return Instruction("dot", [lhs, rhs], statement.name, dtype=dtype, **dimensions)


def _fma(statement: Statement, *operands: Instruction) -> Instruction:
    """float64 holds the product of any narrower floats exactly."""
    a, b, c = (Instruction("convert", [x], dtype=DTYPES["f64"]) for x in operands)
    total = Instruction("add", [Instruction("multiply", [a, b]), c])
    return Instruction("convert", [total], statement.name, dtype=operands[0].dtype)


def _reduce_precision(statement: Statement, x: Instruction) -> Instruction:
    """Round to even on the bits. The narrower format has no subnormal numbers."""
    exponent_bits, mantissa_bits = map(statement.integer, ("exponent_bits", "mantissa_bits"))
    own = ml_dtypes.finfo(x.dtype)
    bits = Instruction("bitcast-convert", [x], dtype=np.dtype(f"u{x.dtype.itemsize}"))

    def apply(opcode: str, value: Instruction, number: int) -> Instruction:
        return Instruction(opcode, [value, full_like(value, number)])

    if (dropped := own.nmant - mantissa_bits) > 0:
        odd = apply("and", apply("shift-right-logical", bits, dropped), 1)
        bits = apply("add", Instruction("add", [bits, odd]), (1 << dropped - 1) - 1)
        bits = apply("and", bits, (1 << own.bits) - (1 << dropped))
    if exponent_bits < own.nexp:
        all_ones = (1 << own.nexp) - 1
        own_bias, bias = all_ones // 2, (1 << exponent_bits - 1) - 1
        exponent = apply("and", apply("shift-right-logical", bits, own.nmant), all_ones)
        zero = apply("and", bits, 1 << own.bits - 1)
        infinity = apply("or", zero, all_ones << own.nmant)
        for direction, limit, beyond in (("GT", bias, infinity), ("LE", -bias, zero)):
            outside = compare(exponent, direction, full_like(exponent, own_bias + limit))
            bits = Instruction("select", [outside, beyond, bits])
    rounded = Instruction("bitcast-convert", [bits], dtype=x.dtype)
    return Instruction("select", [compare(x, "NE", x), x, rounded], statement.name)


def _with_dimensions(statement: Statement, x: Instruction) -> Instruction:
    dimensions = statement.integers("dimensions")
    return Instruction(statement.opcode, [x], statement.name, dimensions=dimensions)


LOCAL_READERS: dict[str, Callable[..., Instruction]] = {
    "partition-id": lambda s: Instruction(s.opcode, (), s.name),
    "replica-id": lambda s: Instruction(s.opcode, (), s.name),
    "iota": lambda s: Instruction(
        "iota", (), s.name, dimension=s.integer("iota_dimension"), **s.shape.leaves[0]._asdict()
    ),
    "reshape": lambda s, x: Instruction("reshape", [x], s.name, shape=s.shape.leaves[0].shape),
    "concatenate": lambda s, *pieces: Instruction(
        "concatenate", pieces, s.name, dimension=s.integer("dimensions")
    ),
    "get-dimension-size": lambda s, x: constant(x.shape[s.integer("dimensions")], S32),
    "transpose": _with_dimensions,
    "reverse": _with_dimensions,
    "broadcast": _broadcast,
    "slice": _slice,
    "dynamic-slice": _dynamic_slice,
    "dynamic-update-slice": _dynamic_update_slice,
    "pad": _pad,
    "dot": _dot,
    "fma": _fma,
    "reduce-precision": _reduce_precision,
}
