"""Loading fusions on the current GPU, and launching them on CuPy's current stream."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy

from collectives.programs.fusion.gpu.compiler import compile_kernel, compile_to_fit
from collectives.programs.fusion.gpu.cublas import CublasProduct
from collectives.programs.fusion.gpu.source import kernel_source
from collectives.programs.fusion.gpu.tensor_map import TensorMap
from collectives.programs.fusion.operands import ALIGNMENT
from collectives.programs.fusion.plan import FusionPlan
from collectives_runtime.backends.cuda.device import driver

_COMPILER_THREADS = 8


def load_on_gpu(plan: FusionPlan) -> Callable[..., None]:
    launch = CublasProduct(plan) if plan.cublas else TritonKernel(plan)
    return functools.partial(_run_aligned, launch)


def compile_all(plans: Sequence[FusionPlan]) -> None:
    capability = _capability()
    sources = [kernel_source(plan, capability) for plan in plans if not plan.cublas]
    distinct = {repr(source): source for source in sources}.values()
    with ThreadPoolExecutor(min(_COMPILER_THREADS, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(lambda source: compile_kernel(source, capability), distinct))


class TritonKernel:
    """Launches a generated kernel on the addresses of its inputs and its output."""

    def __init__(self, plan: FusionPlan) -> None:
        shared_bytes = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]
        source, compiled = compile_to_fit(plan, _capability(), shared_bytes)
        self._pointers = [ctypes.c_uint64() for _ in range(len(plan.tiled.body.parameters) + 1)]
        layouts = zip(source.descriptors, compiled.descriptor_layouts, strict=True)
        self._maps = [TensorMap(x.matrix, layout) for x, layout in layouts]
        # Triton adds two parameters, for scratch memory that these kernels never use.
        unused = ctypes.c_uint64(), ctypes.c_uint64()
        self._launcher = driver.Launcher(
            _function(compiled.cubin, source.name, compiled.shared_bytes, cupy.cuda.Device().id),
            plan.tiled.num_blocks,
            32 * plan.warps,
            *self._pointers,
            *(argument for tensor_map in self._maps for argument in tensor_map.arguments),
            *unused,
            shared_bytes=compiled.shared_bytes,
        )

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        for pointer, address in zip(self._pointers, addresses, strict=True):
            pointer.value = address
        for tensor_map in self._maps:
            tensor_map.point_at(addresses[tensor_map.matrix.slot])
        self._launcher.launch(stream)


def _run_aligned(launch: Callable[[Sequence[int], int], None], *inputs: Any, out: Any) -> None:
    """The rare array that starts off a 16-byte boundary goes through a copy."""
    stream = cupy.cuda.get_current_stream()
    arrays = [x if x.data.ptr % ALIGNMENT == 0 else cupy.empty_like(x) for x in (*inputs, out)]
    for staged, x in zip(arrays, inputs, strict=False):
        if staged is not x:
            staged.data.copy_from_device_async(x.data, x.nbytes, stream)
    launch([x.data.ptr for x in arrays], stream.ptr)
    if arrays[-1] is not out:
        out.data.copy_from_device_async(arrays[-1].data, out.nbytes, stream)


def _capability() -> int:
    return int(cupy.cuda.Device().compute_capability)


@functools.cache
def _function(cubin: bytes, name: str, shared_bytes: int, device: int) -> driver.Function:
    """A module is loaded once for each device, however many programs use it."""
    return driver.load_function(cubin, name, shared_bytes)
