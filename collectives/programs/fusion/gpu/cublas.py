"""A bare product through cuBLAS. CuPy's own wrappers refuse to run while a graph is captured."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from collectives.programs.array_type import HLO_NAMES
from collectives.programs.fusion.operands import Matrix, stored_matrices
from collectives.programs.fusion.plan import FusionPlan
from collectives.programs.fusion.reads import ProductShape
from collectives_runtime.errors import CollectiveError
from collectives_runtime.ops.numerics import arithmetic_dtype

_DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "c64": 4, "c128": 5, "bf16": 14}
# Neither allows TF32.
_COMPUTE_32F, _COMPUTE_64F = 68, 70
# The parts of a split sum stay in float32 until they are added.
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_WORKSPACE_BYTES = 32 << 20

_one_at_a_time = threading.Lock()


class CublasProduct:
    """Launches the product on the addresses of its inputs and its output."""

    def __init__(self, plan: FusionPlan) -> None:
        body = plan.tiled.body
        (dot,), program = body.results, plan.tiled.program(plan.tiled.regions[0])
        lhs, rhs = stored_matrices(program)
        assert lhs and rhs
        self._lhs, self._rhs, self._dtype = lhs, rhs, dot.dtype
        self._shape = ProductShape.of(dot)
        self._flipped = lhs.lines != program.axes[-2], rhs.within_line != program.axes[-1]
        self._scales = np.array([1, 0], arithmetic_dtype(dot.dtype))
        self._handle = _handle(cupy.cuda.Device().id)

        # cuBLAS loads a kernel on first use, which could wait for a collective that waits for us.
        arrays = [cupy.empty(x.type.nbytes, np.uint8) for x in (*body.parameters, dot)]
        self([x.data.ptr for x in arrays], cupy.cuda.get_current_stream().ptr)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        def operand(x: Matrix) -> tuple[Any, ...]:
            start = ctypes.c_void_p(addresses[x.slot] + x.start * x.dtype.itemsize)
            data_type = _DATA_TYPES[HLO_NAMES[x.dtype]]
            return start, data_type, x.line_stride, ctypes.c_int64(x.batch_stride)

        batch, m, n, k = self._shape
        one, zero = (ctypes.c_void_p(self._scales[i:].ctypes.data) for i in range(2))
        # From the stream's own pool, so products on other streams cannot share it.
        workspace = cupy.empty(_WORKSPACE_BYTES, np.uint8)
        with _one_at_a_time:
            _call("cublasSetStream_v2", self._handle, ctypes.c_void_p(stream))
            room = ctypes.c_void_p(workspace.data.ptr), ctypes.c_size_t(_WORKSPACE_BYTES)
            _call("cublasSetWorkspace_v2", self._handle, *room)
            # cuBLAS is column-major, so it is asked for the transpose: rhs first.
            _call(
                "cublasGemmStridedBatchedEx",
                self._handle,
                *map(int, reversed(self._flipped)),
                *(n, m, k, one),
                *operand(self._rhs),
                *operand(self._lhs),
                *(zero, ctypes.c_void_p(addresses[-1]), _DATA_TYPES[HLO_NAMES[self._dtype]]),
                *(n, ctypes.c_int64(m * n), batch),
                _COMPUTE_64F if self._scales.real.itemsize == 8 else _COMPUTE_32F,
                _DEFAULT_ALGORITHM,
            )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        explain = _library().cublasGetStatusName
        explain.restype = ctypes.c_char_p
        raise CollectiveError(f"{name} failed with {explain(status).decode()} ({status})")


@functools.cache
def _handle(device: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
    return handle
