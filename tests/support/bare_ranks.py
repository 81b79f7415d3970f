"""Starts ranks with nothing but the variables of PyTorch's env://, so rank 0 hosts the store.

usage: python -m tests.support.bare_ranks RANKS {SCRIPT | -m MODULE} ARGUMENTS...

Unlike torchrun, this ends no rank when another fails: they must see to that themselves. It forks
them, so that PyTorch is imported once. With no arguments it forks a whole job for each line of its
input, so that PyTorch is imported once for them all. It also imports the modules in PRELOAD first.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

import torch.distributed  # noqa: F401


def exit_status(ranks):
    """The first that is not 0. Stopped ranks are killed when the others have ended."""
    statuses, stopped = [], set()
    while len(statuses) < ranks and not (statuses and len(statuses) + len(stopped) == ranks):
        pid, status = os.waitpid(-1, os.WUNTRACED | os.WCONTINUED)
        stopped.discard(pid)
        if os.WIFSTOPPED(status):
            stopped.add(pid)
        elif not os.WIFCONTINUED(status):
            statuses.append(abs(os.waitstatus_to_exitcode(status)))
    for pid in stopped:
        os.kill(pid, signal.SIGKILL)
    return next(filter(None, statuses), 0)


def reserve_port():
    """Bound but not listening, so that the store can take it and nothing else does."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


def serve():
    """Returns in each job's own process, with its folder and its arguments."""
    for module in ("collectives.api.world", "collectives_runtime.backends.host.gloo"):
        importlib.import_module(module)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            os.setpgid(0, 0)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            folder, arguments, environment = json.loads(line)
            Path(folder, "pid").write_text(str(os.getpid()))
            os.environ.clear()
            os.environ.update(environment)
            sys.path.insert(0, folder)
            for descriptor, name in enumerate((os.devnull, "stdout", "stderr")):
                with open(Path(folder, name), "a+") as file:
                    os.dup2(file.fileno(), descriptor)
            return folder, arguments
    os._exit(0)


if __name__ == "__main__":
    folder, (ranks, *sys.argv) = (None, sys.argv[1:]) if sys.argv[1:] else serve()
    for module in os.environ.get("PRELOAD", "").split():
        importlib.import_module(module)
    gc.freeze()  # or each rank would spend a second on PyTorch's objects at its exit
    with reserve_port() as holder:
        host, port = holder.getsockname()
        os.environ.update(
            WORLD_SIZE=ranks, MASTER_ADDR=host, MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo"
        )
        rank = next((rank for rank in range(int(ranks)) if os.fork() == 0), None)
        if rank is None:
            status = exit_status(int(ranks))
            if folder:
                Path(folder, "status").symlink_to(str(status))  # appears whole
            os._exit(status)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    if sys.argv[0] == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
