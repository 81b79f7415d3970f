"""Whether ranks have cores to themselves. A rank without one makes every other rank wait."""

import os
from pathlib import Path
from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage

from collectives.bench.harness.job import Job

_SCHEDULER_COUNTERS = Path("/proc/thread-self/schedstat")


def core_wait_seconds() -> float:
    """Return how long this thread has so far been ready to run, with no core to run on."""
    try:
        return int(_SCHEDULER_COUNTERS.read_bytes().split()[1]) / 1e9
    except OSError:  # A sandbox's kernel may not count it.
        return 0.0


def other_threads_wakeups() -> int:
    """Count how often this process's other threads have slept so far."""
    return getrusage(RUSAGE_SELF).ru_nvcsw - getrusage(RUSAGE_THREAD).ru_nvcsw


def ranks_outnumber_cores(job: Job) -> bool:
    """Count the cores that a host's ranks may use, which a scheduler or taskset can limit."""
    hosts, allowed = job.world.hosts, job.gather(os.sched_getaffinity(0))
    cores: dict[str, set[int]] = {host: set() for host in hosts}
    for host, own in zip(hosts, allowed, strict=True):
        cores[host] |= own
    return any(hosts.count(host) > len(usable) for host, usable in cores.items())
