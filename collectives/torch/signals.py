"""A script's signal handler runs after the call that it interrupts, as on PyTorch's own back ends.

Our waits come back to Python, which would run it there, and it may make a call of its own.
"""

import inspect
import signal
import sys
from _signal import getsignal  # type: ignore[import-not-found]  # signal's own takes 20 times as long
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from .wrappers import native, wrapped

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

#: Those that ask a job to stop or to save. An alarm is left alone: it is there to cut a wait short.
_SIGNALS = tuple(int(signal.Signals[f"SIG{n}"]) for n in ("TERM", "INT", "HUP", "USR1", "USR2"))
_handlers: list[Any] = []
_due: dict[int, Callable[..., Any]] = {}


class _Deferred:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if native.is_deferring():
            _due[number] = self._handler
        else:
            self._handler(number, frame)


def deferring_handlers(function: _Function) -> _Function:
    return wrapped(function, native.call_deferring, _HOOKS, function)


def with_handlers_deferred(kind: _Class) -> _Class:
    """In each of its own public methods."""
    for name, method in vars(kind).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(kind, name, deferring_handlers(method))
    return kind


def _wrap_handlers() -> None:
    for number in _SIGNALS:
        handler = getsignal(number)
        is_the_script_s = callable(handler) and handler is not signal.default_int_handler
        if is_the_script_s and not isinstance(handler, _Deferred):
            signal.signal(number, _Deferred(handler))
    _handlers[:] = map(getsignal, _SIGNALS)


def _run_due(error: BaseException | None) -> None:
    """After a call, which may have raised an `error`."""
    try:
        if error is not None:
            raise error
    finally:
        while _due:
            number = next(iter(_due))
            _due.pop(number)(number, sys._getframe().f_back)


#: As faults/native/wrappers.c reads them.
_HOOKS = getsignal, _SIGNALS, _handlers, _wrap_handlers, _due, _run_due
