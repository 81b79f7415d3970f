"""Wrapping a method without a Python frame, which would cost each call of a step microseconds."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

from collectives_runtime import extensions

_Function = TypeVar("_Function", bound=Callable[..., Any])

native = extensions.load("timing")


def wrapped(function: _Function, wrapper: Callable[..., Any], *first: Any) -> _Function:
    """Stands for `function`, and calls `wrapper` with the `first` arguments and then its own."""
    return cast(_Function, native.as_method(update_wrapper(partial(wrapper, *first), function)))
