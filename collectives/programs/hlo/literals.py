"""Constants, to and from the text between `constant(` and `)`."""

import operator
import re
from itertools import accumulate

import numpy as np

from collectives.programs.array_type import ArrayType
from collectives.programs.hlo.syntax import Shape, split_at_commas
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import kind_of

_BOOLS = {"true": True, "false": False}
_NAN_PAYLOAD = re.compile(r"(?<=nan)\(0x[0-9a-f]+\)")
_ELEMENT = re.compile(r"[^\s,{}()]+")
_ROW = re.compile(r"\{[^{}]*+\}")


def parse_literals(text: str, shape: Shape) -> list[np.ndarray]:
    """The arrays of a constant, which may be a tuple."""
    if not shape.elements or "..." in text:
        return [_parse_array(text, leaf) for leaf in shape.leaves]
    parts = zip(split_at_commas(text.strip()[1:-1]), shape.elements, strict=True)
    return [value for part, element in parts for value in parse_literals(part, element)]


def _parse_array(text: str, array_type: ArrayType) -> np.ndarray:
    if "..." in text:
        raise ArgumentError(
            f"the values of this {array_type} constant were left out, as {{...}}; pass the array "
            "as an argument of the function, or print the module with print_large_constants "
            "(see 'Large constants' in docs/programs.md)"
        )
    text = _NAN_PAYLOAD.sub("", text)
    words = _ELEMENT.findall(text)
    dtype, kind = array_type.dtype, kind_of(array_type.dtype)
    if len(words) != array_type.size * (2 if kind == "c" else 1):
        raise ArgumentError(f"a {array_type} constant cannot be made of {len(words)} numbers")
    if words and text.count("{") > 1:
        _check_rows(text, array_type, len(words))
    if kind == "b":
        values = np.array([_BOOLS[word] if word in _BOOLS else int(word) for word in words], dtype)
    elif kind in "iu":
        values = np.array([int(word) for word in words], dtype)
    else:
        doubles = np.array([float(word) for word in words])
        with np.errstate(over="ignore"):
            values = (doubles.view(np.complex128) if kind == "c" else doubles).astype(dtype)
    return values.reshape(array_type.shape)


def _check_rows(text: str, array_type: ArrayType, words: int) -> None:
    """The right count of numbers may still be a matrix that was typed transposed."""
    by_level = list(accumulate(array_type.shape[:-1], operator.mul, initial=1))
    lengths = {len(_ELEMENT.findall(row)) for row in _ROW.findall(text)}
    if text.count("{") != sum(by_level) or lengths != {words // by_level[-1]}:
        raise ArgumentError(f"the braces of this constant do not nest as {array_type} does")


def _format_float(number: float) -> str:
    return "-nan" if np.isnan(number) and np.signbit(number) else repr(float(number))


def format_literal(value: np.ndarray) -> str:
    if value.ndim:
        return "{" + ", ".join(format_literal(np.asarray(row)) for row in value) + "}"
    match kind_of(value.dtype):
        case "f":
            return _format_float(float(value))
        case "c":
            return f"({_format_float(float(value.real))}, {_format_float(float(value.imag))})"
    return str(value).lower()
