"""What the launcher starts on each rank, to run the user's command there.

The command travels in the environment, because launchers read meaning into a program's arguments:
`:` starts another program, and Open MPI takes `--mca` for itself and strips quotes.
"""

import json
import os
import signal
import sys
from contextlib import suppress

COMMAND_VARIABLE = "COLLECTIVES_RANK_COMMAND"
#: Set for a job whose ranks get the variables of PyTorch's env://.
GPUS_VARIABLE = "COLLECTIVES_RANK_GPUS"
#: The path of the job's input, if that does not pass through the launcher.
INPUT_VARIABLE = "COLLECTIVES_RANK_INPUT"


def open_input(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe's writer may be gone
    os.set_blocking(descriptor, True)
    return descriptor


def _describe_rank_to_torch(rank: str) -> None:
    """As torchrun does. Scripts take LOCAL_RANK for their GPU, so ranks that share one share it."""
    gpus = int(os.environ.pop(GPUS_VARIABLE))
    os.environ.update(RANK=rank, LOCAL_RANK=str(int(rank) % gpus) if gpus else rank, GROUP_RANK="0")


def _run_under_mpich(command: list[str], launcher_socket: int) -> None:
    """MPICH's launcher overlooks a rank that fails before MPI starts, and the others then hang."""
    signal.signal(signal.SIGINT, lambda *_: None)  # The command gets it too, and answers it.
    _, wait_status = os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)
    status = os.waitstatus_to_exitcode(wait_status)
    if status < 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status > 0:
        with suppress(OSError):  # After MPI_Finalize the socket is closed, and nobody waits.
            os.write(launcher_socket, f"cmd=abort exitcode={status}\n".encode())
    sys.exit(status)


if __name__ == "__main__":
    command, users_own = json.loads(os.environ.pop(COMMAND_VARIABLE))
    os.environ.pop("TMPDIR", None)  # the launcher's
    os.environ.update(users_own)
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK", "0")
    if path := os.environ.pop(INPUT_VARIABLE, None):
        os.dup2(open_input(path if rank == "0" else os.devnull), 0)
    if GPUS_VARIABLE in os.environ:
        _describe_rank_to_torch(rank)
    if "PMI_FD" in os.environ:
        _run_under_mpich(command, int(os.environ["PMI_FD"]))
    os.execv(command[0], command)
