"""Checks of plain arguments, shared by every call."""

import difflib
import math
import numbers
import operator
import os
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

import numpy as np

from .errors import ArgumentError

#: About 30 years, in seconds. Locks and timers overflow on much more.
NO_DEADLINE = 1e9


def as_int(value: Any, name: str, *, minimum: int | None = None) -> int:
    """`value` as a Python int. A bool or a whole float is more likely a slip than meant."""
    if type(value) is not int:
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise ArgumentError(f"{name} must be an integer, not {value!r}") from None
    if minimum is not None and value < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value}")
    return value


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_tuple(values: Any, name: str) -> tuple[Any, ...]:
    """The items of an ordered collection."""
    if type(values) is tuple:
        return values
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Set | Mapping)
    if not ordered or getattr(values, "ndim", 1) == 0:
        raise ArgumentError(f"{name} must be a list or tuple, not {values!r}")
    return tuple(values)


def as_ints(values: Any, name: str, *, minimum: int | None = None) -> tuple[int, ...]:
    return tuple(as_int(v, f"each of {name}", minimum=minimum) for v in as_tuple(values, name))


def as_messages(messages: Any, name: str) -> tuple[list[Any], list[int]]:
    """The arrays and the peers of a list of (array, peer)."""
    arrays, peers = [], []
    for message in messages if type(messages) is list else as_tuple(messages, name):
        if not isinstance(message, tuple | list) or len(message) != 2:
            raise ArgumentError(f"{name} must be a list of pairs; write each as (array, peer)")
        arrays.append(message[0])
        peers.append(as_int(message[1], "a peer"))
    return arrays, peers


def as_shape(shape: Any) -> tuple[int, ...]:
    return as_ints((shape,) if isinstance(shape, numbers.Number) else shape, "shape", minimum=0)


def as_position(value: Any, name: str, group_size: int) -> int:
    position = as_int(value, name)
    if not 0 <= position < group_size:
        raise ArgumentError(
            f"{name} {position} is not a position in a group of {group_size}; "
            f"use 0 to {group_size - 1} (positions, not world ranks)"
        )
    return position


def as_seconds(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number of seconds, not {value!r}")
    seconds: Any = value
    if not 0 < seconds < math.inf:
        raise ArgumentError(f"{name} must be positive and finite, not {value!r}")
    return float(min(seconds, NO_DEADLINE))


def as_timeout(value: Any) -> float:
    """Seconds, or None for no deadline, or `...` for the default."""
    if value is ...:
        return default_timeout()
    return NO_DEADLINE if value is None else as_seconds(value, "timeout")


def default_timeout(otherwise: float = 300.0) -> float:
    text = os.environ.get("COLLECTIVES_TIMEOUT", "").strip()
    if text.lower() == "none":
        return NO_DEADLINE
    try:
        return as_seconds(float(text), "timeout") if text else otherwise
    except ValueError:
        raise ArgumentError(
            f"COLLECTIVES_TIMEOUT is {text!r}; set it to a positive number of seconds, or to none"
        ) from None


def one_of(value: Any, choices: Collection[str], name: str) -> str:
    if isinstance(value, str) and value in choices:
        return str(value)
    nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    raise ArgumentError(f"unknown {name} {value!r}{hint}; use one of {', '.join(choices)}")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
