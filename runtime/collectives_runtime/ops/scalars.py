"""Python's numbers and NumPy's scalars. They are combined in Python's own arithmetic, so that an
int never wraps and bools count."""

import functools
import marshal
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .numerics import BOOL, FLOATS, check_reducible, identity, kind_of

_PYTHONS = (bool, int, float, complex)
#: A scalar travels with its type's index here.
_NUMPYS = tuple(dict.fromkeys(np.dtype(code).type for code in (*"?bhilqBHILQFD", *FLOATS)))
_INDEX = {kind: index for index, kind in enumerate(_NUMPYS)}
PLAIN_NUMBERS = frozenset((*_PYTHONS, *_NUMPYS))

_ARITHMETIC = ("sum", "avg", "prod")
_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: b if b < a or b != b else a,  # NaN wins
    "max": lambda a, b: b if b > a or b != b else a,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def check_op(x: Any, op: str) -> None:
    dtype = _dtype_in(x, op)
    check_reducible(np.dtype(float) if op == "avg" and dtype.kind in "iu" else dtype, op)


def neutral(x: Any, op: str) -> Any:
    """The identity of `op`, as a number of the kind of `x`."""
    value = identity(_dtype_in(x, op), op)
    return value[()] if isinstance(x, np.generic) else value.item()


def encode(x: Any, pickled: Callable[[Any], bytes]) -> bytes:
    """marshal takes a fraction of pickle's time, but no subclass."""
    if type(x) in _PYTHONS:
        return marshal.dumps(x)
    index = _INDEX.get(type(x))
    return marshal.dumps(pickled(x) if index is None else (index, x.item()))


def decode(payload: bytes) -> Any:
    x = marshal.loads(payload)
    return _NUMPYS[x[0]](x[1]) if type(x) is tuple else _unpickled(x)


def combine(payloads: Sequence[bytes], op: str) -> Any:
    """A NumPy scalar if there is one among them, unless its type cannot hold an integer total."""
    numbers = list(map(marshal.loads, payloads))
    kinds = set(map(type, numbers))
    if not (tuple in kinds or bytes in kinds):
        return _fold(numbers, op)
    scalars = {x[0] for x in numbers if type(x) is tuple}
    total = _fold([x[1] if type(x) is tuple else _unpickled(x) for x in numbers], op)
    if not scalars:
        return total
    try:
        with np.errstate(over="ignore"):
            return _type_for(_python_dtype(total), *scalars)(total)
    except OverflowError:
        return total


def _unpickled(x: Any) -> Any:
    return pickle.loads(x) if type(x) is bytes else x


def _fold(numbers: list[Any], op: str) -> Any:
    if op in _ARITHMETIC and type(numbers[0]) is bool:
        numbers[0] = int(numbers[0])
    total = functools.reduce(_COMBINE[op], numbers)
    return total / len(numbers) if op == "avg" else total


@functools.cache
def _type_for(widest: np.dtype, *indices: int) -> Any:
    """The common type of the scalars that are of the same kind as `widest`, or else that."""
    kind, scalars = widest.kind, [np.dtype(_NUMPYS[index]) for index in indices]
    alike = [dtype for dtype in scalars if kind_of(dtype).replace("u", "i") == kind]
    try:
        common = np.result_type(*alike) if alike else widest
    except TypeError:  # as for bfloat16 and float16
        return widest.type
    return common.type if kind_of(common).replace("u", "i") == kind else widest.type


def _python_dtype(x: Any) -> np.dtype:
    return np.dtype(next(base for base in _PYTHONS if isinstance(x, base)))


def _dtype_in(x: Any, op: str) -> np.dtype:
    dtype = x.dtype if isinstance(x, np.generic) else _python_dtype(x)
    return np.dtype(int) if dtype == BOOL and op in _ARITHMETIC else dtype
