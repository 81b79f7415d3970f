"""Traced pointwise functions, named as in NumPy."""

from collections.abc import Callable
from typing import Any

from collectives.programs.tracing.traced import Traced, pointwise


def _of_floats(opcode: str) -> Callable[..., Traced]:
    return lambda *operands: pointwise(opcode, *operands, floating=True)


floor, ceil, rint = map(_of_floats, ("floor", "ceil", "round-nearest-even"))
exp, expm1 = map(_of_floats, ("exponential", "exponential-minus-one"))
log, log1p = map(_of_floats, ("log", "log-plus-one"))
sqrt, rsqrt, cbrt = map(_of_floats, ("sqrt", "rsqrt", "cbrt"))
sin, cos, tan, arctan2 = map(_of_floats, ("sine", "cosine", "tan", "atan2"))
tanh, erf, sigmoid, isfinite = map(_of_floats, ("tanh", "erf", "logistic", "is-finite"))


def sign(x: Any) -> Traced:
    return pointwise("sign", x)


def maximum(a: Any, b: Any) -> Traced:
    return pointwise("maximum", a, b)


def minimum(a: Any, b: Any) -> Traced:
    return pointwise("minimum", a, b)


def clip(x: Any, low: Any, high: Any) -> Traced:
    return pointwise("clamp", low, x, high)
