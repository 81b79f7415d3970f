"""The little that a benchmark needs of the memory and processor under a back end."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from collectives.bench.sizes import parse_size
from collectives_runtime.errors import ArgumentError
from collectives_runtime.memory.available import available_bytes

Action = Callable[[], object]

# Each step needs the last, so one warp is busy for as long as we like, and touches no memory.
_BUSY_SOURCE = """
extern "C" __global__ void busy(long long steps, float* sink) {
  float x = threadIdx.x;
  for (long long step = 0; step < steps; ++step) x = fmaf(x, 0.999f, 1.0f);
  sink[threadIdx.x] = x;
}
"""
_BUSY_THREADS = 32


class HostDevice:
    xp: Any = np

    def __init__(self) -> None:
        caches = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        self.cache_bytes = max((parse_size(path.read_text()) for path in caches), default=32 << 20)

    def location(self) -> tuple[int, str]:
        """Return the device's number, and its address on the bus."""
        return 0, "0000:00:00"

    def free_bytes(self) -> int:
        return available_bytes()

    def synchronize(self) -> None:
        pass

    def two_streams(self) -> Sequence[Any]:
        raise ArgumentError("streams exist only on GPUs")

    def download(self, array: Any) -> np.ndarray:
        return array

    def upload(self, target: Any, source: np.ndarray) -> None:
        np.copyto(target, source)

    def capture(self, calls: Sequence[Action]) -> Action:
        """Return one call that runs all of `calls`: a graph, where there are graphs."""
        return lambda: [call() for call in calls]

    def seconds(self, call: Action) -> float:
        """Time the device's work on `call`, apart from any that was queued before it."""
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def busy_work(self, steps: int) -> Action:
        """Return arithmetic that holds one core or SM, and neither the GIL nor the memory bus."""
        return partial(np.add.reduce, np.broadcast_to(1.0, steps))


class CudaDevice:
    """Works on the current stream, which must not be the default: that cannot be captured."""

    def __init__(self, cupy: Any) -> None:
        self.xp = cupy
        self.cache_bytes = cupy.cuda.Device().attributes["L2CacheSize"]
        self._stream = cupy.cuda.get_current_stream()
        self._second_stream: Any = None
        self._start, self._end = cupy.cuda.Event(), cupy.cuda.Event()

    def location(self) -> tuple[int, str]:
        device = self.xp.cuda.Device()
        return device.id, device.pci_bus_id.partition(".")[0].lower()

    def free_bytes(self) -> int:
        return self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()

    def synchronize(self) -> None:
        self._stream.synchronize()
        if self._second_stream is not None:
            self._second_stream.synchronize()

    def two_streams(self) -> Sequence[Any]:
        """Return the usual stream and a second. `synchronize` waits for both."""
        if self._second_stream is None:
            self._second_stream = self.xp.cuda.Stream(non_blocking=True)
        return self._stream, self._second_stream

    def download(self, array: Any) -> np.ndarray:
        return array.get()

    def upload(self, target: Any, source: np.ndarray) -> None:
        target.set(source)
        self._stream.synchronize()  # The copy may still be reading `source`.

    def capture(self, calls: Sequence[Action]) -> Action:
        self._stream.begin_capture()
        try:
            for call in calls:
                call()
        finally:
            graph = self._stream.end_capture()
        graph.upload(self._stream)
        return lambda: graph.launch(self._stream)

    def seconds(self, call: Action) -> float:
        self._start.record(self._stream)
        call()
        self._end.record(self._stream)
        self._end.synchronize()
        return self.xp.cuda.get_elapsed_time(self._start, self._end) / 1e3

    def busy_work(self, steps: int) -> Action:
        kernel, sink = self._busy_kernel
        return partial(kernel, (1,), (_BUSY_THREADS,), (np.int64(steps), sink))

    @cached_property
    def _busy_kernel(self) -> tuple[Any, Any]:
        return self.xp.RawKernel(_BUSY_SOURCE, "busy"), self.xp.empty(_BUSY_THREADS, np.float32)


Device = HostDevice | CudaDevice


def repeat(device: Device, memory: Any, period: int) -> None:
    """Fill the bytes of `memory` with copies of its first `period`. No kernel is compiled."""
    while period < memory.size:
        length = min(period, memory.size - period)
        device.xp.copyto(memory[period : period + length], memory[:length])
        period += length


def tile(device: Device, memory: Any, pattern: np.ndarray) -> None:
    """Fill the bytes of `memory` with `pattern`, over and over."""
    head = pattern.view(np.uint8)[: memory.size]
    if head.size:
        device.upload(memory[: head.size], head)
        repeat(device, memory, head.size)
