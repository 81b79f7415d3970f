"""Has the times that a GPU's kernels take brought into the rank's record."""

import ctypes
import functools
import time

import cupy
from cupy.cuda import runtime

from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.compiler import KernelVariant
from collectives_runtime.faults.record import Record

from .memory import DeviceMemory


@functools.cache
def stamps_of(memory: DeviceMemory, record: Record) -> int:
    """The address of the GPU's ring. It is collected from now on, and is never freed."""
    with memory.streams.setting_up() as stream:
        stamps, copy = (
            cupy.cuda.Memory(abi.STAMPS_BYTES),
            cupy.cuda.alloc_pinned_memory(abi.STAMPS_BYTES),
        )
        runtime.memsetAsync(stamps.ptr, 0, abi.STAMPS_BYTES, stream.ptr)
        clock = ctypes.c_int64.from_address(copy.ptr)
        read_clock = memory.kernels.function(KernelVariant("setup"), "read_clock")
        memory.kernels.launch(read_clock, 1, ctypes.c_uint64(copy.ptr))
    collector = native.Collector(
        device=memory.streams.native,
        times=record.times_address,
        stamps=stamps.ptr,
        copy=copy.ptr,
        stream=stream.ptr,
        clock_offset=time.monotonic_ns() - clock.value,
        owner=(stamps, copy, stream, record),
    )
    record.collectors.append(collector)
    return stamps.ptr
