"""Where in the user's code a rank is."""

import linecache
import sys
from types import CodeType, FrameType

_OUR_PACKAGES = ("collectives", "collectives_runtime", "contextlib")


def is_ours(frame: FrameType) -> bool:
    return _package(frame) in _OUR_PACKAGES


def user_frame() -> FrameType:
    """The innermost caller outside this library."""
    frame = sys._getframe(1)
    while frame.f_back and is_ours(frame):
        frame = frame.f_back
    return frame


def whereabouts(thread: int) -> str | None:
    """The line that another thread is running, outside this library and Python's own."""
    frame, innermost = sys._current_frames().get(thread), None
    while frame:
        if _package(frame) == "collectives_runtime":
            innermost = None  # what the runtime called, such as NumPy, is not the user's
        elif not (innermost or is_ours(frame) or _package(frame) in sys.stdlib_module_names):
            innermost = frame
        frame = frame.f_back
    return describe_source(innermost.f_code, innermost.f_lasti) if innermost else None


def line_number(code: CodeType, instruction: int) -> int:
    return next((n or 0 for start, end, n in code.co_lines() if start <= instruction < end), 0)


def describe_source(code: CodeType, instruction: int) -> str:
    """As "file:line: code"."""
    line = line_number(code, instruction)
    text = linecache.getline(code.co_filename, line).strip()
    return f"{code.co_filename}:{line}" + (f": {text}" if text else "")


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
