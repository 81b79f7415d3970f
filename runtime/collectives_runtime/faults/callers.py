"""Where in the user's code a rank is."""

import functools
import gc
import linecache
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from collectives_runtime import extensions

_OUR_PACKAGES = ("collectives", "collectives_runtime", "contextlib")
_LIBRARIES = frozenset((*_OUR_PACKAGES, "torch", "threading", ""))  # "" is generated code


def is_ours(frame: FrameType) -> bool:
    return _package(frame) in _OUR_PACKAGES


@functools.cache
def _is_library(module: str) -> bool:
    """The benchmark calls us as a user's script does."""
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("collectives.bench.")


#: The innermost caller outside this library and PyTorch. A thread of autograd's has none, and works
#: for the main thread's `backward`. It can stand in for `sys._getframe`, and ignores the depth.
user_frame: Callable[..., FrameType] = extensions.load("timing").frame_finder(_is_library)


def whereabouts(thread: int) -> str | None:
    """The line that another thread is running, outside this library, PyTorch and Python's own."""
    frame, innermost = _frame_of(thread), None
    while frame:
        package = _package(frame)
        if package == "collectives_runtime":
            innermost = None  # what the runtime called, such as NumPy, is not the user's
        elif not (innermost or package in _LIBRARIES or package in sys.stdlib_module_names):
            innermost = frame
        frame = frame.f_back
    return describe_source(innermost.f_code, innermost.f_lasti) if innermost else None


def stack_of(thread: int) -> list[str]:
    """Another thread's, outermost first, down to where it has called us."""
    frame, lines = _frame_of(thread), list[str]()
    while frame:
        if _package(frame) == "collectives_runtime":
            lines.clear()
        elif not is_ours(frame) and _package(frame) != "runpy":
            code = frame.f_code
            lines.append(f"{code.co_name} at {describe_source(code, frame.f_lasti)}")
        frame = frame.f_back
    return lines[::-1]


def _frame_of(thread: int) -> FrameType | None:
    """Python 3.11 can deadlock if it collects garbage while it lists the threads."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames().get(thread)
    gc.disable()
    try:
        return sys._current_frames().get(thread)
    finally:
        gc.enable()


def line_number(code: CodeType, instruction: int) -> int:
    return next((n or 0 for start, end, n in code.co_lines() if start <= instruction < end), 0)


def describe_source(code: CodeType, instruction: int) -> str:
    """As "file:line: code"."""
    line = line_number(code, instruction)
    text = linecache.getline(code.co_filename, line).strip()
    return f"{code.co_filename}:{line}" + (f": {text}" if text else "")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
