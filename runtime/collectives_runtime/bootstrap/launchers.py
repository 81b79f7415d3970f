"""What the launcher that started this process says of the job."""

import contextlib
import os
from typing import NamedTuple

from collectives_runtime.errors import CollectiveError


class _Launcher(NamedTuple):
    name: str
    #: The variables that give the size of the job, and this process's number in it and on its host.
    size: str
    rank: str
    local_rank: str


_SRUN = _Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
#: Innermost first: mpirun may run inside a step of Slurm's, and srun can speak PMI.
_MPI_LAUNCHERS = (
    _Launcher(
        "Open MPI's mpirun", *(f"OMPI_COMM_WORLD_{n}" for n in ("SIZE", "RANK", "LOCAL_RANK"))
    ),
    _Launcher("MPICH's mpiexec or another PMI launcher", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    _SRUN,
)
_TORCHRUN = _Launcher("torchrun", "WORLD_SIZE", "RANK", "LOCAL_RANK")
#: Set by torchrun alone. Other launchers of PyTorch programs set only the variables of env://.
_RUN_ID = "TORCHELASTIC_RUN_ID"
_ENV_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
#: Set by launchers that tell only MPI of the job's size, such as IBM's jsrun and Cray's mpiexec.
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")


def launcher_size() -> int | None:
    """The number of ranks that the launcher says it started."""
    launcher = _innermost()
    return read_number(launcher.size) if launcher else None


def widest_place(rank: int, size: int) -> tuple[int, int]:
    """A world's rank and size, or the launcher's if it has started more ranks."""
    with contextlib.suppress(CollectiveError):  # a world may do without the launcher's variables
        if launcher := _innermost():
            own, launched = read_number(launcher.rank), read_number(launcher.size)
            return (own, launched) if launched > max(size, own) else (rank, size)
    return rank, size


def launcher_local_rank() -> int | None:
    launchers = (_TORCHRUN,) if is_torchrun() else _MPI_LAUNCHERS
    names = (launcher.local_rank for launcher in launchers)
    return next((read_number(name) for name in names if name in os.environ), None)


def launcher_name() -> str | None:
    launcher = _innermost()
    return launcher.name if launcher else None


def is_under_mpi_launcher() -> bool:
    """Whether there may be other ranks, which only MPI can find."""
    if (size := launcher_size()) is None:
        return any(name in os.environ for name in _MPI_RANKS)
    return size > 1 and not is_torchrun()


def is_torchrun() -> bool:
    """Whether the ranks find each other through PyTorch's store, and not through MPI."""
    return _innermost() is _TORCHRUN


def read_number(variable: str) -> int:
    text = os.environ.get(variable)
    if text is None or not text.strip().isdecimal():
        found = "is not set" if text is None else f"is {text!r}"
        raise CollectiveError(f"the launcher's {variable} must be a whole number, but {found}")
    return int(text)


def _innermost() -> _Launcher | None:
    mpi = next((launcher for launcher in _MPI_LAUNCHERS if launcher.size in os.environ), None)
    if _RUN_ID not in os.environ:
        is_described = all(map(os.environ.get, _ENV_RENDEZVOUS)) and os.environ["WORLD_SIZE"] != "1"
        if is_described and mpi is _SRUN:  # a larger job is of workers that its tasks started
            return _TORCHRUN if read_number(_TORCHRUN.size) > read_number(_SRUN.size) else mpi
        return mpi or (_TORCHRUN if is_described else None)
    # Each passes on the other's variables. One torchrun for each of MPI's ranks makes a job at
    # least as large as MPI's, so a larger job of MPI's was started from inside torchrun's.
    if mpi and mpi is not _SRUN and read_number(mpi.size) > read_number(_TORCHRUN.size):
        return mpi
    return _TORCHRUN
