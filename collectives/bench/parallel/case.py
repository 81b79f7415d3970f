"""Timing a parallel training step on each back end, with our gradients checked against a peer's."""

import gc
import os
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from collectives.bench.driver import WARM_DRAW, Columns, Contender, Experiment, Prepared
from collectives.bench.harness.arrays import torch_tensors, training_tensors
from collectives.bench.harness.job import Job
from collectives.bench.harness.process_groups import FAKE, TORCH_BACKENDS, process_group
from collectives.bench.harness.timing import RoundSchedule, Subject
from collectives.bench.parallel.memory import GpuMemory
from collectives.bench.parallel.shape import MlpShape
from collectives.bench.results.schema import FAILED, TRAINING_STEP, Row, Skip
from collectives.bench.training.case import ALONE
from collectives.torch_plugin import NAME
from collectives_runtime.algorithms.launch_dimensions import resident_blocks
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.wording import headline
from collectives_runtime.ops.replica_groups import Groups

#: Our back end on a second world, by that one's options.
VARIANTS = {
    "dist-no-kernels": {"across_hosts": True},
    "dist-unrecorded": {"is_recorded": False},
    "dist-no-kernels-unrecorded": {"across_hosts": True, "is_recorded": False},
}
_BACKENDS = {ALONE: FAKE, **TORCH_BACKENDS, **dict.fromkeys(VARIANTS, NAME)}
ALGORITHMS = tuple(_BACKENDS)
# PyTorch's own back end, by the job's.
_PEERS = {"cuda": "dist-nccl", "host": "dist-gloo"}
# DDP lays its buckets out anew in the second.
_FIRST_STEPS = 2


@dataclass(frozen=True)
class ParallelCase:
    name: str
    shape: MlpShape
    parallelisms: Sequence[str]
    algorithms: Sequence[str]
    schedule: RoundSchedule

    @property
    def preferred_ranks(self) -> int | None:
        return None

    def check(self, job: Job) -> None:
        # A lower bound: every contender's weights and gradients, and one's activations.
        shards = 1 if {"ddp", "experts"} & set(self.parallelisms) else job.world.size
        models = 2 * self.shape.weight_bytes * len(self.algorithms)
        needed = (models + self.shape.activation_bytes) // shards
        job.check_fits(self.name, [(self.shape.label, needed)])

    def steps(self) -> int:
        return len(self.parallelisms)

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        # Alone is first, and so pays for what all share, such as cuBLAS's code and workspace.
        algorithms = sorted(self.algorithms, key=lambda algorithm: algorithm != ALONE)
        for parallelism in self.parallelisms:
            if obstacle := self.shape.obstacle(parallelism, job.world.size):
                yield [Skip(f"{self.name}: {parallelism}", obstacle)]
                continue
            gc.collect()  # The last models are cycles, and must not go while memory is counted.
            yield _StepExperiment(job, self, parallelism).measure_all(algorithms)


class _StepExperiment(Experiment):
    def __init__(self, job: Job, case: ParallelCase, parallelism: str) -> None:
        columns = {
            "case": case.name,
            "collective": TRAINING_STEP,
            "shape": parallelism,
            "tokens": case.shape.tokens,
            "bytes": case.shape.weight_bytes,
            "dtype": case.shape.dtype.name,
        }
        super().__init__(job, case.schedule, columns)
        self._shape, self._parallelism = case.shape, parallelism
        self._peer, self._on_gpu = _PEERS[job.world.backend], job.world.backend == "cuda"
        self._steps: dict[str, Any] = {}

    def measure_all(self, algorithms: Sequence[str]) -> list[Row | Skip]:
        outcomes = self.measure(
            Contender(each, partial(self._prepare, each)) for each in algorithms
        )
        if self._on_gpu and self._steps:
            torch_tensors(self.job).torch.cuda.empty_cache()  # The next step has other streams.
        return outcomes

    def relate(self, rows: list[Row]) -> list[Row]:
        peak = next((row.peak_bytes for row in rows if row.algorithm == self._peer), None)
        return [
            replace(
                row,
                checked=self._is_checked(row.algorithm),
                peak_share=row.peak_bytes / peak
                if peak and row.peak_bytes and row.algorithm != self._peer
                else None,
            )
            for row in rows
        ]

    def _is_checked(self, algorithm: str) -> bool:
        return _BACKENDS[algorithm] == NAME and self._peer in self._steps

    def _prepare(self, algorithm: str) -> Prepared:
        if _BACKENDS[algorithm] == "gloo" and self._on_gpu:
            raise ArgumentError("Gloo is compared on these steps on CPUs only")
        if _BACKENDS[algorithm] == "nccl" and self._parallelism == "hsdp" and self._on_gpu:
            _check_room_for_two_groups(self.job.world.topology)
        device = training_tensors(self.job).device
        process_group(self.job, _BACKENDS[algorithm])  # which refuses a missing back end
        try:
            from collectives.bench.parallel.steps import STEPS

            group_among = partial(_connected_group, self.job, algorithm)
            in_world = partial(group_among, (tuple(range(self.job.world.size)),))
            memory = GpuMemory(self.job, algorithm, in_world) if self._on_gpu else None
            step = STEPS[self._parallelism](self._shape, device, group_among)
            step.load(WARM_DRAW)
            for _ in range(_FIRST_STEPS):
                step.run()
        except Exception as error:  # of any type, from deep in PyTorch; the other rows go on
            traceback.print_exc()
            raise ArgumentError(f"{FAILED} in {self._parallelism}: {headline(error)}") from None
        self._steps[algorithm] = step
        if memory:
            memory.reset_peak()

        def describe() -> Columns:
            ran = f"{self._shape.label} blocks, {self._carrier(algorithm)}"
            return {"ran": ran, **(memory.columns() if memory else {})}

        count_wrong = partial(self._count_wrong, algorithm)
        return Prepared(Subject([step.run]), describe, count_wrong, step.load, checked_calls=1)

    def _carrier(self, algorithm: str) -> str:
        if "across_hosts" in VARIANTS.get(algorithm, ()):
            return f"{NAME} through {'NCCL' if self._on_gpu else 'MPI'}"
        return "no communication" if algorithm == ALONE else _BACKENDS[algorithm]

    def _count_wrong(self, algorithm: str, draw: int, returned: list[Any]) -> int:
        if not self._is_checked(algorithm):
            return 0
        peer = self._steps[self._peer]
        peer.load(draw)
        peer.run()
        return self._steps[algorithm].count_wrong(peer)


def _check_room_for_two_groups(topology: Topology) -> None:
    """PyTorch's NCCL groups know nothing of each other, and hang unless all their kernels fit."""
    most = resident_blocks(topology) // 2
    given = os.environ.get("NCCL_MAX_CTAS", "")
    if topology.ranks_per_gpu > 1 and not (given.isdigit() and int(given) <= most):
        raise ArgumentError(f"on a shared GPU, HSDP on NCCL needs NCCL_MAX_CTAS={most} or less")


def _connected_group(job: Job, algorithm: str, groups: Groups) -> Any:
    """A group's first call connects it. In a step, another group's kernels could be waiting."""
    tensors, backend = torch_tensors(job), _BACKENDS[algorithm]
    group = process_group(job, backend, groups, **VARIANTS.get(algorithm, {}))
    tensors.torch.distributed.all_reduce(tensors.torch.ones(1, device=tensors.device), group=group)
    job.device.synchronize()
    job.barrier()
    return group
