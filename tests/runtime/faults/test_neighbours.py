"""A rank counts as dead only when its own process has ended."""

import os
import pickle
import signal
import subprocess
import sys

import pytest

from collectives_runtime.faults.neighbours import Neighbours
from tests.support.fault_tools import wait_until
from tests.support.jobs import checkout_environment

CHILD = """
import ctypes, pickle, sys, threading
from collectives_runtime.faults.neighbours import this_process

ctypes.CDLL(None).prctl(15, b"a) Z (name")  # PR_SET_NAME
threading.Thread(target=sys.stdin.read).start()
pickle.dump(this_process(), sys.stdout.buffer)
sys.stdout.flush()
if sys.argv[1:]:
    ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.fixture
def start_child():
    children = []

    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", CHILD, *arguments]
        children.append(subprocess.Popen(command, env=checkout_environment(), **pipes))
        return pickle.load(children[-1].stdout)

    yield start
    for child in children:
        child.kill()
        child.communicate()


def state_of(process):
    with open(f"/proc/{process.pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def test_a_killed_process_is_dead_before_it_is_reaped_and_a_stopped_one_is_not(start_child):
    stopped, killed = start_child(), start_child()
    neighbours = Neighbours([None, stopped, killed])
    assert not neighbours.dead()
    os.kill(stopped.pid, signal.SIGSTOP)
    os.kill(killed.pid, signal.SIGKILL)
    wait_until(neighbours.dead)
    assert list(neighbours.dead()) == [2]


def test_a_process_lives_while_any_of_its_threads_does(start_child):
    process = start_child("the main thread exits")
    wait_until(lambda: state_of(process) == "Z")
    neighbours = Neighbours([process])
    assert list(neighbours.processes) == [0] and not neighbours.dead()


def test_a_pid_that_means_another_process_here_is_not_watched(start_child):
    process = start_child()
    strangers = [
        process._replace(realm="another boot or pid namespace"),
        process._replace(started=process.started + 1),
        process._replace(pid=1 << 23),
    ]
    neighbours = Neighbours(strangers)
    assert not neighbours.processes and not neighbours.dead()


def test_a_reused_pid_does_not_keep_a_rank_alive(start_child):
    process = start_child()
    neighbours = Neighbours([process])
    neighbours.processes[0] = process._replace(started=process.started - 1)
    assert list(neighbours.dead()) == [0]
