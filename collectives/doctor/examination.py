"""The order of the checks."""

import os
import platform
import sys
from collections.abc import Iterator

import collectives
from collectives.doctor.findings import Finding
from collectives.doctor.gpus import check_gpus
from collectives.doctor.job import check_in_new_job, is_first_rank
from collectives.doctor.memory import check_shared_memory_folder
from collectives.doctor.mpi import check_launcher, check_library
from collectives.doctor.self_test import check_job
from collectives_runtime.backends.cuda.device.discovery import visible_gpus
from collectives_runtime.bootstrap.launchers import is_torchrun, read_number
from collectives_runtime.bootstrap.mpi.startup import load_mpi


def examine_host(ranks: int | None, timeout: float) -> Iterator[Finding]:
    """Check this host, and then a new job on it."""
    yield _versions()
    mpi = [library := check_library()]
    if library.status == "ok":
        mpi += check_launcher(library.text)
    yield from mpi
    yield check_shared_memory_folder()
    ranks = ranks or max(2, len(visible_gpus()))
    yield from check_gpus(ranks)
    if any(finding.status == "problem" for finding in mpi):
        yield Finding("note", "Self-test", "not run, because no job can start")
    else:
        yield from check_in_new_job(
            ranks, timeout, "mpirun" if library.status == "ok" else "torchrun"
        )


def examine_own_job(timeout: float) -> Iterator[Finding]:
    """Check the job that this process is a rank of. Only rank 0 gets findings."""
    if is_torchrun():
        on_host = read_number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in os.environ else 1
    else:
        on_host = load_mpi(timeout).COMM_WORLD.allgather(platform.node()).count(platform.node())
    if is_first_rank():
        yield _versions()
        yield from () if is_torchrun() else [check_library()]
        yield check_shared_memory_folder()
        yield from check_gpus(on_host)
    yield from (finding for finding in check_job(timeout) if is_first_rank())


def _versions() -> Finding:
    python = f"Python {platform.python_version()} ({sys.executable})"
    return Finding("ok", "collectives", f"{collectives.__version__} on {python}")
