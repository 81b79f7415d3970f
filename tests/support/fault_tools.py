"""What the ranks of a fault test use, and the mark that says which job a test judges."""

import contextlib
import importlib
import os
import sys
import threading
import time

import numpy as np
import psutil

import collectives as cc
from collectives_runtime.faults.diagnosis import Cause, Fault

X = np.ones(4, np.float32)
#: Longer than any test, so a job that ends did not end by waiting this out.
FOR_EVER = 3600
#: A launcher for each bootstrap.
BOTH, BARE = ("mpirun", "bare"), ("bare",)


def runs(source, *, ranks=3, env=None, under=("mpirun",)):
    """Give a test its job's source. The fixture `job` is the outcome, under each launcher of
    `run_job` that is listed. No ranks, no launcher."""

    def mark(test):
        test.job, test.launchers = (source, ranks, env), under
        return test

    return mark


def start(**options):
    return cc.init(backend="host", timeout=FOR_EVER, **options)


def hide_processes():
    """Later worlds see no rank's death, as if each had a host of its own."""
    importlib.import_module("collectives_runtime.groups.world").this_process = lambda: None


def hurry(group, seconds=0.5):
    """Shorten the deadline from here on. A short one in `init` would trip on a busy machine."""
    group.timeout = seconds
    return group


def health_of(group):
    return group._communicator.health


def wait_for_failure(group):
    """Be late for as long as it takes."""
    while group._communicator.usable:
        time.sleep(0.01)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.01)


def count_descriptors():
    """But for those in /proc, where the watchdog opens files at any moment."""
    count = 0
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            count += not os.readlink(f"/proc/self/fd/{number}").startswith("/proc/")
    return count


def error_from(call, *args, **options):
    try:
        call(*args, **options)
    except cc.CollectiveError as error:
        return error
    raise AssertionError(f"{call} raised nothing")


def note_call(group, description):
    """Record a call that waits for nobody, as one on a GPU does."""
    recorder = health_of(group).recorder
    recorder.record(recorder.activity(description.partition("(")[0], description), sys._getframe(1))


def declare_resources(world):
    """Print what must be gone after the job: this process, and the shared files that we made."""
    process = psutil.Process()
    before = {region.path for region in process.memory_maps()}
    world.split([range(world.size)]).empty(1 << 16, "int8")
    maps = (region.path for region in process.memory_maps())
    ours = [path for path in maps if path not in before and "shm" in path]
    lines = [f"process {process.pid} from {process.create_time()}", *map("maps {}".format, ours)]
    os.write(1, "\n".join([*lines, ""]).encode())
    world.barrier()
    time.sleep(0.2)  # for the launcher to forward it


class FakeGpu:
    """A `Monitor` whose queued call gives up when the test says so."""

    def __init__(self, group):
        self._health = health_of(group)
        self._fault = None
        self.aborted = threading.Event()
        self.started, self.is_waiting = 0, False
        self._health.monitor = self

    def give_up(self, absent=(), started=None):
        self._fault = Fault(Cause.DEADLINE, self._health.recorder.count, absent, started)

    def poll(self):
        return self._fault

    def abort(self):
        self.aborted.set()

    def is_idle(self):
        return True

    def may_be_waiting(self):
        return self.is_waiting

    @property
    def lost_results(self):
        return self._fault is not None
