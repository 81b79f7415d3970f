"""The shared-memory kernels in native/."""

from collectives_runtime import extensions

kernels = extensions.load("shared_memory_kernels")
