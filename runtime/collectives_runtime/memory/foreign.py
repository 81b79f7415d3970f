"""Arrays of other libraries, borrowed without a copy: PyTorch tensors and DLPack."""

import ctypes
import sys
from numbers import Number
from typing import Any

import numpy as np

from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import ArrayInfo

from .tensors import borrow_tensor, is_tensor, numpy_dtype, tensor_shape

#: A NumPy or CuPy array.
Array = Any

_DLPACK_CUDA = (2, 13)  # device and managed memory
_DLPACK_READ_ONLY = 1


class _DlpackHeader(ctypes.Structure):
    """The start of a DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(
    ctypes.POINTER(_DlpackHeader), ctypes.py_object, ctypes.c_char_p
)(("PyCapsule_GetPointer", ctypes.pythonapi))


def on_gpu(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def borrow(array: Any, name: str) -> Array:
    """A NumPy or CuPy array over the same memory."""
    if type(array) is np.ndarray or on_gpu(array):
        return array
    if isinstance(array, np.ndarray | np.generic) and not hasattr(array, "mask"):
        return np.asarray(array)
    try:
        if is_tensor(array):
            return borrow_tensor(array)
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return _borrow_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ImportError) as error:
        raise ArgumentError(f"cannot use the memory of {name}: {error}") from None
    advice = "convert it with world.xp.asarray"
    if not (isinstance(array, Number | list | tuple | range) or hasattr(array, "__array__")):
        advice = "pass an array, or send any object with broadcast_object or all_gather_object"
    raise ArgumentError(f"{name} is a {type(array).__name__}, not a plain array; {advice}")


def inspect(array: Any, name: str) -> tuple[ArrayInfo, bool]:
    """An array's shape and type, and whether it is on a GPU. Quicker than borrowing a tensor."""
    if is_tensor(array):
        return ArrayInfo(tensor_shape(array), numpy_dtype(array.dtype)), array.is_cuda
    view = borrow(array, name)
    return ArrayInfo(view.shape, view.dtype), type(view) is not np.ndarray


def is_foreign(array: Any) -> bool:
    """Whether we know the array only through DLPack, so that its owner knows nothing of streams."""
    is_known = isinstance(array, np.ndarray) or on_gpu(array) or is_tensor(array)
    return not is_known and hasattr(array, "__dlpack__")


def check_writable(owner: Any, array: Array) -> None:
    """Refuse an `out` that is immutable, or whose elements share memory."""
    if isinstance(array, np.ndarray):
        writable = array.flags.writeable and not isinstance(owner, np.generic)
    else:  # CuPy has no read-only flag, so ask the owner
        writable = not is_foreign(owner) or lends_writably(owner)
    if not writable:
        raise ArgumentError("out is read-only; pass a writable array")
    if not array.flags.c_contiguous and _overlaps_itself(array):
        raise ArgumentError(
            "out has elements that share memory, as a broadcast view does, and so is read-only; "
            "pass a copy of it"
        )


def _overlaps_itself(array: Array) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    reach, is_nested = array.itemsize, True
    for stride, length in axes:
        is_nested &= stride >= reach
        reach += stride * (length - 1)
    if is_nested or not array.size:  # as in every slice or transpose of a dense array
        return False
    if reach < array.size * array.itemsize or not axes[0][0]:
        return True
    offsets = sum(np.ix_(*(np.arange(length) * stride for stride, length in axes)))
    return bool(np.diff(np.sort(offsets, axis=None)).min() < array.itemsize)


def lends_writably(owner: Any) -> bool:
    """NumPy's rule for DLPack: only version 1 can say that a write is allowed."""
    no_waiting = -1 if owner.__dlpack_device__()[0] in _DLPACK_CUDA else None
    try:
        capsule = owner.__dlpack__(stream=no_waiting, max_version=(1, 0))
        header = _capsule_pointer(capsule, b"dltensor_versioned").contents
    except (BufferError, RuntimeError, TypeError, ValueError):
        return False
    return not header.flags & _DLPACK_READ_ONLY


def _borrow_dlpack(array: Any) -> Array:
    if array.__dlpack_device__()[0] in _DLPACK_CUDA:
        import cupy

        return cupy.from_dlpack(array)
    dtype = getattr(array, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.type.__module__ != np.__name__:
        # NumPy's DLPack reader lacks bfloat16 and fp8. This may be a copy, so it is no `out`.
        view = np.asarray(array).view()
        view.flags.writeable = False
        return view
    return np.from_dlpack(array)
