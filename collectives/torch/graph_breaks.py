"""A call at which `torch.compile` breaks its graph runs as it is, as on a back end in C++.

Dynamo would otherwise go on to compile our Python. `torch.compiler.disable` would prevent that too,
but costs each eager call microseconds, and takes seconds to import.
"""

import inspect
from typing import Any

import torch


def keep_dynamo_out_of(*kinds: type) -> None:
    """Out of their methods, and all that those call."""
    frames: Any = torch._C._dynamo.eval_frame
    skipping = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for base in {base for kind in kinds for base in kind.__mro__}:
        for member in vars(base).values():
            if inspect.isfunction(method := inspect.unwrap(member)):
                frames.set_code_exec_strategy(method.__code__, skipping)
