"""Finds MPI's launcher, and words a job on this host for it."""

import json
import os
import re
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from collectives.launch import rank
from collectives_runtime.bootstrap.mpi.startup import how_to_get_mpi
from collectives_runtime.errors import CollectiveError

# Settings go in the environment and not in flags: every MPI ignores the others' variables, but
# refuses their flags. OMPI_ is read by Open MPI 4 and 5, PRTE_ by 5, and MPIR_ by MPICH.
_ONE_HOST = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # A rank bound to one core starves its own helper threads, and NCCL's.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Shared memory is all that one host needs, and probing for networks is slow or fails offline.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PYTHONUNBUFFERED": "1",
}
_MORE_RANKS_THAN_CORES = {
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
}
# Where Open MPI 4 and 5 put the ranks' shared memory. 5 reads both.
_SEGMENT_FOLDER = ("OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory")
# Open MPI starts no job without ssh, though on one host it never runs it.
_NO_SSH = {"OMPI_MCA_plm_rsh_agent": "/bin/false", "PRTE_MCA_plm_ssh_agent": "/bin/false"}
# Open MPI gives each rank a terminal even when the job's output goes to a file.
_NO_TERMINAL = {"TERM": "dumb", "TTY_COMPATIBLE": "0"}
# A launcher that sees these starts ranks through the scheduler, and no more than it has tasks.
_SCHEDULERS = ("SLURM_", "PBS_", "LSB_", "LSF_", "SGE_", "PE_HOSTFILE")
# Hidden from the launcher, and given back to the ranks.
_FOR_RANKS = (*_SCHEDULERS, "TMPDIR")
# srun sets these for an MPI program in its own step. They would mislead both launcher and ranks.
_OUTER_STEP = re.compile(r"PMI_|PMIX_(?!MCA_|INSTALL_)|(I_MPI_)?HYDRA_(BOOTSTRAP|LAUNCHER_EXTRA)")


@dataclass(frozen=True)
class JobCommand:
    """A launcher's command line, and the variables to add to its environment."""

    command: list[str]
    environment: dict[str, str]


def find_launcher() -> str:
    """Return the launcher of the MPI that mpi4py loads, unless COLLECTIVES_MPIRUN names one."""
    if chosen := os.environ.get("COLLECTIVES_MPIRUN"):
        if found := shutil.which(chosen):
            return found
        raise CollectiveError(f"COLLECTIVES_MPIRUN is {chosen!r}, which is not a program")
    # mpi4py's own order: the library that MPI4PY_LIBMPI names, this Python's, then the system's.
    library = Path(os.environ.get("MPI4PY_LIBMPI", ""))
    if library.is_absolute():
        beside_library = (library if library.is_dir() else library.parent).parent / "bin"
    else:
        beside_library = Path(sysconfig.get_path("scripts"))
    for path in (beside_library, None):
        for name in ("mpiexec", "mpirun"):
            if found := shutil.which(name, path=path):
                return found
    raise CollectiveError(f"found neither mpiexec nor mpirun; {how_to_get_mpi()}")


def describe_job(ranks: int, python_command: Sequence[str], folder: str) -> JobCommand:
    """Return the job that runs a Python command on `ranks` ranks. The user's variables win.

    Open MPI's files go in `folder`. It names them after its launcher's process id and leaves them
    if that is killed, and a later launcher with the same id would refuse to start.
    """
    defaults = _ONE_HOST | (_MORE_RANKS_THAN_CORES if ranks > len(os.sched_getaffinity(0)) else {})
    defaults |= {} if shutil.which("ssh") else _NO_SSH
    defaults |= {} if os.environ.keys() & _SEGMENT_FOLDER else {_SEGMENT_FOLDER[0]: folder}
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    if not os.isatty(1):
        environment |= _NO_TERMINAL
    users_own = {name: value for name, value in os.environ.items() if name.startswith(_FOR_RANKS)}
    environment[rank.COMMAND_VARIABLE] = json.dumps([list(python_command), users_own])
    hidden = [f"-u{name}" for name in (*users_own, *filter(_OUTER_STEP.match, os.environ))]
    launcher = ["/usr/bin/env", *hidden, f"TMPDIR={folder}", find_launcher()]
    # Naming the host keeps the job here, and gives it a slot per rank whatever the cores.
    placement = ["--host", f"localhost:{ranks}", "-n", str(ranks)]
    start_rank = [python_command[0], "-I", "-S", rank.__file__]
    return JobCommand([*launcher, *placement, *start_rank], environment)
