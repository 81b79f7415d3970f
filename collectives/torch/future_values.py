"""PyTorch finds the tensors in a Python future's value by pickling it, and has no hook for that.

DDP has it do so twice for each bucket, which took a fifth of the host's time for the whole call.
"""

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache
def spare_futures_the_pickling() -> None:
    """For a list of one tensor, with the same result. C++ keeps the function that it first finds,
    so this does nothing if a future of another's has come before."""
    jit: Any = torch._jit_internal
    by_pickling = jit._extract_tensors

    def extract_tensors(value: Any) -> Any:
        is_one = type(value) is list and len(value) == 1 and type(value[0]) is Tensor
        return value if is_one else by_pickling(value)

    jit._extract_tensors = extract_tensors
