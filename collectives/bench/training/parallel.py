"""Timing a parallel training step on each back end, with our gradients checked against a peer's."""

import gc
import traceback
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from collectives.bench.case import ProblemCase
from collectives.bench.config.keys import COST_KEYS, dtype_among
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.driver import WARM_DRAW, Columns, Contender, Experiment, Prepared
from collectives.bench.harness.arrays import torch_tensors
from collectives.bench.harness.job import Job, recording_paused
from collectives.bench.harness.process_groups import ALONE, FAKE, TORCH_BACKENDS, process_group
from collectives.bench.harness.timing import RoundSchedule, Subject
from collectives.bench.results.schema import FAILED, TRAINING_STEP, Outcomes, Row, Skip
from collectives.bench.training.memory import GpuMemory
from collectives.bench.training.shapes import PARALLELISMS, MlpShape
from collectives.torch_plugin import NAME
from collectives_runtime.algorithms.launch_dimensions import resident_blocks
from collectives_runtime.algorithms.topology import Topology
from collectives_runtime.backends.cuda.nccl.settings import read_settings
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.wording import headline
from collectives_runtime.ops.numerics import FLOAT32
from collectives_runtime.ops.replica_groups import Groups

#: Our back end on a second world, by that one's options.
VARIANTS = {
    "dist-no-kernels": {"across_hosts": True},
    "dist-unrecorded": {"is_recorded": False},
    "dist-no-kernels-unrecorded": {"across_hosts": True, "is_recorded": False},
}
_BACKENDS = {ALONE: FAKE, **TORCH_BACKENDS, **dict.fromkeys(VARIANTS, NAME)}
# PyTorch's own back end, by the job's.
_PEERS = {"cuda": "dist-nccl", "host": "dist-gloo"}
# DDP lays its buckets out anew in the second.
_FIRST_STEPS = 2


class ParallelCase(ProblemCase[MlpShape]):
    collective, has_entries = TRAINING_STEP, False
    case_keys = ("calls", "warmup", *COST_KEYS)
    required_keys, optional_keys = ("layers", "width", "tokens"), ("dtype",)
    parse_algorithm, usual_algorithms = choice(_BACKENDS), (ALONE, *TORCH_BACKENDS)
    usual_schedule = RoundSchedule(times_tail=False)

    @staticmethod
    def read_problems(entry: YamlSection) -> list[MlpShape]:
        layers, width, tokens = (entry.value(k, integer(1), 0) for k in ParallelCase.required_keys)
        dtype = entry.value("dtype", dtype_among(("float32", "bfloat16")), FLOAT32)
        parallelisms = entry.values("parallelism", choice(PARALLELISMS))
        return [MlpShape(each, layers, width, tokens, dtype) for each in parallelisms]

    def check(self, job: Job) -> None:
        needs = []
        for shape in self.problems:
            # A lower bound: every contender's weights and gradients, and one's activations.
            needed = 2 * shape.weight_bytes * len(self.algorithms) + shape.activation_bytes
            shards = 1 if shape.parallelism in ("ddp", "experts") else job.world.size
            needs.append((shape.blocks, needed // shards))
        job.check_fits(self.name, needs)

    def measure(self, job: Job, problem: MlpShape) -> Outcomes:
        if obstacle := problem.obstacle(job.world.size):
            return [Skip(f"{self.name}: {problem.parallelism}", obstacle)]
        gc.collect()  # The last models are cycles, and must not go while memory is counted.
        # Alone is first, and so pays for what all share, such as cuBLAS's code and workspace.
        algorithms = sorted(self.algorithms, key=lambda algorithm: algorithm != ALONE)
        if job.world.backend == "cuda" and "dist-nccl" in algorithms:
            # NCCL's own start would count for the first of its users, so it counts for none.
            with suppress(ArgumentError):  # which the contender reports
                job.once("NCCL's start", partial(_connected_group, job, "dist-nccl", ()))
        return _StepExperiment(job, self, problem).measure_all(algorithms)


class _StepExperiment(Experiment):
    def __init__(self, job: Job, case: ParallelCase, shape: MlpShape) -> None:
        columns = case.columns(shape, shape.weight_bytes, tokens=shape.tokens)
        super().__init__(job, case.schedule, columns)
        self._shape, self._parallelism = shape, shape.parallelism
        self._peer, self._on_gpu = _PEERS[job.world.backend], job.world.backend == "cuda"
        self._steps: dict[str, Any] = {}

    def measure_all(self, algorithms: Sequence[str]) -> Outcomes:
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
        is_recorded = VARIANTS.get(algorithm, {}).get("is_recorded", True)
        setting: Any = nullcontext if is_recorded else recording_paused()
        device = torch_tensors(self.job).device
        process_group(self.job, _BACKENDS[algorithm])  # which refuses a missing back end
        try:
            from collectives.bench.training.steps import STEPS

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
            ran = f"{self._shape.blocks} blocks, {self._carrier(algorithm)}"
            return {"ran": ran, **(memory.columns() if memory else {})}

        count_wrong = partial(self._count_wrong, algorithm)
        subject = Subject([step.run], setting=setting)
        return Prepared(subject, describe, count_wrong, step.load, checked_calls=1)

    def _carrier(self, algorithm: str) -> str:
        if "across_hosts" in VARIANTS.get(algorithm, ()):
            return f"{NAME} through {'NCCL' if self._on_gpu else 'MPI'}"
        return "no communication" if algorithm == ALONE else _BACKENDS[algorithm]

    def _count_wrong(self, algorithm: str, draw: int, returned: list[Any]) -> int:
        if not self._is_checked(algorithm):
            return 0
        from collectives.bench.training.gradients import count_wrong

        peer = self._steps[self._peer]
        peer.load(draw)
        peer.run()
        return count_wrong(self._steps[algorithm].model, peer.model)


def _check_room_for_two_groups(topology: Topology) -> None:
    """PyTorch's NCCL groups know nothing of each other, and hang unless all their kernels fit."""
    most = resident_blocks(topology) // 2
    given = read_settings().get("NCCL_MAX_CTAS", "").strip()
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
