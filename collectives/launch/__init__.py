"""Starts Python programs as jobs on this host."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from collectives.launch import mpirun, rank, torchrun
from collectives.launch.mpirun import JobCommand
from collectives.launch.mps import shared_gpus
from collectives.launch.processes import deferred_signals, job_folder, supervise
from collectives_runtime.bootstrap.launchers import launcher_name, launcher_size
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.record import LAUNCH_VARIABLE

LAUNCHERS = {"mpirun": mpirun.describe_job, "torchrun": torchrun.describe_job}


@contextmanager
def prepared_job(
    ranks: int, arguments: Sequence[str], *, gpus: bool = True, launcher: str = "mpirun"
) -> Iterator[JobCommand]:
    """Yield the job that runs `python *arguments` on each rank, ready to be started.

    With `gpus`, ranks that outnumber the GPUs can share them until the block ends.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(job_folder())
        job = LAUNCHERS[launcher](ranks, [sys.executable, *arguments], folder)
        if gpus:
            job.environment.update(stack.enter_context(shared_gpus(ranks)))
        yield job


def launch(ranks: int, arguments: Sequence[str], *, gpus: bool = True) -> int:
    """Run `python *arguments` on `ranks` ranks, and return the job's exit status."""
    if (launcher_size() or 1) > 1:
        raise ArgumentError(
            f"{launcher_name()} started this process as one of {launcher_size()} ranks, and each "
            f"would start {ranks} more; use either -n or mpirun, not both, and ask a scheduler "
            "for one task with several cores"
        )
    with deferred_signals() as signals, prepared_job(ranks, arguments, gpus=gpus) as job:
        environment = os.environ | job.environment | torchrun.variables_of_job(ranks, gpus=gpus)
        environment[LAUNCH_VARIABLE] = name = secrets.token_hex(8)
        environment[rank.INPUT_VARIABLE] = path = _path_of_input()
        stdin = subprocess.DEVNULL if path else None
        summarize = partial(_print_summary, name)
        return supervise(
            job.command,
            environment,
            signals,
            stdin=stdin,
            is_launcher=True,
            before_stopping=summarize,
        )


def _path_of_input() -> str:
    """If rank 0 can read it there, since Open MPI 5 may never pass on its end."""
    with suppress(OSError):
        if not os.isatty(0) and not (os.path.isfile("/dev/stdin") and os.lseek(0, 0, os.SEEK_CUR)):
            os.close(rank.open_input(path := f"/proc/{os.readlink('/proc/self')}/fd/0"))
            return path
    return ""


def _print_summary(launch: str) -> None:
    """Of a job that is about to be ended. It may have no records, and the terminal may be gone."""
    from collectives.console import text_console
    from collectives.inspection.findings import examine
    from collectives.inspection.records import read_job
    from collectives.inspection.terminal import print_findings

    with suppress(ArgumentError, OSError):
        found, console = examine(read_job(None, launch=launch)), text_console(stderr=True)
        console.print("collectives: told to end the job.")
        print_findings(console, found)
