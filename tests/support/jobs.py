"""Runs real processes for tests: jobs, plain Python and the command line.

Each function waits for the end, and fails the test with the output so far at the timeout. Ranks'
output is not buffered, so only the text of one argument of `print` is sure to stay in one piece.
"""

import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from collectives.launch import prepared_job
from collectives.launch.processes import stop_child

ROOT = Path(__file__).parents[2]
_BARE_RANKS = [sys.executable, "-u", "-m", "tests.support.bare_ranks"]
_asking = threading.Lock()


@dataclass(frozen=True)
class Finished:
    returncode: int
    stdout: str
    stderr: str
    seconds: float

    @property
    def output(self):
        return self.stdout + self.stderr

    def check(self):
        """Fail the test unless the process succeeded."""
        assert self.returncode == 0, f"exit status {self.returncode}\n{self.output}"
        return self


def checkout_environment(extra=None):
    """Return an environment in which Python imports this checkout, from any directory."""
    paths = [str(ROOT), str(ROOT / "runtime"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **(extra or {})}


def run_command(command, *, timeout=60, env=None, cwd=None):
    """Run any command. `env` adds to the environment."""
    # Files and not pipes, which a leaked descendant would hold open.
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.monotonic()
        child = subprocess.Popen(
            [str(part) for part in command],
            env=checkout_environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
        try:
            child.wait(timeout)
            timed_out = False
        except subprocess.TimeoutExpired:
            timed_out = True
        finally:
            stop_child(child)
        stdout.seek(0)
        stderr.seek(0)
        done = Finished(child.returncode, stdout.read(), stderr.read(), time.monotonic() - started)
    if timed_out:
        pytest.fail(f"still running after {timeout} s: {command}\n{done.output}")
    return done


def run_python(program, *args, **options):
    """Run a program (see `run_job`) in one process, without a launcher."""
    with tempfile.TemporaryDirectory() as directory:
        return run_command([sys.executable, *_arguments(program, args, directory)], **options)


def run_cli(*args, **options):
    """Run `collectives *args`."""
    return run_python(["-m", "collectives"], *args, **options)


def run_bench(cases, ranks, folder):
    """Run a benchmark given as YAML text. Return what it printed, and its results file."""
    (folder / "cases.yaml").write_text(cases)
    done = run_cli(
        "bench", folder / "cases.yaml", "-n", ranks, "--json", folder / "r.json", timeout=180
    )
    return done.check().stdout, folder / "r.json"


def run_job(program, ranks, *args, launcher="mpirun", gpus=False, env=None, **options):
    """Run source text, a Path, or a list of Python's arguments, as a job.

    `launcher` is "mpirun", "torchrun" or "bare" (see bare_ranks.py). Under the last two mpi4py
    cannot be imported. With `gpus`, ranks that outnumber the GPUs get an MPS daemon.
    """
    with tempfile.TemporaryDirectory() as directory:
        arguments, env = _arguments(program, args, directory), env or {}
        if launcher != "mpirun":
            if not importlib.util.find_spec("torch"):
                pytest.skip("needs PyTorch")
            env, is_plain = without_mpi4py(directory) | env, not (env or gpus or "cwd" in options)
        if launcher == "bare":
            if is_plain:
                return _run_forked(Path(directory), [str(ranks), *arguments], env, **options)
            return run_command([*_BARE_RANKS, ranks, *arguments], env=env, **options)
        with prepared_job(ranks, arguments, gpus=gpus, launcher=launcher) as job:
            return run_command(job.command, env=job.environment | env, **options)


def without_mpi4py(directory):
    """Return the variables under which importing mpi4py fails, in a way that nothing catches."""
    Path(directory, "mpi4py.py").write_text("raise SystemExit('mpi4py was imported')")
    return {"PYTHONPATH": os.pathsep.join([str(directory), checkout_environment()["PYTHONPATH"]])}


@functools.cache
def _fork_server():
    """It ends with this process, which holds its input."""
    return subprocess.Popen(_BARE_RANKS, env=checkout_environment(), stdin=subprocess.PIPE)


def _run_forked(folder, arguments, env, timeout=60):
    request, started = [str(folder), arguments, checkout_environment(env)], time.monotonic()
    with _asking:
        _fork_server().stdin.write(json.dumps(request).encode() + b"\n")
        _fork_server().stdin.flush()
    status = folder / "status"
    try:
        while not status.is_symlink() and time.monotonic() < started + timeout:
            time.sleep(0.02)
    finally:
        if timed_out := not status.is_symlink():
            with contextlib.suppress(OSError):
                os.killpg(int((folder / "pid").read_text()), signal.SIGKILL)
    streams = [(folder / name).read_text() for name in ("stdout", "stderr")]
    if timed_out:
        pytest.fail(f"still running after {timeout} s: {arguments}\n{''.join(streams)}")
    return Finished(int(os.readlink(status)), *streams, time.monotonic() - started)


def _arguments(program, args, directory):
    if isinstance(program, str):
        source, program = program, Path(directory, "job.py")
        program.write_text(textwrap.dedent(source))
    head = program if isinstance(program, list) else [program]
    return [str(part) for part in (*head, *args)]
