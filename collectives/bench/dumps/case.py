"""A benchmark of the distinct collectives in one step of an HLO dump."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from collectives.bench.calls.case import CollectiveCase
from collectives.bench.case import Benchmark, Case
from collectives.bench.config.keys import Overrides
from collectives.bench.dumps.scaling import scaled, whole_bytes
from collectives.bench.errors import ConfigError, OutOfMemory
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.schema import Outcomes, Row, Skip
from collectives.bench.results.step import StepLine, TimedStep
from collectives.bench.sizes import format_size
from collectives.bench.workloads.workload import RAGGED, Workload
from collectives.programs.hlo.files import read_hlo_text
from collectives.programs.hlo.survey import DumpedCollective, Survey, distinct_collectives
from collectives_runtime.errors import CollectiveError
from collectives_runtime.ops.calls import ArrayInfo

# More ranks than this, and than there are cores, are started only when they are asked for.
_MOST_UNASKED_RANKS = 8
# A call's operands and the copies that check it take five times its size.
_FREE_BYTES_PER_BYTE = 8
# Beyond the caches a CPU's time is in proportion to the bytes, so more would only take longer.
_MOST_SCALED_HOST_BYTES = 64 << 20
_MOST_REASONS = 3


def read_dump(path: Path, overrides: Overrides, *, ranks: int | None, scale: bool) -> Benchmark:
    if overrides != Overrides(warmup=overrides.warmup, calls=overrides.calls):
        raise ConfigError(f"{path}: a dump fixes sizes, types and operators; drop -b -e -f -d -o")
    try:
        survey = distinct_collectives(read_hlo_text(path), ranks)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except CollectiveError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not survey.collectives:
        reasons, more = survey.skipped[:_MOST_REASONS], len(survey.skipped) - _MOST_REASONS
        reasons += [f"and {more} more"] * (more > 0)
        raise ConfigError("; ".join([f"{path} has no collective to time", *reasons]))
    return Benchmark(DumpCase(str(path), survey, overrides.schedule(RoundSchedule()), scale))


@dataclass(frozen=True)
class DumpCase(Case):
    survey: Survey
    schedule: RoundSchedule
    scale: bool = False
    has_total = True

    @property
    def preferred_ranks(self) -> int | None:
        most = max(_MOST_UNASKED_RANKS, len(os.sched_getaffinity(0)))
        return self.survey.ranks if 1 < self.survey.ranks <= most and not self.scale else None

    def length(self) -> int:
        return len(self.survey.collectives) + 1

    def check_size(self, size: int) -> None:
        needed = self.survey.ranks
        if needed > size and not self.scale:
            raise ConfigError(
                f"{self.name} is for {needed} ranks, and this job has {size}; add --scale to time "
                f"its collectives on {size}, or run it with -n {needed}"
            )

    def check(self, job: Job) -> None:
        self.check_size(job.world.size)
        try:
            self._case(job).check(job)
        except OutOfMemory:
            largest = format_size(max(map(whole_bytes, self.survey.collectives)))
            raise OutOfMemory(
                f"{self.name}: a collective of {largest} does not fit in this job's free memory; "
                "add --scale to time it at a size that does"
            ) from None

    def run(self, job: Job) -> Iterator[Outcomes]:
        yield from self._case(job).run(job)
        yield [Skip(self.name, reason) for reason in self.survey.skipped]

    def total(self, job: Job, rows: Sequence[Row]) -> TimedStep:
        by_label, lines = {row.shape: row for row in rows}, []
        for x, workload in zip(self.survey.collectives, self._case(job).workloads, strict=True):
            if row := by_label.get(workload.label):
                lines.append(StepLine(row, x.name, x.count, whole_bytes(x), x.group_size))
        untimed = len(self.survey.collectives) - len(lines) + len(self.survey.skipped)
        return TimedStep(self.name, lines, untimed, self.survey.uncounted)

    def _case(self, job: Job) -> CollectiveCase:
        """Collective when first called, since free memory decides the scale."""

        def fit() -> CollectiveCase:
            dumped = timed = self.survey.collectives
            if self.scale:
                most_bytes = _most_bytes(job)
                timed = [scaled(x, job.world.size, most_bytes) for x in dumped]
            return CollectiveCase(self.name, list(map(self._workload, dumped, timed)))

        return job.once(("dump", self.name), fit)

    def _workload(self, dumped: DumpedCollective, x: DumpedCollective) -> Workload:
        label = f"{x.name} {ArrayInfo(x.shape, x.dtype)} x{x.count}" + ", scaled" * (x != dumped)
        is_ragged = x.kind == RAGGED  # data decides its routes, so the benchmark draws some
        return Workload(
            x.kind,
            x.dtype,
            size=whole_bytes(x) if is_ragged else None,
            tokens=x.shape[0] if is_ragged else None,
            shape=x.shape,
            label=label,
            options=x.options,
            groups=x.groups,
            schedule=self.schedule,
        )


def _most_bytes(job: Job) -> int:
    """A power of two, so that runs with about as much free memory time the same sizes."""
    free = int(np.min(job.gather(job.free_bytes_per_rank())))
    fitting = 1 << max(0, (free // _FREE_BYTES_PER_BYTE).bit_length() - 1)
    return fitting if job.world.backend == "cuda" else min(fitting, _MOST_SCALED_HOST_BYTES)
