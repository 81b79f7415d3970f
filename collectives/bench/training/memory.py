"""The GPU memory that one contender takes, while the others keep theirs in the same process."""

import statistics
from collections import Counter
from collections.abc import Callable

from collectives.bench.driver import Columns
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.job import Job


class GpuMemory:
    """Counts from when it is made. Every method is collective."""

    def __init__(self, job: Job, algorithm: str, call: Callable[[], object]) -> None:
        """`call` makes a collective, at which NCCL lets go of an earlier step's tensors."""
        self._job, self._algorithm, self._cuda = job, algorithm, torch_tensors(job).torch.cuda
        self._untracked_before = self._untracked()
        call()
        self._tensors_before = self._tensors("current")

    def reset_peak(self) -> None:
        self._cuda.reset_peak_memory_stats()

    def columns(self) -> Columns:
        # Groups outlive a step, so a back end still holds what it took for earlier ones.
        held: Counter[str] = self._job.once("memory of back ends", Counter)
        held[self._algorithm] += self._untracked() - self._untracked_before
        backend = max(0, held[self._algorithm])
        tensors = max(self._job.gather(self._tensors("peak") - self._tensors_before))
        return {"peak_bytes": tensors + backend, "backend_bytes": backend}

    def _tensors(self, statistic: str) -> int:
        # Unlike allocated bytes, these include freed tensors that wait for another stream.
        return self._cuda.memory_stats().get(f"active_bytes.all.{statistic}", 0)

    def _untracked(self) -> int:
        """The mean rank's memory outside PyTorch's allocator. The driver counts by GPU."""
        world = self._job.world
        self._cuda.synchronize()
        self._job.barrier()
        free, total = self._cuda.mem_get_info()
        cached = self._cuda.memory_reserved() + world.xp.get_default_memory_pool().free_bytes()
        own = (total - free) // world.topology.ranks_per_gpu - cached
        return round(statistics.fmean(self._job.gather(own)))
