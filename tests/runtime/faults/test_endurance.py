"""Memory and descriptors stay flat. COLLECTIVES_FULL_ENDURANCE=1 runs the full counts."""

import json
import os

import pytest

from tests.support.jobs import run_job, run_python

GROUPS, CALLS = (1000, 1_000_000) if os.environ.get("COLLECTIVES_FULL_ENDURANCE") else (60, 2000)

JOB = """
import gc, json, sys
import psutil
from collectives_runtime.faults.flight_recorder import CAPACITY
from tests.support.fault_tools import *

backend, groups, calls = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])

def make_groups(world, count):
    for made in range(count):
        with world.split([[1, 0]]) as group:
            group.all_reduce(group.empty(4, "int32"))
        if made % 50 == 49:  # closed groups are cycles, and the heap keeps its highest level
            gc.collect()

def make_calls(world, count):
    for _ in range(count):
        world.all_reduce(X)

def usage(world):
    if world.backend == "host":
        wait_until(lambda: len(health_of(world).channel.groups) == 1)
    for _ in range(CAPACITY):  # so that the record of recent calls is the same each time
        note_call(world, "filler()")
    world.barrier()
    found = [0] * 4
    if world.rank == 0:  # a second simulated rank would count this one's open files
        while gc.collect():  # a finalizer can leave more to collect
            pass
        with open("/proc/self/maps") as maps:
            mappings = len(maps.readlines())
        memory = psutil.Process().memory_info().rss
        found = [memory, sys.getallocatedblocks(), count_descriptors(), mappings]
    world.barrier()
    return np.array(found)

def measure(world):
    make_groups(world, min(groups, CAPACITY // 3 + 1))  # at three calls each, these fill the record
    make_calls(world, 1)
    growth, before = {}, [usage(world) for _ in range(2)][-1]
    for name, work, count in (("groups", make_groups, groups), ("calls", make_calls, calls)):
        work(world, count)
        after = usage(world)
        growth[name], before = (after - before).tolist(), after
    if world.rank == 0:
        print(json.dumps(growth))

if backend == "simulated":
    cc.simulate(measure, 2)
else:
    with start() as world:
        measure(world)
"""


@pytest.mark.parametrize("backend", ["simulated", "host"])
def test_groups_and_calls_leave_nothing_behind(backend):
    arguments = backend, GROUPS, CALLS
    if backend == "host":
        done = run_job(JOB, 2, *arguments, timeout=1800)
    else:
        done = run_python(JOB, *arguments, timeout=1800)
    print(f"growth in bytes, Python objects, descriptors and mappings: {done.check().stdout}")
    for memory, objects, descriptors, mappings in json.loads(done.stdout).values():
        assert memory < 2 << 20
        assert objects < 250  # caches move by dozens; one group that stays is dozens too
        assert descriptors == 0
        assert mappings < 10
