"""Measuring which algorithm is fastest at each size, for a tuning profile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from collectives.bench.calls.case import CollectiveCase
from collectives.bench.case import Benchmark
from collectives.bench.contenders.library import CHECKED_MPI
from collectives.bench.errors import ConfigError
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.schema import REWRITTEN, Results, ResultsError, Row
from collectives.bench.runner import Output, run_benchmarks
from collectives.bench.sizes import format_size
from collectives.bench.workloads.workload import GATHERING, Workload
from collectives_runtime.algorithms.launch_dimensions import UNSHARED_BLOCKS
from collectives_runtime.algorithms.profiles import Choice, load_profile, save_profile

_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class TuningRequest:
    collectives: Sequence[str]
    sizes: Sequence[int]
    most_blocks: int | None = None


def run_tuning(job: Job, request: TuningRequest, output: Output) -> Results:
    """Measure, and save a profile unless a result was wrong."""
    if job.world.size == 1:
        raise ConfigError("one rank has nothing to tune; run with -n set to your groups' size")
    results = run_benchmarks(job, [_benchmark(job, request)], output)
    if job.world.rank == 0 and results.rows and not results.wrong_rows:
        save_choices(job.communicator.profile_key, results.rows)
    return results


def save_choices(key: str, rows: Sequence[Row]) -> None:
    """Times from a busy host replace no entry. Raises ResultsError if they would have."""
    earlier = profile.choices if (profile := load_profile(key)) else ()
    busy = {row.collective for row in rows if row.is_busy}
    unchanged = sorted(busy & {choice.collective for choice in earlier})
    if choices := [choice for choice in choose(rows) if choice.collective not in unchanged]:
        tuned = {choice.collective for choice in choices}
        kept = [choice for choice in earlier if choice.collective not in tuned]
        print(f"\n# Saved {save_profile(key, [*kept, *choices])}")
        for choice in choices:
            print(f"{choice.collective} up to {format_size(choice.max_bytes)}: {choice.algorithm}")
    if unchanged:
        raise ResultsError(
            f"the host was busy, so the profile keeps its entries for {', '.join(unchanged)}; "
            "tune again when it is quiet"
        )


def _benchmark(job: Job, request: TuningRequest) -> Benchmark:
    """Time the untuned choice beside all that could replace it."""
    if job.world.backend == "cuda":
        # A graph leaves out the cost of a launch, which would hide the kernels' differences.
        algorithms, schedule = ("auto", "sweep", "nccl"), RoundSchedule(timing="graph")
    else:
        # An input that never changes stays in a peer's cache, which would favour MPI.
        algorithms, schedule = ("auto", "shared-memory", CHECKED_MPI), RoundSchedule(REWRITTEN)
    workloads = [
        Workload(collective, np.dtype("float32"), size, schedule=schedule)
        for collective in request.collectives
        for size in request.sizes
    ]
    most_blocks = request.most_blocks or (None if job.shares_gpu else UNSHARED_BLOCKS)
    case = CollectiveCase("tune", workloads, algorithms, most_blocks=most_blocks)
    return Benchmark(case, baselines=("auto",))


def choose(rows: Sequence[Row]) -> list[Choice]:
    """Turn the rows of a tuning benchmark into ranges of size, each with its winner."""
    choices = []
    for _, of_collective in groupby(rows, lambda row: row.collective):
        winners = [
            _winner(list(same)) for _, same in groupby(of_collective, lambda r: r.asked_bytes)
        ]
        for _, same in groupby(_ranges(winners), lambda choice: choice.algorithm):
            choices.append(list(same)[-1])
    return choices


def _winner(rows: Sequence[Row]) -> Row:
    """The untuned choice stays unless another beats it by more than the noise, on a quiet host."""
    best = min(rows, key=lambda row: row.time_us)
    untuned = next(row for row in rows if row.algorithm == "auto")
    margin = max(_LEAST_GAIN, best.noise, untuned.noise)
    is_clear = best.time_us * (1 + margin) < untuned.time_us and not untuned.is_busy
    return best if is_clear else untuned


def _ranges(winners: Sequence[Row]) -> Iterator[Choice]:
    """Each winner holds to the geometric middle between its size and the next."""
    sizes = [_input_bytes(row) for row in winners]
    for row, size, following in zip(winners, sizes, [*sizes[1:], sizes[-1]], strict=True):
        algorithm = f"{row.ran}@{row.blocks}x{row.threads}" if row.blocks else row.ran
        limit = math.isqrt(size * following)
        yield Choice(row.collective, limit, "auto" if row.algorithm == "auto" else algorithm)


def _input_bytes(row: Row) -> int:
    return row.bytes // (row.ranks or 1) if row.collective in GATHERING else row.bytes
