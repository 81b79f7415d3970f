"""Dynamic slices: windows on a buffer, for collectives and for the user's own functions."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from collectives_runtime.errors import ArgumentError
from collectives_runtime.execution.address_computation import on_any_arrays
from collectives_runtime.memory.foreign import borrow, on_gpu
from collectives_runtime.memory.host import HostMemory
from collectives_runtime.memory.interface import Memory
from collectives_runtime.memory.tensors import is_tensor, lend_to_torch
from collectives_runtime.memory.windows import Window, owner_of, region_of

Out = TypeVar("Out")


def dynamic_slice(buffer: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Window:
    """A window on `buffer`, to pass as `x` or `out` of any call. Nothing is copied.

    A start is an int or a 0-d integer array, which may live on the GPU. It is read at each use,
    and clamped so that the window lies inside the buffer.
    """
    return Window(buffer, starts, sizes)


def call(fn: Callable[..., Any], *inputs: Any, out: Out) -> Out:
    """Run `fn(*arrays, out=array)` on windows or arrays, and return `out`.

    `fn` gets contiguous arrays that do not overlap its `out`, and tensors in place of tensors.

    >>> import numpy as np
    >>> x = np.arange(5)
    >>> _ = call(np.negative, dynamic_slice(x, (0,), (2,)), out=dynamic_slice(x, (9,), (2,)))
    >>> x
    array([ 0,  1,  2,  0, -1])
    """
    if not callable(fn):
        raise ArgumentError(f"call needs a function fn(*arrays, out=array), not {fn!r}")

    def in_kind(array: Any, operand: Any) -> Any:
        owner = owner_of(operand)
        return lend_to_torch(array, owner.dtype) if is_tensor(owner) else array

    def run(*arrays: Any, **result: Any) -> None:
        target = result["out"]
        returned = fn(*map(in_kind, arrays, inputs), out=in_kind(target, out))
        if target.size and getattr(returned, "shape", None) == target.shape:
            view = borrow(returned, "the result")
            if on_gpu(view) != on_gpu(target) or memory.address(view) != memory.address(target):
                raise ArgumentError(
                    "call: fn returned another array than its out, which would be lost; write it "
                    "with out[...] = result, and return out or None"
                )

    memory = _memory_of(out)
    on_any_arrays(run, memory)(*inputs, out=out)
    return out


def _memory_of(operand: Any) -> Memory:
    array = region_of(operand, "out").view
    if not on_gpu(array):
        return HostMemory()
    from collectives_runtime.backends.cuda.device.memory import device_memory

    return device_memory(array.device.id)
