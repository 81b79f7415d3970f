"""Running a request on a job's ranks. Rank 0 prints each line as it is measured."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from collectives.bench.errors import ConfigError, OutOfMemory
from collectives.bench.harness.job import Job
from collectives.bench.harness.machine import describe_run
from collectives.bench.nccl_tests import OWN_NOTE
from collectives.bench.perf import table
from collectives.bench.perf.json_output import nccl_tests_keys, unused_path
from collectives.bench.perf.request import PerfRequest
from collectives.bench.results.caveats import busy_caveats
from collectives.bench.results.schema import Results, ResultsError, Row
from collectives.bench.runner import Output
from collectives.console import printable
from collectives_runtime.errors import ArgumentError

#: By the value of -a, how the ranks' times become one.
_AVERAGES: tuple[Callable[[list[float]], float], ...] = (
    lambda times: times[0],
    statistics.fmean,
    min,
    max,
)
# Free memory changes while we run, and the back end takes some too.
_HEADROOM = 1.25
_SECONDS_BETWEEN_SAVES = 1.0


def run_perf(job: Job, asked: PerfRequest, json: Path | None) -> Results:
    def say(lines: Iterable[str]) -> None:
        if job.world.rank == 0:
            print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)

    def save() -> float:
        output.save(job, results, nccl_tests_keys(request, ranks, results) if json else {})
        return time.monotonic() + _SECONDS_BETWEEN_SAVES

    if asked.replays and job.world.backend != "cuda":
        raise ConfigError("perf: cannot honour -G: CUDA graphs need GPUs, and this job is on CPUs")
    try:
        request = _within_memory(job, asked)
        case = request.case(job.world.size, request.sizes)
    except ArgumentError as error:  # Every rank has it.
        raise ConfigError(str(error)) from None
    results, output = Results(describe_run(job)), Output(json and unused_path(json))
    output.save(job, results)  # A file that cannot be written must not cost a whole table.
    ranks = job.gather(_rank_info(job, request, results.run["device"]))

    say([f"# Writing JSON output to {output.json}"] if json else [])
    say(table.opening(asked, job.world.backend, ranks))
    if request.last < asked.last:
        say(["#", f"# Reducing maxBytes to {request.last} due to memory limitation"])
    say(f"{OWN_NOTE} {note}" for note in results.run["notes"])
    say(table.column_names(request.timestamps))
    next_save = 0.0
    for cycle in range(1, request.cycles + 1) if request.cycles else count(1):
        placements = case.run(job)
        for out_of_place in placements:
            outcomes = [*out_of_place, *next(placements)]
            say(f"# Skipped: {skip.reason}" for skip in results.add_skips(outcomes))
            if len(rows := [row for row in outcomes if isinstance(row, Row)]) == len(outcomes):
                results.rows += [_averaged(row, request.average) for row in rows]
                say([table.line(results.rows[-2:], request.timestamps)])
                if json and job.gather(time.monotonic() > next_save)[0]:
                    next_save = save()
        if not results.rows:
            return results
        results.complete = cycle == request.cycles
        save()

    totals = table.Totals.of(results.rows, request.min_busbw)
    say(_group_lines(results.rows))
    say(f"{OWN_NOTE} {caveat}" for caveat in busy_caveats(results))
    say(table.closing(request, totals))
    if totals.fast_enough is False:
        raise ResultsError(
            f"the average bus bandwidth, {totals.busbw:.3g} GB/s, is over 10% below "
            f"NCCL_TESTS_MIN_BW={request.min_busbw:g}"
        )
    return results


def _within_memory(job: Job, request: PerfRequest) -> PerfRequest:
    """As nccl-tests does, lower the largest size to what fits."""
    while True:
        largest = int(_HEADROOM * request.last)
        try:
            request.case(job.world.size, [largest]).check(job)
        except OutOfMemory:
            if request.last <= 1:
                raise
            request = request.up_to(1 << (request.last - 1).bit_length() - 1)
        else:
            return request


def _rank_info(job: Job, request: PerfRequest, name: str) -> table.RankInfo:
    rank = job.world.rank
    place = job.world.hosts[rank], *job.device.location()
    return table.RankInfo(rank, request.colour(rank), os.getpid(), *place, name)


def _averaged(row: Row, average: int) -> Row:
    time_us = _AVERAGES[average](list(row.ranks_us.values()))
    gain = row.time_us / time_us
    return replace(row, time_us=time_us, algbw=row.algbw * gain, busbw=row.busbw * gain)


def _group_lines(rows: Sequence[Row]) -> Iterator[str]:
    for group in rows[0].busbw_by_group:
        mean = statistics.fmean(row.busbw_by_group[group] for row in rows)
        yield f"# Ranks {group} averaged {mean:g} GB/s of bus bandwidth"
