"""The ranks whose processes this one can see, and which of them have ended."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import clock

_LOOK_SECONDS = 0.2
#: Linux's PF_EXITING. Freeing a large process takes seconds, but its threads get this at once.
_EXITING = 0x4


class Process(NamedTuple):
    #: The boot and the pid namespace, within which `pid` has a meaning.
    realm: str
    pid: int
    #: In ticks since the boot. It tells a process from a later one with the same pid.
    started: int


def boot_id() -> str:
    """Equal in all containers of a host, until it restarts."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def this_process() -> Process | None:
    """None where /proc is missing, or is that of another pid namespace."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        realm = f"{boot_id()} {os.readlink('/proc/self/ns/pid')}"
        return Process(realm, os.getpid(), _read_stat(Path("/proc/self"))[0])
    except OSError:
        return None


class Neighbours:
    """Any thread may ask. It holds no descriptor, and in doubt a rank is alive."""

    def __init__(self, processes: Sequence[Process | None] = ()) -> None:
        """By world rank."""
        own = this_process()
        self.processes = {
            rank: theirs
            for rank, theirs in enumerate(processes)
            if own and theirs and theirs.realm == own.realm and theirs != own and _is_seen(theirs)
        }
        self._dead: dict[int, float] = {}
        self._next_look = 0.0

    def dead(self) -> dict[int, float]:
        """Each with the time at which that was noticed."""
        if self.processes and (now := clock.now()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            living = self.processes.keys() - self._dead.keys()
            self._dead = {r: now for r in living if _has_ended(self.processes[r])} | self._dead
        return self._dead


def _read_stat(folder: Path) -> tuple[int, bool]:
    """When a process or thread started, and whether it is exiting."""
    fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
    return int(fields[19]), fields[0] in b"ZX" or bool(int(fields[6]) & _EXITING)


def _is_seen(process: Process) -> bool:
    """/proc can hide a process, and a time namespace shifts its start."""
    try:
        return _read_stat(Path(f"/proc/{process.pid}"))[0] == process.started
    except OSError:
        return False


def _has_ended(process: Process) -> bool:
    folder = Path(f"/proc/{process.pid}")
    try:
        os.kill(process.pid, 0)  # sends nothing, and unlike /proc it hides no process
    except OSError as error:
        if isinstance(error, ProcessLookupError):
            return True
    try:
        started, is_exiting = _read_stat(folder)
        if started != process.started:
            return True
        return is_exiting and all(_read_stat(task)[1] for task in (folder / "task").iterdir())
    except OSError:
        return False
