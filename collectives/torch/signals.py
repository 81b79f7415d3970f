"""A script's signal handler runs after the call that it interrupts, as on PyTorch's own back ends.

Our waits come back to Python, which would run it there, and it may make a call of its own.
"""

import functools
import signal
import sys
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # signal's own takes 20 times as long
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: Those that ask a job to stop or to save. An alarm is left alone: it is there to cut a wait short.
_SIGNALS = tuple(int(signal.Signals[f"SIG{n}"]) for n in ("TERM", "INT", "HUP", "USR1", "USR2"))
_handlers: list[Any] = []
_due: dict[int, Callable[..., Any]] = {}


class _Deferred:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _is_in_call(sys._getframe()):
            _due[number] = self._handler
        else:
            self._handler(number, frame)


def deferring_handlers(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if [*map(getsignal, _SIGNALS)] != _handlers:
            _wrap_handlers()
        try:
            return function(*arguments)
        finally:
            if _due:
                _run_due()

    return cast(_Function, call)


def _wrap_handlers() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            handler = getsignal(number)
            is_the_script_s = callable(handler) and handler is not signal.default_int_handler
            if is_the_script_s and not isinstance(handler, _Deferred):
                signal.signal(number, _Deferred(handler))
        _handlers[:] = map(getsignal, _SIGNALS)


def _run_due() -> None:
    caller = sys._getframe(1).f_back
    if threading.current_thread() is threading.main_thread() and not _is_in_call(caller):
        while _due:
            number = next(iter(_due))
            _due.pop(number)(number, caller)


def _is_in_call(frame: FrameType | None) -> bool:
    while frame and frame.f_code is not _run_due.__code__:
        if frame.f_code is _CALL:
            return True
        frame = frame.f_back
    return False


_CALL = deferring_handlers(_is_in_call).__code__
