"""The libraries whose arrays a benchmark passes to calls: the back end's own, and PyTorch."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives_runtime.errors import ArgumentError
from collectives_runtime.memory.interface import as_bytes


class NativeArrays:
    """NumPy or CuPy."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Any]:
        """Return the library's `empty`, bound to its arguments."""
        return partial(self._xp.empty, shape, dtype)

    def index(self, value: int | tuple[int, ...]) -> Any:
        """Return an integer array on the device, which is 0-d for one number."""
        return self._xp.asarray(np.array(value, np.int64))

    def view(self, memory: Any, dtype: np.dtype) -> Any:
        return memory.view(dtype)

    def device_bytes(self, array: Any) -> Any:
        """Return a dense array's bytes as a NumPy or CuPy view, to fill and check them."""
        return as_bytes(array)

    def stream_selector(self, stream: Any) -> Action:
        """Return what makes one of CuPy's streams current for the library."""
        return stream.use


class TorchTensors:
    """Tensors on the job's device. On a GPU, PyTorch's current stream becomes the job's."""

    def __init__(self, job: Job, torch: Any) -> None:
        self.torch, self._xp = torch, job.device.xp
        self.device = torch.device("cpu")
        if self._xp is not np:
            cuda = self._xp.cuda
            self.device = torch.device("cuda", cuda.Device().id)
            torch.cuda.set_device(self.device)
            # On CuPy's stream, work on tensors goes into the same graphs and under the same clock.
            self.stream_selector(cuda.get_current_stream())()
            job.cleanup.callback(torch.cuda.set_stream, torch.cuda.default_stream())

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], Any]:
        empty, kind, device = self.torch.empty, getattr(self.torch, dtype.name), self.device
        return lambda: empty(shape, dtype=kind, device=device)

    def index(self, value: int | tuple[int, ...]) -> Any:
        return self.torch.tensor(value, dtype=self.torch.int64, device=self.device)

    def view(self, memory: Any, dtype: np.dtype) -> Any:
        return memory.view(getattr(self.torch, dtype.name))

    def device_bytes(self, array: Any) -> Any:
        # Not by the runtime's conversion, so that the check does not depend on the code under test.
        if self._xp is np:
            return array.view(-1).view(self.torch.uint8).numpy()
        cuda, nbytes = self._xp.cuda, array.numel() * array.element_size()
        unowned = cuda.UnownedMemory(array.data_ptr(), nbytes, array, self.device.index)
        return self._xp.ndarray((nbytes,), np.uint8, cuda.MemoryPointer(unowned, 0))

    def stream_selector(self, stream: Any) -> Action:
        return partial(self.torch.cuda.set_stream, self.torch.cuda.ExternalStream(stream.ptr))


ArrayLibrary = NativeArrays | TorchTensors


def array_library(job: Job, kind: str) -> ArrayLibrary:
    """Return the library for a kind of array, or raise ArgumentError on every rank."""
    return torch_tensors(job) if kind == "tensor" else NativeArrays(job.device.xp)


def torch_tensors(job: Job) -> TorchTensors:
    """Load PyTorch, or raise ArgumentError on every rank. Every rank makes the first call."""
    return job.once("tensors", partial(_load_torch, job))


def _load_torch(job: Job) -> TorchTensors:
    with job.refusing_together():
        try:
            import torch
        except (ImportError, OSError) as error:
            cause = f"PyTorch cannot be imported ({error}); `pip install torch` adds it"
            raise ArgumentError(cause) from None
        if job.world.backend == "cuda" and not torch.cuda.is_available():
            raise ArgumentError(f"PyTorch {torch.__version__} cannot use the GPU")
    if "OMP_NUM_THREADS" not in os.environ:  # As under torchrun, or each would take every core.
        torch.set_num_threads(1)
    return TorchTensors(job, torch)
