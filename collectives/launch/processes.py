"""Watches over a child process, and leaves none of its descendants behind."""

import math
import os
import select
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import psutil

TIMED_OUT = 124

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHARED_MEMORY = "/dev/shm"
_POLL_SECONDS = 0.02
_SIGNAL_GRACE_SECONDS = 2.5
_TERMINATE_GRACE_SECONDS = 5.0
_STRANDED_SECONDS = 10.0


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects requests to stop, so that none can cut a clean-up short."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _STOP_SIGNALS
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def if_killed(script: str, environment: Mapping[str, str] | None = None) -> Iterator[None]:
    """Have a shell run `script` if this process dies inside the block, as by SIGKILL."""
    # It waits on a pipe that closes with this process, out of reach of signals to our group.
    with subprocess.Popen(
        ["/bin/sh", "-c", f"read -r _ || {{ {script}; }}"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.communicate(b"\n")


@contextmanager
def job_folder() -> Iterator[str]:
    """Yield an empty folder, which goes however the job and this process end."""
    in_memory = _SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None
    with (
        tempfile.TemporaryDirectory(
            prefix="collectives-job-", dir=in_memory, ignore_cleanup_errors=True
        ) as folder,
        if_killed(shlex.join(["rm", "-rf", folder])),
    ):
        yield folder


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    signals: list[int],
    *,
    stdin: int | None = None,
    output: IO | None = None,
    seconds: float = math.inf,
    is_launcher: bool = False,
    before_stopping: Callable[[], None] = lambda: None,
) -> int:
    """Run a command until it ends, `signals` fills or `seconds` pass; return a shell's status."""
    child = subprocess.Popen(command, env=environment, stdin=stdin, stdout=output, stderr=output)
    with if_killed(shlex.join([sys.executable, __file__, str(child.pid)])):
        status = _wait_for(child, signals, time.monotonic() + seconds, is_launcher)
        if status is not None:
            return status
        try:
            before_stopping()
        finally:
            # Terminals and schedulers signal the child too, and mpirun skips its clean-up on a
            # second signal.
            stop_child(child, grace=_SIGNAL_GRACE_SECONDS)
        return 128 + signals[0]


def _wait_for(
    child: subprocess.Popen, signals: list[int], deadline: float, is_launcher: bool
) -> int | None:
    """None after a signal."""
    ranks = _Ranks(child.pid)
    while child.poll() is None and not signals:
        if is_launcher and ranks.have_stranded_launcher():
            print("error: every rank has ended, but MPI's launcher has not", file=sys.stderr)
            stop_child(child)
            return 1
        if time.monotonic() > deadline:
            stop_child(child)
            return TIMED_OUT
        time.sleep(_POLL_SECONDS)
    if signals:
        return None
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


class _Ranks:
    """Open MPI's launcher can hang for ever if a rank fails while another is connecting to it."""

    def __init__(self, launcher: int) -> None:
        self._launcher = launcher
        self._known: list[psutil.Process] = []
        self._last_sign_of_life = math.inf

    def have_stranded_launcher(self) -> bool:
        if not any(map(_is_alive, self._known)):
            self._known = list(filter(_is_alive, process_tree(self._launcher)[1:]))
        # A launcher whose output is not being read, as under a pager, is right to wait.
        is_read = len(select.select([], [1, 2], [], 0)[1]) == 2
        if self._known or not is_read:
            self._last_sign_of_life = time.monotonic()
        return time.monotonic() - self._last_sign_of_life > _STRANDED_SECONDS


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop_child(child: subprocess.Popen, *, grace: float = 0.0) -> None:
    """Give a child `grace` seconds to end, then ask it to, then kill what is left of its tree."""
    if child.poll() is None:
        _stop(child, grace)
        child.wait()


def _stop(root: subprocess.Popen | psutil.Process, grace: float) -> None:
    family = process_tree(root.pid)
    for seconds, step in ((grace, root.terminate), (_TERMINATE_GRACE_SECONDS, root.kill)):
        with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            root.wait(seconds)
        with suppress(psutil.NoSuchProcess):
            step()
    kill_all(family)


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def kill_all(processes: Sequence[psutil.Process]) -> None:
    """Kill those that still run. psutil spares a stranger that has been given the same id."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":  # for the child of a supervisor that was killed
    _stop(psutil.Process(int(sys.argv[1])), grace=0)
