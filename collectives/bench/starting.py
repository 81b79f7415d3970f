"""Deciding whether this process is a rank, or the one that starts the ranks."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence

from collectives.bench.case import Benchmark
from collectives.bench.errors import ConfigError
from collectives.launch import launch
from collectives_runtime.backends.cuda.device.discovery import visible_gpus
from collectives_runtime.bootstrap.launchers import launcher_size

# Set for the ranks that we start: "terminal" or "log". Their own output is the launcher's pipe.
_OUTPUT_VARIABLE = "COLLECTIVES_BENCH_OUTPUT"
RANKS_HELP = "-n counts ranks, as for mpirun; nccl-tests' -n is --iters here"


def common_backend(benchmarks: Sequence[Benchmark]) -> str:
    named = {b.backend: b.case.name for b in benchmarks if b.backend != "auto"}
    if len(named) > 1:
        wishes = " and ".join(f"{name} is for {backend}" for backend, name in named.items())
        raise ConfigError(f"one run has one back end, but {wishes}; run them apart")
    return next(iter(named), "auto")


def default_ranks(benchmarks: Sequence[Benchmark], backend: str) -> int:
    """One rank a GPU and at least two, unless the benchmarks need another number."""
    usual = max(2, 0 if backend == "host" else len(visible_gpus()))

    def wanted(benchmark: Benchmark) -> int:
        count = benchmark.case.preferred_ranks or usual
        return count if benchmark.runs_on(count) else benchmark.ranks[0]

    return max(map(wanted, benchmarks), default=usual)


def become_ranks(ranks: int | None, benchmarks: Sequence[Benchmark], backend: str) -> None:
    """Return in a rank. Any other process runs this command on new ranks, and exits as they do."""
    size = launcher_size()
    if is_started_rank() or (size and ranks in (None, size)):
        return
    if size and size > 1:
        hint = f" ({RANKS_HELP})" if benchmarks else ""  # Only `bench` has --iters.
        raise ConfigError(f"-n {ranks} was given to a job of {size} ranks; drop it{hint}")
    ranks = ranks or default_ranks(benchmarks, backend)
    for benchmark in benchmarks:
        benchmark.case.check_size(ranks)
    if ranks == 1:
        return
    os.environ[_OUTPUT_VARIABLE] = "terminal" if sys.stdout.isatty() else "log"
    os.environ["COLUMNS"] = str(shutil.get_terminal_size().columns)
    status = launch(ranks, ["-m", "collectives", *sys.argv[1:]], gpus=backend != "host")
    if status == 128 + signal.SIGINT:
        print("\nInterrupted.", file=sys.stderr)
    sys.exit(status)


def on_terminal() -> bool:
    """Say whether a person is watching. Under a user's own mpirun, that cannot be known."""
    if _OUTPUT_VARIABLE in os.environ:
        return os.environ[_OUTPUT_VARIABLE] == "terminal"
    return launcher_size() is None and sys.stdout.isatty()


def is_started_rank() -> bool:
    return _OUTPUT_VARIABLE in os.environ
