"""`collectives doctor`."""

from typing import Annotated

import typer

from collectives_runtime.errors import ArgumentError


def doctor(
    ranks: Annotated[
        int | None,
        typer.Option(
            "-n", "--ranks", min=1, help="Ranks for the self-test. Default: one a GPU, at least 2."
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, metavar="SECONDS", help="The deadline of each wait.")
    ] = 60.0,
) -> None:
    """Check MPI, CUDA, NCCL and the GPUs, and run a self-test. Exits with 1 on a problem.

    Under mpirun, srun or torchrun it checks that job, on all its hosts.
    """
    from collectives.doctor.examination import examine_host, examine_own_job
    from collectives.doctor.findings import show
    from collectives_runtime.bootstrap.launchers import launcher_size

    in_job = (launcher_size() or 1) > 1
    if in_job and ranks is not None:
        raise ArgumentError(f"doctor: the launcher has started {launcher_size()} ranks; drop -n")
    has_problem = False
    for finding in examine_own_job(timeout) if in_job else examine_host(ranks, timeout):
        show(finding)
        has_problem |= finding.status == "problem"
    raise typer.Exit(int(has_problem))
