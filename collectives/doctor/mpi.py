"""Checks of the MPI library and its launchers. None of them starts MPI."""

import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from collectives.doctor.findings import Finding
from collectives.launch.mpirun import find_launcher
from collectives_runtime.bootstrap.mpi.startup import has_mpi4py, how_to_get_mpi
from collectives_runtime.errors import CollectiveError

_OPEN_MPI, _MPICH = "Open MPI", "MPICH"
_PROBE_SECONDS = 30
# In a process of its own, because a library that mpi4py was not built for can crash it.
_LIBRARY_PROBE = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
name, version = MPI.get_vendor()
print(name, ".".join(map(str, version)), "through mpi4py", mpi4py.__version__)
"""


def check_library() -> Finding:
    loaded, output = _output_of(sys.executable, "-c", _LIBRARY_PROBE)
    last_line = output.strip().rpartition("\n")[2]
    if loaded:
        return Finding("ok", "MPI library", last_line)
    if not has_mpi4py() and importlib.util.find_spec("torch"):
        text = "none, so jobs start only under torchrun or with a store"
        return Finding("note", "MPI library", text, how_to_get_mpi())
    text = f"none can be loaded, so no job can start under mpirun: {last_line}"
    return Finding("problem", "MPI library", text, how_to_get_mpi())


def check_launcher(library: str) -> Iterator[Finding]:
    """`library` is the text of `check_library`'s finding."""
    family = _OPEN_MPI if library.startswith(_OPEN_MPI) else _MPICH

    try:
        launcher = find_launcher()
    except CollectiveError as error:
        yield Finding("problem", "Launcher", str(error))
        return
    theirs = _family_of(launcher)
    if theirs is None:
        yield Finding("note", "Launcher", f"{launcher} is of neither Open MPI's nor MPICH's family")
    elif theirs == family:
        yield Finding("ok", "Launcher", f"{launcher} matches the library")
    else:
        yield Finding(
            "problem",
            "Launcher",
            f"{launcher} belongs to {theirs}, and cannot start ranks that use {family}",
            f"set COLLECTIVES_MPIRUN to {family}'s mpiexec, or MPI4PY_LIBMPI to {theirs}'s libmpi",
        )
        return

    on_path = shutil.which("mpirun")
    if on_path and Path(on_path).parent.resolve() != Path(launcher).parent.resolve():
        fails = _family_of(on_path) not in (family, None)
        yield Finding(
            "warning",
            "Plain mpirun",
            f"{on_path} is another MPI's, so jobs that it starts {'will' if fails else 'may'} fail",
            f"start jobs with `collectives run` or {launcher}; "
            "or, to use that MPI, uninstall the MPI wheel or set MPI4PY_LIBMPI",
        )


def _family_of(launcher: str) -> str | None:
    _, version = _output_of(launcher, "--version")
    if any(name in version for name in ("Open MPI", "OpenRTE", "PRRTE")):
        return _OPEN_MPI
    return _MPICH if any(name in version for name in ("HYDRA", "Intel(R) MPI")) else None


def _output_of(*command: str) -> tuple[bool, str]:
    """Return whether a command succeeded, and its output, or else its error messages."""
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return (True, done.stdout) if done.returncode == 0 else (False, done.stderr)
