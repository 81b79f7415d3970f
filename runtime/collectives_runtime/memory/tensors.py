"""PyTorch's tensors. Whoever holds one has imported PyTorch, so we never need to."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import as_dtype

Function = TypeVar("Function", bound=Callable[..., Any])


def is_tensor(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def untraced(function: Function) -> Function:
    """Keeps `torch.compile` out of a function, whose NumPy it would take for the user's."""
    disabled = None

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        nonlocal disabled
        if not disabled and "torch._dynamo" in sys.modules:  # which takes seconds to import
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*arguments, **options)

    return cast(Function, call)


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype:
    """For one of PyTorch's."""
    try:
        return as_dtype(str(dtype).removeprefix("torch."))
    except ArgumentError:
        raise ArgumentError(
            f"tensors of {dtype} are not supported; convert to another type, or dequantize() first"
        ) from None


def tensor_shape(tensor: Any) -> tuple[int, ...]:
    """Every use of a tensor starts here. Under `torch.jit.trace` its lengths are tensors."""
    if _is_traced():
        raise ArgumentError(
            "the trace would leave out this call; use torch.compile and the calls of "
            "collectives.torch, or make the call outside the traced function"
        )
    if tensor.is_nested:
        raise ArgumentError(
            "a nested tensor has no one shape; pass its values(), or call to_padded_tensor() first"
        )
    return tuple(tensor.shape)


def empty_tensor(like: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """On the device of the tensor `like`."""
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device=like.device)


def mark_written(array: Any) -> None:
    """So that `backward` refuses a tensor that it saved earlier, as after any in-place op."""
    if is_tensor(array):
        sys.modules["torch"].autograd.graph.increment_version(array)


def borrow_tensor(tensor: Any) -> Any:
    """A NumPy or CuPy array over the same memory, valid until the storage is resized.

    `Tensor.numpy()` would forbid resizing for good, which is how FSDP frees a parameter.
    """
    dtype, shape = numpy_dtype(tensor.dtype), tensor_shape(tensor)
    if tensor.layout != sys.modules["torch"].strided:
        raise BufferError(f"its layout is {tensor.layout}; call to_dense() first")
    if tensor.is_conj() or tensor.is_neg():
        raise BufferError("it is a lazy view; call resolve_conj().resolve_neg() first")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise BufferError(f"it is on {tensor.device}; move it to the CPU or to this rank's GPU")
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    if tensor.numel():
        _check_storage(tensor, sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
    if tensor.is_cuda:
        import cupy

        storage, device = tensor.untyped_storage(), tensor.device.index
        memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, device)
        pointer = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * dtype.itemsize)
        return cupy.ndarray(shape, dtype, pointer, strides)
    if not tensor.numel():
        return np.empty(shape, dtype)
    return np.asarray(_Elements(tensor, shape, strides, dtype.itemsize)).view(dtype)


def _is_traced() -> bool:
    torch = sys.modules["torch"]
    return bool(
        torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def _check_storage(tensor: Any, last_byte_offset: int) -> None:
    if not (tensor.data_ptr() and (storage := tensor.untyped_storage()).data_ptr()):
        raise BufferError(
            "it has none of its own, or its storage was freed; pass the local tensor that holds "
            "its elements"
        )
    needed = (tensor.storage_offset() + 1) * tensor.itemsize + last_byte_offset
    if needed > storage.nbytes():
        raise BufferError(f"its storage has shrunk to {storage.nbytes()} bytes; it needs {needed}")


def lend_to_torch(array: Any, dtype: Any) -> Any:
    """A tensor of PyTorch's `dtype` over the memory of a dense array."""
    raw = sys.modules["torch"].from_dlpack(array.reshape(-1).view(np.uint8))
    return (
        raw.view(dtype).reshape(array.shape) if array.size else raw.to(dtype).reshape(array.shape)
    )


class _Elements:
    """Untyped, because NumPy's array interface has no names for bfloat16 and fp8."""

    def __init__(
        self, tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
    ) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
        }
