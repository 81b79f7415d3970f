"""The work on one rank that surrounds the all-reduce: writing its input, and the add and norm."""

import ctypes
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.norms.operands import EPS, NormOperands
from collectives_runtime.algorithms.catalog import MAX_THREADS, PACKET, WARP
from collectives_runtime.arguments import ceil_div
from collectives_runtime.backends.cuda.kernels.compiler import HOPPER, KernelVariant, compile_module
from collectives_runtime.errors import ArgumentError

_HELD_PACKETS = 2
_WRITING_THREADS = 256


def local_kernels(job: Job, dtype: np.dtype) -> "_NumpyKernels | _CudaKernels":
    if job.world.backend != "cuda":
        return _NumpyKernels()
    return job.once(("local kernels", dtype), partial(_CudaKernels, job.device.xp, dtype))


def compile_local_kernels(dtype: np.dtype, architecture: int) -> bytes:
    # A whole path as the name gives a file of ours the runtime's headers and cache.
    name = str(Path(__file__).absolute().with_suffix(""))
    return compile_module(KernelVariant.reducing(name, dtype, "sum"), architecture)


class _NumpyKernels:
    def write_doubled(self, half: Any, x: Any) -> Action:
        return partial(np.add, half, half, out=x)

    def add_rms_norm(self, reduced: Any, operands: NormOperands) -> Action:
        """Return what takes the all-reduce's result to `normed` and `summed`."""
        weight = operands.weight.astype(np.float32)

        def call() -> None:
            wide = np.add(reduced, operands.residual, out=operands.summed).astype(np.float32)
            wide /= np.sqrt(np.vecdot(wide, wide)[:, None] / weight.size + EPS)
            np.multiply(wide, weight, out=operands.normed, casting="unsafe")

        return call


class _CudaKernels:
    def __init__(self, cupy: Any, dtype: np.dtype) -> None:
        from collectives_runtime.backends.cuda.device import driver

        self._launcher, self._stream = driver.Launcher, cupy.cuda.get_current_stream().ptr
        self._architecture = int(cupy.cuda.Device().compute_capability)
        cubin = compile_local_kernels(dtype, self._architecture)
        self._write = driver.load_function(cubin, "write_doubled")
        self._norm = driver.load_function(cubin, "add_rms_norm")

    def write_doubled(self, half: Any, x: Any) -> Action:
        packets = x.nbytes // PACKET
        grid = ceil_div(packets, _WRITING_THREADS), _WRITING_THREADS
        arguments = *_addresses(half, x), ctypes.c_uint64(packets)
        return partial(self._launcher(self._write, *grid, *arguments).launch, self._stream)

    def add_rms_norm(self, reduced: Any, operands: NormOperands) -> Action:
        _, residual, weight, normed, summed = operands
        packets = weight.nbytes // PACKET
        threads = WARP * ceil_div(packets, _HELD_PACKETS * WARP)
        if threads > MAX_THREADS:
            most = MAX_THREADS * _HELD_PACKETS * PACKET
            raise ArgumentError(f"the separate norm kernel takes rows of up to {most} bytes")
        launcher = self._launcher(
            self._norm,
            normed.shape[0],
            threads,
            *_addresses(reduced, residual, weight, normed, summed),
            ctypes.c_uint32(packets),
            ctypes.c_float(EPS),
            early=self._architecture >= HOPPER,
        )
        return partial(launcher.launch, self._stream)


def _addresses(*arrays: Any) -> list[ctypes.c_uint64]:
    return [ctypes.c_uint64(array.data.ptr) for array in arrays]
