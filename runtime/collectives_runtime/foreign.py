"""Arrays of other libraries, borrowed without a copy: PyTorch tensors and DLPack."""

import sys
from typing import Any

import numpy as np

from .errors import ArgumentError
from .numerics import as_dtype

#: A NumPy or CuPy array.
Array = Any

_DLPACK_CUDA = (2, 13)  # device and managed memory


def on_gpu(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def is_tensor(array: Any) -> bool:
    # Whoever holds a tensor has imported PyTorch, so we never need to.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def borrow(array: Any, name: str) -> Array:
    """A NumPy or CuPy array over the same memory."""
    if type(array) is np.ndarray or on_gpu(array):
        return array
    if isinstance(array, np.ndarray | np.generic) and not hasattr(array, "mask"):
        return np.asarray(array)
    try:
        if is_tensor(array):
            return _borrow_tensor(array)
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return _borrow_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ImportError) as error:
        raise ArgumentError(f"cannot use the memory of {name}: {error}") from None
    raise ArgumentError(
        f"{name} is a {type(array).__name__}, not a plain array; convert it with world.xp.asarray"
    )


def check_writable(owner: Any, array: Array) -> None:
    """Refuse an `out` that is immutable, or whose elements share memory."""
    if isinstance(array, np.ndarray):
        writable = array.flags.writeable and not isinstance(owner, np.generic)
    else:  # CuPy has no read-only flag, so ask the owner
        interface = None if owner is array or is_tensor(owner) else "__cuda_array_interface__"
        writable = not interface or not getattr(owner, interface, {"data": (0, False)})["data"][1]
    if writable and 0 in array.strides and array.size:
        writable = all(step or n == 1 for step, n in zip(array.strides, array.shape, strict=True))
    if not writable:
        raise ArgumentError("out is read-only; pass a writable array, or leave out unset")


def empty_tensor(like: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].empty(shape, dtype=like.dtype, device=like.device)


def lend_to_torch(array: Array, dtype: Any) -> Any:
    """A tensor of PyTorch's `dtype` over the memory of a dense array."""
    raw = sys.modules["torch"].from_dlpack(array.reshape(-1).view(np.uint8))
    return (
        raw.view(dtype).reshape(array.shape) if array.size else raw.to(dtype).reshape(array.shape)
    )


def _borrow_tensor(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    dtype = as_dtype(str(tensor.dtype).removeprefix("torch."))
    if tensor.is_conj() or tensor.is_neg():
        raise BufferError("it is a lazy view; call resolve_conj().resolve_neg() first")
    if tensor.is_cuda:
        import cupy

        strides = tuple(step * dtype.itemsize for step in tensor.stride())
        storage, device = tensor.untyped_storage(), tensor.device.index
        memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, device)
        pointer = cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * dtype.itemsize)
        return cupy.ndarray(tuple(tensor.shape), dtype, pointer, strides)
    if dtype.type.__module__ == np.__name__:
        return tensor.detach().numpy()
    # PyTorch does not know ml_dtypes, so these travel as integers of their width.
    return tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy().view(dtype)


def _borrow_dlpack(array: Any) -> Array:
    if array.__dlpack_device__()[0] in _DLPACK_CUDA:
        import cupy

        return cupy.from_dlpack(array)
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.type.__module__ != np.__name__:
        return np.asarray(array)  # NumPy's DLPack reader lacks bfloat16 and fp8
    return np.from_dlpack(array)
