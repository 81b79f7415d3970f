"""What the ranks do together before FlashInfer's kernels can run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from collectives.bench.harness.devices import tile
from collectives.bench.harness.job import Job
from collectives_runtime.backends.cuda.kernels.compiler import HOPPER
from collectives_runtime.errors import ArgumentError


def load_together(job: Job, load: Callable[[int], Any]) -> Any:
    """Return `load(architecture)`, or raise ArgumentError on every rank."""
    architecture = int(job.device.xp.cuda.Device().compute_capability)
    with job.refusing_together():
        if architecture < HOPPER:
            raise ArgumentError("FlashInfer's kernels need compute capability 9.0")
        try:
            return load(architecture)
        except OSError as error:
            raise ArgumentError(str(error)) from None


@contextmanager
def shared_bytes(job: Job, nbytes: int) -> Iterator[tuple[Any, list[int]]]:
    """Yield this rank's zeros, and the address of every rank's."""
    from collectives_runtime.backends.cuda.device.ipc import IpcMapping, allocate_exportable

    cupy, own = job.device.xp, allocate_exportable(nbytes)
    memory = cupy.ndarray((nbytes,), np.uint8, cupy.cuda.MemoryPointer(own, 0))
    tile(job.device, memory, np.zeros(1, np.uint8))
    job.device.synchronize()
    mapping = IpcMapping(own, job.world.rank, job.gather)
    yield memory, mapping.addresses
    # Not after an error, when peers may be gone and each of these would wait for them.
    job.device.synchronize()
    job.barrier()
    mapping.close()
