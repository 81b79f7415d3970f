"""The numeric contract: which operators take which types, and what they compute."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from collectives_runtime.arguments import one_of
from collectives_runtime.errors import ArgumentError

BFLOAT16, FLOAT32 = np.dtype(ml_dtypes.bfloat16), np.dtype("float32")
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOAT8 = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
FLOATS = (*FLOAT8, np.dtype("float16"), BFLOAT16, FLOAT32, np.dtype("float64"))
COMPLEX = (np.dtype("complex64"), np.dtype("complex128"))
BOOL = np.dtype("bool")
REDUCIBLE = (BOOL, *INTEGERS, *FLOATS, *COMPLEX)

_TYPES_OF = {
    "sum": REDUCIBLE,
    "prod": REDUCIBLE,
    "min": (BOOL, *INTEGERS, *FLOATS),
    "max": (BOOL, *INTEGERS, *FLOATS),
    "avg": (*FLOATS, *COMPLEX),
    "and": (BOOL, *INTEGERS),
    "or": (BOOL, *INTEGERS),
    "xor": (BOOL, *INTEGERS),
}
OPERATORS = tuple(_TYPES_OF)
_ON_BOOL = {"sum": "or", "max": "or", "prod": "and", "min": "and"}


def as_dtype(dtype: Any) -> np.dtype:
    """A fixed-size numeric type in this machine's byte order, which any back end can move."""
    try:
        if dtype is None:
            raise TypeError
        result = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentError(
            f"{dtype!r} is not a data type; use a name such as float32, bfloat16 or int64"
        ) from None
    if result.kind not in "biufc" and result.type.__module__ != ml_dtypes.__name__:
        raise ArgumentError(f"{result} is not a numeric type; view or convert the array as one")
    if not result.isnative:
        raise ArgumentError(
            f"this {result.name} has a foreign byte order; "
            f"use an array in the machine's own, such as astype({result.name!r}) makes"
        )
    return result


def kind_of(dtype: np.dtype) -> str:
    """NumPy's kind letter (b, i, u, f or c), with bfloat16 and fp8 counted as floats."""
    return dtype.kind if dtype.kind in "biuc" else "f"


def arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """The type that arithmetic runs in: narrow floats go through float32."""
    return FLOAT32 if kind_of(dtype) == "f" and dtype.itemsize < 4 else dtype


def check_reducible(dtype: np.dtype, op: Any) -> None:
    one_of(op, OPERATORS, "operator")
    if dtype not in REDUCIBLE:
        raise ArgumentError(
            f"{dtype.type.__name__} can be moved but not reduced; "
            f"convert it to {_nearest_reducible(dtype)} first"
        )
    if dtype not in _TYPES_OF[op]:
        allowed = ", ".join(name for name, types in _TYPES_OF.items() if dtype in types)
        raise ArgumentError(f"op {op!r} is not defined on {dtype}; convert it, or use {allowed}")


def _nearest_reducible(dtype: np.dtype) -> str:
    """One that holds every value, or else the most precise of the same kind."""
    holding = (name for name in ("int8", "float32", "complex64") if np.can_cast(dtype, name))
    return next(holding, "complex128" if dtype.kind == "c" else "float64")


def simplest_form(dtype: np.dtype, op: str) -> tuple[np.dtype, str]:
    """A type and operator that give the same bits, so that fewer kernels and cases are needed."""
    if dtype == BOOL:
        return BOOL, _ON_BOOL.get(op, op)
    if dtype in INTEGERS and op not in ("min", "max"):
        return np.dtype(f"u{dtype.itemsize}"), op
    if dtype in COMPLEX and op != "prod":
        return np.dtype(f"f{dtype.itemsize // 2}"), op
    return dtype, op


def identity(dtype: np.dtype, op: str) -> np.ndarray:
    """The value that `op` combines with any other to give that other.

    >>> identity(np.dtype("int8"), "min").item(), identity(np.dtype("uint8"), "and").item()
    (127, 255)
    """
    op = simplest_form(dtype, op)[1]
    if op == "and":
        return np.asarray(~np.zeros((), dtype))
    if op not in ("min", "max"):
        return np.array(op == "prod", dtype)
    if dtype in INTEGERS:
        return np.array(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
    has_infinity = np.isinf(np.array(np.inf, dtype))  # some float8 formats make a NaN of it
    largest = np.inf if has_infinity else float(ml_dtypes.finfo(dtype).max)
    return np.array(largest if op == "min" else -largest).astype(dtype)


def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    if a.dtype in COMPLEX:
        # Spelled out, because NumPy's complex product fuses multiply and add on some processors.
        out.real, out.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    else:
        np.multiply(a, b, out=out)


_COMBINE: dict[str, Callable[..., Any]] = {
    "sum": np.add,
    "avg": np.add,
    "prod": _multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reduce_in_order(arrays: Sequence[np.ndarray], op: str) -> np.ndarray:
    """Combine `arrays` from first to last as our kernels do, into a new array.

    >>> reduce_in_order([np.float16([2048]), np.float16([1]), np.float16([1])], "sum").item()
    2050.0
    """
    dtype, shape = arrays[0].dtype, arrays[0].shape
    form, op = simplest_form(dtype, op)
    wide = arithmetic_dtype(form)
    first, *others = (np.ravel(array).view(form) for array in arrays)
    if form == BOOL:  # any byte but 0 is true
        first, *others = (array.view(np.uint8) != 0 for array in (first, *others))
    with np.errstate(all="ignore"):
        total = first.astype(wide)
        for other in others:
            _COMBINE[op](total, other.astype(wide, copy=False), out=total)
        if op == "avg":
            total /= wide.type(len(arrays))
        return total.astype(form, copy=False).view(dtype).reshape(shape)
