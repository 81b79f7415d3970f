"""What each pointwise opcode means, over NumPy or CuPy (`xp`).

Corner cases follow XLA. Narrow floats are computed in float32 and rounded after every op.
Nothing here reads a value on the host, so all of it can be captured in a CUDA graph.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .numerics import FLOAT32, arithmetic_dtype, kind_of

#: Of NumPy or CuPy.
Array = Any

COMPARISONS = {
    "EQ": "equal",
    "NE": "not_equal",
    "LT": "less",
    "LE": "less_equal",
    "GT": "greater",
    "GE": "greater_equal",
}


class Pointwise(NamedTuple):
    arity: int
    kinds: str  # the element kinds that it takes, as kind_of gives them
    compute: str | Callable[..., Array]  # a ufunc's name, or f(xp, *operands)


def as_bits(x: Array) -> Array:
    """An unsigned view, which every CuPy kernel can move. complex128 has none, and needs none."""
    return x.view(f"u{x.dtype.itemsize}") if x.dtype.itemsize <= 8 else x


def _safe_divisor(xp: Any, b: Array) -> Array:
    return xp.where(b == 0, b.dtype.type(1), b)


def _remainder(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return xp.fmod(a, b)
    divisor = _safe_divisor(xp, b)
    if a.dtype.kind == "i":  # the smallest integer over -1 would trap
        divisor = xp.where(b == -1, b.dtype.type(1), divisor)
    # CuPy's integer fmod goes through doubles, so build on the floored remainder.
    floored = a % divisor
    truncated = xp.where((floored != 0) & ((a < 0) != (divisor < 0)), floored - divisor, floored)
    return xp.where(b == 0, a, truncated)


def _divide_complex(xp: Any, a: Array, b: Array) -> Array:
    """Smith's method. Where that gives only NaNs, zeros and infinities follow C99."""
    p, q, r, s = a.real, a.imag, b.real, b.imag
    steep, zero = abs(r) < abs(s), p.dtype.type(0)
    ratio = xp.where(steep, r / s, s / r)
    divisor = xp.where(steep, s + ratio * r, r + ratio * s)
    real = xp.where(steep, ratio * p + q, ratio * q + p) / divisor
    imaginary = xp.where(steep, ratio * q - p, q - ratio * p) / divisor
    lost, infinity = (real != real) & (imaginary != imaginary), p.dtype.type(np.inf)

    def unit(x: Array) -> Array:
        return xp.copysign(xp.isinf(x).astype(x.dtype), x)

    def by_conjugate(scale: Any, p: Array, q: Array, r: Array, s: Array) -> tuple[Array, Array]:
        return scale * (p * r + q * s), scale * (q * r - p * s)

    overflow = xp.copysign(infinity, r)
    for applies, parts in (
        (
            (xp.isinf(r) | xp.isinf(s)) & xp.isfinite(p) & xp.isfinite(q),
            by_conjugate(zero, p, q, unit(r), unit(s)),
        ),
        (
            (xp.isinf(p) | xp.isinf(q)) & xp.isfinite(r) & xp.isfinite(s),
            by_conjugate(infinity, unit(p), unit(q), r, s),
        ),
        ((r == 0) & (s == 0), (overflow * p, overflow * q)),
    ):
        real = xp.where(lost & applies, parts[0], real)
        imaginary = xp.where(lost & applies, parts[1], imaginary)
    return _complex(xp, real, imaginary)


