"""Triton source for single ops. pointwise.py says what each must give."""

from collections.abc import Sequence

import numpy as np

from collectives.programs.array_type import BF16, F32, HLO_NAMES, PRED
from collectives.programs.ir import Instruction
from collectives.programs.shape_rules import combiner_for
from collectives_runtime.ops.numerics import arithmetic_dtype, kind_of
from collectives_runtime.ops.spellings import COMPARISON_SIGNS, LIBM_NAMES

_ANY = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "device.maximum({0}, {1})",
    "minimum": "device.minimum({0}, {1})",
    "clamp": "device.minimum(device.maximum({0}, {1}), {2})",
    "abs": "tl.abs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
}
_FLOAT = {
    **_ANY,
    **{opcode: f"libdevice.{name}({{0}})" for opcode, name in LIBM_NAMES.items()},
    # Triton's -x is 0 - x, which loses the sign of zero.
    "negate": "{0} * -1.0",
    "divide": "{divide}({0}, {1})",
    "remainder": "libdevice.fmod({0}, {1})",
    "power": "libdevice.pow({0}, {1})",
    "atan2": "libdevice.atan2({0}, {1})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0}))",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "is-finite": "tl.abs({0}) < float('inf')",
    "sqrt": "{sqrt}({0})",
    "rsqrt": "{divide}(tl.full((), 1, {type}), {sqrt}({0}))",
    "logistic": "{divide}(tl.full((), 1, {type}), 1 + libdevice.exp(-{0}))",
    "real": "{0}",
    "imag": "tl.full((), 0, {type})",
}
_SHIFTED = "tl.where({1}.to({unsigned}) < {bits}, {0}.to({unsigned}) %s {1}.to({unsigned}), 0)"
_AS_64_BITS = "{0}.to({unsigned}).to(tl.int64)"
_INTEGER = {
    **_ANY,
    "negate": "-{0}",
    "divide": "device.integer_divide({0}, {1})",
    "remainder": "device.integer_remainder({0}, {1})",
    "power": "device.integer_power({0}, {1})",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "shift-left": _SHIFTED % "<<",
    "shift-right-logical": _SHIFTED % ">>",
    "shift-right-arithmetic": (
        "{0}.to({signed}) >> tl.minimum({1}.to({unsigned}), {bits} - 1).to({signed})"
    ),
    "popcnt": f"libdevice.popc({_AS_64_BITS})",
    "count-leading-zeros": f"libdevice.clz({_AS_64_BITS}) + {{bits}} - 64",
}
_BOOL = {opcode: _ANY[combiner_for(opcode, PRED)] for opcode in _ANY}
_BOOL["clamp"] = "({0} | {1}) & {2}"
_TEMPLATES = {"f": _FLOAT, "i": _INTEGER, "u": _INTEGER, "b": _BOOL}


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype.kind == "b" else f"tl.{dtype.name}"


def stored_type(dtype: np.dtype) -> str:
    """The element type as a kernel's signature spells it. A bool takes a byte."""
    name = HLO_NAMES[dtype]
    return "u8" if dtype.kind == "b" else {"s": "i", "f": "fp"}.get(name[0], name[0]) + name[1:]


def literal(number: np.ndarray) -> str:
    dtype = number.dtype
    if kind_of(dtype) != "f":
        return f"tl.full((), {int(number)}, {type_name(dtype)})"
    # Triton would turn -0.0 into 0.0, so floats go by their bits.
    bits = number.view(f"u{dtype.itemsize}")
    return f"{literal(bits)}.to({type_name(dtype)}, bitcast=True)"


def converted(x: str, source: np.dtype, target: np.dtype) -> str:
    if source == target:
        return x
    if source != arithmetic_dtype(source) and target != F32:
        return converted(f"{x}.to(tl.float32)", F32, target)
    if target.kind == "b":
        return f"({x} != 0)"
    if source.kind == "f" and target.kind in "iu":
        limits = np.iinfo(target)
        return f"device.saturate({x}, {type_name(target)}, {limits.min}, {limits.max})"
    if target == BF16 and source != F32 and source.itemsize > 1:
        x = f"{x}.to(tl.float32)"
    return f"{x}.to({type_name(target)})"


def combiner_function(combiner: str, dtype: np.dtype) -> str:
    combiner = combiner_for(combiner, dtype)
    return (
        f"device.bitwise_{combiner}" if combiner in ("and", "or", "xor") else f"device.{combiner}"
    )


def pointwise(x: Instruction, operands: Sequence[str]) -> str:
    """Narrow floats are widened for the op and rounded after it, as if it ran alone."""
    source = x.operands[-1].dtype
    match x.opcode:
        case "convert":
            return converted(operands[0], source, x.dtype)
        case "bitcast-convert":
            return f"{operands[0]}.to({type_name(x.dtype)}, bitcast=True)"
        case "select":
            return f"tl.where({', '.join(operands)})"
    wide = arithmetic_dtype(source)
    operands = [converted(operand, source, wide) for operand in operands]
    if x.opcode == "compare":
        return f" {COMPARISON_SIGNS[x.attributes['direction']]} ".join(operands)
    bits = 8 * wide.itemsize
    text = _TEMPLATES[wide.kind][x.opcode].format(
        *operands,
        type=type_name(wide),
        bits=bits,
        signed=f"tl.int{bits}",
        unsigned=f"tl.uint{bits}",
        # Triton's plain division and square root of float32 are approximate.
        divide="tl.div_rn" if wide == F32 else "tl.fdiv",
        sqrt="tl.sqrt_rn" if wide == F32 else "tl.sqrt",
    )
    return (
        text
        if x.dtype.kind in "bf" and x.dtype.itemsize != 2
        else f"({text}).to({type_name(x.dtype)})"
    )
