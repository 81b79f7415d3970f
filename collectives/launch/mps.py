"""NVIDIA's Multi-Process Service, which lets the kernels of several ranks share a GPU."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from collectives.launch.processes import if_killed, kill_all, process_tree
from collectives_runtime.arguments import ceil_div
from collectives_runtime.backends.cuda.device.discovery import visible_gpus
from collectives_runtime.errors import CollectiveError

CONTROL = "nvidia-cuda-mps-control"
_DEFAULT_PIPE_DIRECTORY = "/tmp/nvidia-mps"
_CONTROL_SECONDS = 20.0
#: The hardware queues of one GPU, which its ranks share.
_CONNECTIONS, _CONNECTIONS_VARIABLE = 32, "CUDA_DEVICE_MAX_CONNECTIONS"


def is_installed() -> bool:
    return shutil.which(CONTROL) is not None


def is_running() -> bool:
    """Say whether a daemon answers where this process's CUDA would look for one."""
    pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_PIPE_DIRECTORY))
    return is_installed() and os.path.exists(pipes / "control") and _send("get_server_list", {})


@contextmanager
def shared_gpus(ranks: int) -> Iterator[dict[str, str]]:
    """Yield the variables with which `ranks` ranks can run side by side on the visible GPUs."""
    gpus = visible_gpus()
    if not gpus or ranks <= len(gpus):
        yield {}
        return
    # With MPS's own number, a stream that waits for a peer holds up others.
    each = max(2, _CONNECTIONS // ceil_div(ranks, len(gpus)))
    connections = {_CONNECTIONS_VARIABLE: os.environ.get(_CONNECTIONS_VARIABLE, str(each))}
    if is_running():
        yield connections
    elif not is_installed():
        print(
            f"warning: {ranks} ranks outnumber the GPUs ({len(gpus)}) and {CONTROL} is not on "
            "PATH, so they take turns and every collective is slow; "
            "install it, or start fewer ranks",
            file=sys.stderr,
        )
        yield {}
    else:
        # The daemon renumbers the devices that it is limited to, but their UUIDs stay.
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
        with _private_daemon(devices if "CUDA_VISIBLE_DEVICES" in os.environ else {}) as variables:
            yield variables | connections


@contextmanager
def _private_daemon(devices: Mapping[str, str]) -> Iterator[dict[str, str]]:
    # Not in TMPDIR: a socket's path holds about 100 bytes, and schedulers set long ones.
    with tempfile.TemporaryDirectory(
        prefix="collectives-mps-", dir="/tmp", ignore_cleanup_errors=True
    ) as directory:
        variables = {
            **devices,
            "CUDA_MPS_PIPE_DIRECTORY": directory,
            "CUDA_MPS_LOG_DIRECTORY": directory,
        }
        clean_up = f"echo quit | {CONTROL}; rm -rf {shlex.quote(directory)}"
        with if_killed(clean_up, {**os.environ, **variables}):
            try:
                _start(Path(directory), variables)
                yield variables
            finally:
                _stop(Path(directory), variables)


def _start(directory: Path, variables: Mapping[str, str]) -> None:
    # A file and not a pipe, which the daemon would hold open.
    output = directory / "start.log"
    with output.open("wb") as file:
        status = subprocess.call(
            [CONTROL, "-d"],
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    if status != 0:
        raise CollectiveError(
            f"`{CONTROL} -d` failed with status {status}: "
            f"{output.read_text(errors='replace').strip()}; start at most one rank per GPU"
        )


def _stop(directory: Path, variables: Mapping[str, str]) -> None:
    family = []
    with suppress(OSError, ValueError):
        family = process_tree(int((directory / f"{CONTROL}.pid").read_text().strip("\0")))
    # The daemon puts off quitting for as long as a stuck client is connected.
    if not _send("quit", variables):
        kill_all(family)


def _send(command: str, variables: Mapping[str, str]) -> bool:
    """Send a command to the daemon, and say whether it was carried out in time."""
    try:
        reply = subprocess.run(
            [CONTROL],
            input=f"{command}\n",
            text=True,
            env={**os.environ, **variables},
            capture_output=True,
            timeout=_CONTROL_SECONDS,
            start_new_session=True,  # Out of reach of a second Ctrl-C.
        )
    except subprocess.TimeoutExpired:
        return False
    return reply.returncode == 0