def _divide(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        return _divide_complex(xp, a, b)
    if a.dtype.kind == "f":
        return a / b
    quotient = (a - _remainder(xp, a, b)) // _safe_divisor(xp, b)
    return xp.where(b == 0, ~b.dtype.type(0), quotient)


def _power(xp: Any, base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "fc":
        return xp.power(base, exponent)
    result = xp.power(base, xp.where(exponent < 0, exponent & 1, exponent))
    return xp.where((exponent < 0) & (abs(base) != 1), base.dtype.type(0), result)


def _maximum(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return xp.maximum(a, b)
    # Equal floats differ at most in the sign of zero, and +0 is the larger.
    return xp.where(a == b, (as_bits(a) & as_bits(b)).view(a.dtype), xp.maximum(a, b))


def _minimum(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind != "f":
        return xp.minimum(a, b)
    return xp.where(a == b, (as_bits(a) | as_bits(b)).view(a.dtype), xp.minimum(a, b))


def _sign(xp: Any, x: Array) -> Array:
    return xp.where((x == 0) | (x != x), x, xp.sign(x))


def _round_away_from_zero(xp: Any, x: Array) -> Array:
    whole = xp.trunc(x)
    return xp.where(abs(x - whole) >= 0.5, whole + xp.sign(x), whole)


def _erf(xp: Any, x: Array) -> Array:
    if xp is np:
        return np.vectorize(math.erf, otypes=[x.dtype])(x)
    from cupyx.scipy.special import erf

    return erf(x)


def _logical_shift(ufunc: str) -> Callable[..., Array]:
    def shift(xp: Any, x: Array, count: Array) -> Array:
        bits, steps = 8 * x.dtype.itemsize, as_bits(count)
        shifted = getattr(xp, ufunc)(as_bits(x), steps & (bits - 1))
        return xp.where(steps < bits, shifted, steps.dtype.type(0)).view(x.dtype)

    return shift


def _shift_right_arithmetic(xp: Any, x: Array, count: Array) -> Array:
    signed = f"i{x.dtype.itemsize}"
    steps = xp.minimum(as_bits(count), 8 * x.dtype.itemsize - 1)
    return (x.view(signed) >> steps.view(signed)).view(x.dtype)


def _count_ones(xp: Any, x: Array) -> Array:
    return sum((x >> bit) & 1 for bit in range(8 * x.dtype.itemsize))


def _count_leading_zeros(xp: Any, x: Array) -> Array:
    bits = 8 * x.dtype.itemsize
    return sum(((as_bits(x) >> bit) == 0).astype(x.dtype) for bit in range(bits))


def _complex(xp: Any, real: Array, imaginary: Array) -> Array:
    result = (real + imaginary).astype(f"c{2 * real.dtype.itemsize}")
    result = xp.asarray(result)
    result.real, result.imag = real, imaginary
    return result


_ANY = "biufc"
POINTWISE: dict[str, Pointwise] = {
    "add": Pointwise(2, _ANY, "add"),
    "subtract": Pointwise(2, "iufc", "subtract"),
    "multiply": Pointwise(2, _ANY, "multiply"),
    "divide": Pointwise(2, "iufc", _divide),
    "remainder": Pointwise(2, "iuf", _remainder),
    "power": Pointwise(2, "iufc", _power),
    "maximum": Pointwise(2, "biuf", _maximum),
    "minimum": Pointwise(2, "biuf", _minimum),
    "clamp": Pointwise(3, "biuf", lambda xp, lo, x, hi: _minimum(xp, _maximum(xp, lo, x), hi)),
    "negate": Pointwise(1, "iufc", "negative"),
    "abs": Pointwise(1, "iufc", "absolute"),
    "sign": Pointwise(1, "iufc", _sign),
    "and": Pointwise(2, "biu", "bitwise_and"),
    "or": Pointwise(2, "biu", "bitwise_or"),
    "xor": Pointwise(2, "biu", "bitwise_xor"),
    "not": Pointwise(1, "biu", "invert"),
    "shift-left": Pointwise(2, "iu", _logical_shift("left_shift")),
    "shift-right-logical": Pointwise(2, "iu", _logical_shift("right_shift")),
    "shift-right-arithmetic": Pointwise(2, "iu", _shift_right_arithmetic),
    "popcnt": Pointwise(1, "iu", _count_ones),
    "count-leading-zeros": Pointwise(1, "iu", _count_leading_zeros),
    "floor": Pointwise(1, "f", "floor"),
    "ceil": Pointwise(1, "f", "ceil"),
    "round-nearest-even": Pointwise(1, "f", "rint"),
    "round-nearest-afz": Pointwise(1, "f", _round_away_from_zero),
    "is-finite": Pointwise(1, "f", "isfinite"),
    "exponential": Pointwise(1, "fc", "exp"),
    "exponential-minus-one": Pointwise(1, "fc", "expm1"),
    "log": Pointwise(1, "fc", "log"),
    "log-plus-one": Pointwise(1, "fc", "log1p"),
    "logistic": Pointwise(1, "fc", lambda xp, x: 1 / (1 + xp.exp(-x))),
    "sqrt": Pointwise(1, "fc", "sqrt"),
    "rsqrt": Pointwise(1, "fc", lambda xp, x: 1 / xp.sqrt(x)),
    "cbrt": Pointwise(1, "f", "cbrt"),
    "erf": Pointwise(1, "f", _erf),
    "sine": Pointwise(1, "fc", "sin"),
    "cosine": Pointwise(1, "fc", "cos"),
    "atan2": Pointwise(2, "f", "arctan2"),
    **{name: Pointwise(1, "fc", name) for name in ("tan", "sinh", "cosh", "tanh")},
    **{
        f"a{name}": Pointwise(1, "fc", f"arc{name}")
        for name in ("sin", "cos", "sinh", "cosh", "tanh")
    },
    "real": Pointwise(1, "fc", "real"),
    "imag": Pointwise(1, "fc", "imag"),
    "complex": Pointwise(2, "f", _complex),
    # These take attributes or mixed types, so apply_pointwise has a case for each.
    "compare": Pointwise(2, _ANY, ""),
    "select": Pointwise(3, _ANY, ""),
    "convert": Pointwise(1, _ANY, ""),
    "bitcast-convert": Pointwise(1, "iuf", ""),
}


def convert(xp: Any, x: Array, dtype: np.dtype) -> Array:
    """Change the element type. Floats saturate as integers, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    if x.dtype != arithmetic_dtype(x.dtype):
        return convert(xp, x.astype(FLOAT32), dtype)
    if dtype.kind == "b":
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        return convert(xp, x.real, dtype)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        too_large = x >= float(limits.max + 1)
        inside = xp.where(too_large | (x != x), x.dtype.type(0), xp.maximum(x, float(limits.min)))
        return xp.where(too_large, dtype.type(limits.max), inside.astype(dtype))
    if kind_of(dtype) == "f" and dtype.type not in (np.float16, np.float32, np.float64):
        x = x.astype(FLOAT32, copy=False)
    return x.astype(dtype)


def apply_pointwise(
    xp: Any, opcode: str, operands: Sequence[Array], attributes: Mapping[str, Any], dtype: np.dtype
) -> Array:
    """The value, of type `dtype`, of a pointwise op. Operands may broadcast against each other.

    NumPy warns of overflow and NaN unless the caller is under `np.errstate(all="ignore")`.
    """
    match opcode:
        case "convert":
            return convert(xp, operands[0], dtype)
        case "bitcast-convert":
            return operands[0].view(dtype)
        case "select" if dtype != arithmetic_dtype(dtype):
            return xp.where(operands[0], *map(as_bits, operands[1:])).view(dtype)
        case "select":
            return xp.where(*operands)
        case "compare":
            compute: str | Callable[..., Array] = COMPARISONS[attributes["direction"]]
        case _:
            compute = POINTWISE[opcode].compute
    wide = [convert(xp, x, arithmetic_dtype(x.dtype)) for x in operands]
    result = getattr(xp, compute)(*wide) if isinstance(compute, str) else compute(xp, *wide)
    return convert(xp, result, dtype)
