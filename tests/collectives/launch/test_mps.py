"""The life of the MPS daemon, against a stand-in for NVIDIA's control program."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from collectives import launch
from collectives.launch import mps, processes
from collectives_runtime.errors import CollectiveError
from tests.support.jobs import run_python

CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
if [ "$1" = -d ]; then
    [ -z "$REFUSE" ] || { echo "$REFUSE"; exit 1; }
    echo "start $PWD" >> "$LOG"
    touch control
    sleep 60 &
    echo $! > nvidia-cuda-mps-control.pid
    exit
fi
[ -e control ] || exit 1
read -r command
echo "$command $PWD" >> "$LOG"
if [ "$command" = quit ]; then
    [ -z "$STUCK" ] || exec sleep 60
    kill "$(cat nvidia-cuda-mps-control.pid)"
fi
"""


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Set up a machine with two GPUs, and return a reader of the commands that MPS was given."""
    control, log = tmp_path / mps.CONTROL, tmp_path / "log"
    control.write_text(CONTROL)
    control.chmod(0o755)
    log.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LOG", str(log))
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(mps, "visible_gpus", lambda: [SimpleNamespace(uuid=u) for u in "ab"])
    return lambda: log.read_text().splitlines()


def test_ranks_with_a_gpu_each_get_no_daemon(commands):
    with mps.shared_gpus(2) as variables:
        assert variables == {}
    assert commands() == []


def test_a_private_daemon_is_stopped_after_an_error_too(commands, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    with pytest.raises(ZeroDivisionError), mps.shared_gpus(3) as variables:
        directory = Path(variables["CUDA_MPS_PIPE_DIRECTORY"])
        assert directory.stat().st_mode & 0o077 == 0
        assert variables["CUDA_VISIBLE_DEVICES"] == "a,b"
        raise ZeroDivisionError
    assert commands() == [f"start {directory}", f"quit {directory}"]
    assert not directory.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_daemon_is_stopped_after_a_signal(commands, monkeypatch, number):
    monkeypatch.setattr(processes, "_SIGNAL_GRACE_SECONDS", 0)
    job = launch.JobCommand(["sh", "-c", f"kill -{number:d} $PPID; exec sleep 60"], {})
    monkeypatch.setitem(launch.LAUNCHERS, "mpirun", lambda *_: job)
    assert launch.launch(3, []) == 128 + number
    assert [command.split()[0] for command in commands()] == ["start", "quit"]


def test_the_daemon_is_stopped_after_sigkill(commands):
    source = """
        import os, signal, types
        from collectives.launch import mps

        mps.visible_gpus = lambda: [types.SimpleNamespace(uuid="a")]
        with mps.shared_gpus(2):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(source).returncode == -signal.SIGKILL
    directory, patience = Path(commands()[0].split()[1]), time.monotonic() + 20
    while directory.exists():
        assert time.monotonic() < patience
        time.sleep(0.01)
    assert commands() == [f"start {directory}", f"quit {directory}"]


def test_the_users_daemon_is_used_and_left_alone(commands, tmp_path):
    (tmp_path / "control").touch()
    with mps.shared_gpus(3) as variables:
        assert variables == {"CUDA_DEVICE_MAX_CONNECTIONS": "16"}
    assert commands() == [f"get_server_list {tmp_path}"]


def test_a_daemon_that_will_not_quit_is_killed(commands, monkeypatch):
    monkeypatch.setenv("STUCK", "1")
    monkeypatch.setattr(mps, "_CONTROL_SECONDS", 0.2)
    with mps.shared_gpus(3) as variables:
        pid_file = Path(variables["CUDA_MPS_PIPE_DIRECTORY"], f"{mps.CONTROL}.pid")
        daemon = psutil.Process(int(pid_file.read_text()))
    _, alive = psutil.wait_procs([daemon], timeout=1)
    assert not alive or daemon.status() == psutil.STATUS_ZOMBIE


def test_a_daemon_that_cannot_start_says_why(commands, monkeypatch):
    monkeypatch.setenv("REFUSE", "unsupported device")
    with pytest.raises(CollectiveError, match="unsupported device"), mps.shared_gpus(3):
        pass


def test_without_mps_the_job_runs_with_a_warning(commands, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    with mps.shared_gpus(3) as variables:
        assert variables == {}
    assert "3 ranks outnumber the GPUs (2)" in capsys.readouterr().err
