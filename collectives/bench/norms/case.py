"""Timing `all_reduce_rms_norm` beside its contenders, with every result checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from collectives.bench.driver import Experiment
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.norms.contenders import NormSetup, contenders_named
from collectives.bench.norms.operands import NormData, NormProblem
from collectives.bench.results.schema import Row, Skip
from collectives.bench.workloads.workload import bus_factor

# Operands, what fills them, and room for PyTorch's buffers and for checking.
_ARRAYS_NEEDED = 11
# FlashInfer's workspace has so many inputs of each rank.
_WORKSPACE_INPUTS = 4


@dataclass(frozen=True)
class NormCase:
    name: str
    problems: Sequence[NormProblem]
    algorithms: Sequence[str]
    methods: Sequence[str]
    schedule: RoundSchedule

    @property
    def preferred_ranks(self) -> int | None:
        return None

    @property
    def _largest(self) -> NormProblem:
        return max(self.problems, key=lambda problem: problem.nbytes)

    def check(self, job: Job) -> None:
        arrays = _ARRAYS_NEEDED
        if "flashinfer" in self.algorithms and job.world.backend == "cuda":
            arrays += _WORKSPACE_INPUTS * job.world.size
        largest = self._largest
        job.check_fits(self.name, [(largest.label, arrays * largest.nbytes)], "use fewer rows")

    def steps(self) -> int:
        return len(self.problems)

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        for problem in self.problems:
            columns = {
                "case": self.name,
                "collective": "all_reduce_rms_norm",
                "shape": problem.label,
                "bytes": problem.nbytes,
                "dtype": problem.dtype.name,
                "arrays": problem.arrays,
            }
            factor = bus_factor("all_reduce", job.world.size)
            data = NormData(job, problem)
            with data.operands() as operands:
                setup = NormSetup(job, problem, data, operands, self._largest.nbytes)
                outcomes = Experiment(job, self.schedule, columns, factor).measure(
                    each
                    for method, algorithm in product(self.methods, self.algorithms)
                    for each in contenders_named(setup, algorithm, method)
                )
            yield outcomes
