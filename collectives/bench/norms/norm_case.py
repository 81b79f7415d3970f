"""Timing `all_reduce_rms_norm` beside its rivals, with every result checked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from collectives.bench.cases.experiment import CHECKED_CALLS
from collectives.bench.errors import OutOfMemory
from collectives.bench.harness.devices import Call
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule, Subject, time_interleaved
from collectives.bench.implementations.library import in_turn
from collectives.bench.norms.contenders import Contender, NormSetup, build_contender, variants_of
from collectives.bench.norms.local_kernels import local_kernels
from collectives.bench.norms.operands import NormData, NormProblem
from collectives.bench.results.schema import Row, Skip
from collectives.bench.sizes import format_size
from collectives.bench.workloads.workload import bus_factor
from collectives_runtime.errors import ArgumentError

AFTER_COMPUTE = "after-compute"
METHODS = ("direct", AFTER_COMPUTE)
# Operands, what fills them, and room for PyTorch's buffers and for checking.
_ARRAYS_NEEDED = 10
# FlashInfer's workspace has so many inputs of each rank.
_WORKSPACE_INPUTS = 4


class _Entry(NamedTuple):
    """A contender that every rank can run."""

    contender: Contender
    #: Its names and what it ran, as fields of a row.
    fields: dict[str, Any]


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
        free = min(job.gather(job.free_bytes_per_rank()[0]))
        if (needed := arrays * self._largest.nbytes) > free:
            raise OutOfMemory(
                f"{self.name}: {self._largest.label} needs {format_size(needed)} on each rank, "
                f"and {format_size(free)} is free for each; use fewer rows"
            )

    def steps(self) -> int:
        return len(self.problems)

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        for problem in self.problems:
            if self.schedule.timing == "graph" and job.world.backend != "cuda":
                yield [Skip(self.name, "graph timing needs the cuda back end")]
                continue
            data = NormData(job, problem)
            with data.operands() as operands:
                setup = NormSetup(job, problem, operands, self._largest.nbytes)
                tried = [
                    self._try(setup, data, algorithm, variant)
                    for algorithm in self.algorithms
                    for variant in variants_of(algorithm)
                ]
                entries = [each for each in tried if isinstance(each, _Entry)]
                rows = list(self._measure(setup, data, entries))
            yield [*rows, *(each for each in tried if isinstance(each, Skip))]

    def _try(
        self, setup: NormSetup, data: NormData, algorithm: str, variant: str | None
    ) -> _Entry | Skip:
        """Make one call, which also compiles and loads what a graph cannot."""
        job, refusal = setup.job, None
        try:
            contender = build_contender(setup, algorithm, variant)
            _writer(setup, data.other_half, contender)()
            contender.call()
            ran = contender.describe()
        except ArgumentError as error:
            refusal = str(error)
        if refusal := job.first_obstacle(refusal):
            return Skip(f"{self.name}: {algorithm}", refusal)
        _finish(job)
        return _Entry(contender, {"algorithm": algorithm, "variant": variant, **ran})

    def _measure(self, setup: NormSetup, data: NormData, entries: list[_Entry]) -> Iterator[Row]:
        job, problem = setup.job, setup.problem
        runs, subjects, wrong = list(product(self.methods, entries)), [], []
        for method, (contender, _) in runs:
            write = _writer(setup, data.half, contender)
            call = in_turn(write, contender.call) if method == AFTER_COMPUTE else contender.call
            subjects.append(Subject([call], reset=write))
            repeats = CHECKED_CALLS if method == AFTER_COMPUTE or not contender.overwrites_x else 1
            # A call on other data comes first, so that what it leaves cannot pass for a result.
            _writer(setup, data.other_half, contender)()
            contender.call()
            data.poison(contender.operands)
            self._run_as_timed(job, [write] * (method != AFTER_COMPUTE) + [call] * repeats)
            wrong.append(data.count_wrong(contender.operands))
        totals = map(sum, zip(*job.gather(wrong), strict=True))
        timings = time_interleaved(job, subjects, self.schedule)
        _finish(job)
        for (method, entry), timing, total in zip(runs, timings, totals, strict=True):
            algbw = problem.nbytes / timing.time_us / 1e3
            yield Row(
                case=self.name,
                collective="all_reduce_rms_norm",
                shape=problem.label,
                bytes=problem.nbytes,
                dtype=problem.dtype.name,
                ranks=job.world.size,
                arrays=problem.arrays,
                timing=self.schedule.timing,
                method=method,
                algbw=algbw,
                busbw=algbw * bus_factor("all_reduce", job.world.size),
                wrong=total,
                **entry.fields,
                **timing.columns(),
            )

    def _run_as_timed(self, job: Job, calls: list[Call]) -> None:
        if self.schedule.timing == "graph":
            calls = [job.device.capture(calls)]
        for call in calls:
            call()
        _finish(job)


def _writer(setup: NormSetup, half: Any, contender: Contender) -> Call:
    return local_kernels(setup.job, setup.problem.dtype).write_doubled(half, contender.operands.x)


def _finish(job: Job) -> None:
    job.world.synchronize()
    job.device.synchronize()  # The group does not know of a peer's calls.
