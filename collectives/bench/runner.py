"""Running benchmarks on a job's ranks, saving each row as it finishes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from collectives.bench.acceptance import FAIL, judge, with_floor
from collectives.bench.case import Benchmark
from collectives.bench.config.files import INPUT_SUFFIXES
from collectives.bench.costs import with_costs
from collectives.bench.errors import ConfigError
from collectives.bench.harness.job import Job, open_job
from collectives.bench.harness.machine import describe_run
from collectives.bench.results.display import Display
from collectives.bench.results.labels import counted
from collectives.bench.results.schema import (
    SAVED_STARTS,
    Results,
    ResultsError,
    Row,
    Skip,
    save_csv,
    save_json,
)
from collectives.bench.results.summary import with_speedups


@dataclass(frozen=True)
class Output:
    """Where rank 0 puts the results."""

    json: Path | None = None
    csv: Path | None = None
    progress: bool = False
    rows: bool = True

    def check(self, inputs: Sequence[Path]) -> None:
        """Refuse, before anything is measured, a path that would fail or destroy something."""
        taken = {path.resolve() for path in inputs}
        for path in filter(None, (self.json, self.csv)):
            if path.resolve() in taken:
                raise ResultsError(f"{path} is named twice, and would be overwritten; pick another")
            if path.exists() and not path.is_file():
                raise ResultsError(f"cannot save results as {path}; name an ordinary file")
            if _is_an_input(path):
                raise ResultsError(
                    f"{path} holds no results, and would be overwritten; name the file to save "
                    f"in, as in --json run.json"
                )
            taken.add(path.resolve())
            path.parent.mkdir(parents=True, exist_ok=True)

    def save(self, job: Job, results: Results, more_json: Mapping[str, object] = {}) -> None:
        """Write the files. A failure is raised on every rank, so that none is left waiting."""
        failure = None
        try:
            if self.json and job.world.rank == 0:
                save_json(results, self.json, more_json)
            if self.csv and job.world.rank == 0:
                save_csv(results, self.csv)
        except ResultsError as error:
            failure = str(error)
        if failure := job.gather(failure)[0]:
            raise ResultsError(failure)


def _is_an_input(path: Path) -> bool:
    """`--json model.hlo` is an easy slip, since the `--json` of `explain` takes no file."""
    if path.suffix.lower() not in INPUT_SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(start := file.read(64)) and not start.startswith(SAVED_STARTS)


def run_as_rank(
    backend: str, work: Callable[[Job], Results], *, tuned: bool, timeout: float | None = None
) -> None:
    """Do `work`. An error that all ranks share is raised on rank 0 alone."""
    with open_job(backend, tuned=tuned, timeout=timeout) as job:
        rank, failure = job.world.rank, None
        try:
            results = work(job)
            if results.failures:
                raise ResultsError("; ".join(results.failures))
            if not results.rows:
                raise ConfigError("nothing could be measured; the reasons are above")
            if wrong := results.wrong_rows:
                raise ResultsError(
                    f"wrong results in {wrong} of {counted(len(results.rows), 'row')}"
                )
            if results.run.get("verdict") == FAIL:
                raise ResultsError(" ".join(["not accepted.", *results.run["verdict_reasons"]]))
        except (ConfigError, ResultsError) as error:
            failure = error
    if failure and rank == 0:
        raise failure


def run_benchmarks(job: Job, benchmarks: Sequence[Benchmark], output: Output) -> Results:
    """Run each benchmark that suits the job's size. All ranks return the same rows."""
    size = job.world.size
    runnable = [benchmark for benchmark in benchmarks if benchmark.runs_on(size)]
    for benchmark in runnable:
        benchmark.case.check(job)
    results = Results(describe_run(job))
    for benchmark in benchmarks:
        if not benchmark.runs_on(size):
            counts = " or ".join(map(str, benchmark.ranks))
            results.skipped.append(Skip(benchmark.case.name, f"it runs only with -n {counts}"))

    steps = 1 + sum(benchmark.case.length() for benchmark in runnable)
    display = Display(steps, active=job.world.rank == 0, progress=output.progress, rows=output.rows)
    with display:
        display.describe(results.run)
        display.step([], results.skipped)
        for benchmark in runnable:
            _run_case(job, benchmark, results, display, output)
    results.complete = True
    if verdict := judge(results.rows, benchmarks, job.world.hosts):
        reasons = [*verdict.failures, *verdict.remarks]
        results.run |= {"verdict": verdict.word, "verdict_reasons": reasons}
    if results.rows:
        output.save(job, results)
    display.conclude(results)
    if verdict:
        display.pronounce(verdict)
    return results


def _run_case(
    job: Job, benchmark: Benchmark, results: Results, display: Display, output: Output
) -> None:
    first = len(results.rows)
    for outcomes in benchmark.case.run(job):
        rows = [with_floor(row, benchmark) for row in outcomes if isinstance(row, Row)]
        rows, new_skips = with_costs(rows, benchmark), results.add_skips(outcomes)
        results.rows[first:] = with_speedups([*results.rows[first:], *rows], benchmark.baselines)
        # An earlier run's files are replaced only once there is something to put in them.
        if results.rows:
            output.save(job, results)
        display.step([] if benchmark.case.has_total else rows, new_skips)
    if benchmark.case.has_total and results.rows[first:]:
        step = benchmark.case.total(job, results.rows[first:])
        results.run["notes"] += step.sentences()
        results.run.setdefault("step_us", {})[step.case] = step.total_us
        display.total(step)
