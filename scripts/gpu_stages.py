"""Runs the tests on the cuda back end: a job for each group size, then those of one process."""

import argparse
import os
import sys
import time

from pytest import ExitCode

from collectives.launch import LAUNCHERS, prepared_job
from collectives.launch.mps import shared_gpus
from collectives.launch.processes import deferred_signals, supervise
from collectives_runtime.backends.cuda.device.discovery import unusable_reason, visible_gpus

SINGLE = "single"


def parse_stages(text: str) -> list[str]:
    stages = text.split(",")
    if not all(stage == SINGLE or (stage.isdigit() and int(stage)) for stage in stages):
        raise argparse.ArgumentTypeError(f"give numbers of ranks or {SINGLE}, as in 2,4,{SINGLE}")
    return stages


def default_stages(gpus: int) -> list[str]:
    """Give each rank a GPU of its own where there are several, and else share the one."""
    sizes = [size for size in (2, 3, 4, 8) if gpus == 1 or size <= gpus]
    return [*map(str, sizes), SINGLE]


def run_stage(stage: str, launcher: str, pytest_arguments: list[str], signals: list[int]) -> int:
    pytest = ["-m", "pytest", "-q", "--tb=short"]
    if stage == SINGLE:
        command = [sys.executable, *pytest, "-m", "gpu and not ranks", *pytest_arguments]
        return supervise(command, os.environ, signals)
    options = ["--collectives-backend=cuda", f"--collectives-ranks={stage}"]
    arguments = [*pytest, *options, *pytest_arguments]
    with prepared_job(int(stage), arguments, gpus=False, launcher=launcher) as job:
        return supervise(job.command, os.environ | job.environment, signals, is_launcher=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/test-gpu",
        description=__doc__,
        epilog="Other arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--stages", type=parse_stages, help=f"for example 2,4,{SINGLE}")
    parser.add_argument("--launcher", choices=LAUNCHERS, default="mpirun", help="starts the jobs")
    options, pytest_arguments = parser.parse_known_args()
    if reason := unusable_reason():
        sys.exit(f"error: the GPU tests cannot run: {reason}")
    gpus = len(visible_gpus())
    stages = options.stages or default_stages(gpus)

    statuses = []
    summary = []
    # One daemon serves every stage. On one GPU, the jobs that tests start themselves need it too.
    most_ranks = max([2, *(int(stage) for stage in stages if stage != SINGLE)])
    with deferred_signals() as signals, shared_gpus(most_ranks) as variables:
        os.environ.update(variables)
        for stage in stages:
            title = "one process" if stage == SINGLE else f"{stage} ranks on {gpus} GPU(s)"
            print(f"== {title}", flush=True)
            started = time.monotonic()
            status = run_stage(stage, options.launcher, pytest_arguments, signals)
            statuses.append(status)
            verdicts = {ExitCode.OK: "passed", ExitCode.NO_TESTS_COLLECTED: "no tests"}
            verdict = verdicts.get(status, f"FAILED with status {status}")
            summary.append(f"{title}: {verdict} ({time.monotonic() - started:.0f} s)")
            if signals:
                break
    print(*summary, sep="\n")
    return 0 if set(statuses) - {ExitCode.NO_TESTS_COLLECTED} == {ExitCode.OK} else 1


if __name__ == "__main__":
    sys.exit(main())
