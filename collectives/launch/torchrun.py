"""Words a job on this host for torchrun."""

import importlib.util
import os
import socket
import sys
from collections.abc import Sequence

from collectives.launch.mpirun import JobCommand
from collectives.launch.rank import GPUS_VARIABLE
from collectives_runtime.backends.cuda.device.discovery import visible_gpus
from collectives_runtime.errors import CollectiveError

_ONE_HOST = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
#: torchrun itself turns every status of a rank into 1, and a long traceback.
_TORCHRUN = """
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main

try:
    main()
except ChildFailedError as error:
    raise SystemExit(max(1, *(failure.exitcode for failure in error.failures.values())))
"""


def describe_job(ranks: int, python_command: Sequence[str], folder: str) -> JobCommand:
    """Return the job that runs a Python command on `ranks` ranks. The user's variables win."""
    if not importlib.util.find_spec("torch"):
        raise CollectiveError("torchrun is part of PyTorch; run `pip install torch`")
    torchrun = [sys.executable, "-c", _TORCHRUN, "--standalone", f"--log-dir={folder}"]
    placement = ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    environment = {name: value for name, value in _ONE_HOST.items() if name not in os.environ}
    return JobCommand([*torchrun, *placement, "--no-python", "--", *python_command], environment)


def variables_of_job(ranks: int, *, gpus: bool) -> dict[str, str]:
    """With which a script that is written for torchrun runs under another launcher."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        defaults = {"MASTER_PORT": str(probe.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        GPUS_VARIABLE: str(len(visible_gpus()) if gpus else 0),
    }
