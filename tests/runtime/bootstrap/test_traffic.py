"""What a job writes to its store grows linearly with its ranks, which are threads here."""

import json

import pytest

from tests.support.jobs import run_python

pytest.importorskip("torch")

JOB = """
import json, struct, sys, threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock
import torch.distributed as dist
from collectives_runtime.backends.host.gloo_addresses import gather_addresses
from collectives_runtime.bootstrap.store import bootstrap, connection
from collectives_runtime.faults import clock, watchdog
from tests.support.fault_tools import *

# Hundreds of threads that poll at a process's pace would do nothing but pass the GIL around.
sys.setswitchinterval(1)
connection._BUSY_POLLS = connection._IDLE_POLLS
bootstrap._NAP_SECONDS = clock._NAP_SECONDS = watchdog.TICK_SECONDS = 0.5
# Nor may a thread that waits long for the GIL seem to be a rank, or a store, that has stopped.
connection._STUCK_SECONDS = connection._CLOSE_SECONDS = watchdog.ANSWER_SECONDS = 60


class CountingStore(dist.Store):
    "Counts each request that changes a key, or tries to, and the bytes that it carries."

    def __init__(self):
        super().__init__()
        self.values, self.writes, self.lock = {}, Counter(), threading.Lock()

    def write(self, key, carried, change):
        with self.lock:
            self.writes.update(requests=1, bytes=len(key) + len(carried))
            self.values[key] = value = change(self.values.get(key, b""))
            return value

    def clone(self):
        return self

    def get(self, key):
        return self.values[key]

    def set(self, key, value):
        self.write(key, value, lambda _: value.encode() if isinstance(value, str) else value)

    def append(self, key, value):
        self.write(key, value, lambda old: old + value)

    def add(self, key, amount):
        return int(self.write(key, bytes(8), lambda old: b"%d" % (int(old or 0) + amount)))

    def compare_set(self, key, expected, desired):
        if expected == desired:
            return self.values.get(key, expected)
        return self.write(key, expected + desired, lambda old: desired if old == expected else old)

    def delete_key(self, key):
        self.write(key, b"", bytes)
        del self.values[key]


def measure(size):
    store, figures, everyone = CountingStore(), {}, range(size)

    def step(name, function, *arguments, then=lambda: True):
        before = store.writes.copy()
        results = list(pool.map(function, *arguments))
        wait_until(then)
        figures[name] = store.writes - before
        return results

    def join(rank):
        return start(store=store, rank=rank, size=size, topology=cc.Topology(hosts=everyone))

    def address(rank):
        return f"host {rank}".encode().ljust(200) + struct.pack(f"{size}q", *everyone)

    def mesh(group):
        return gather_addresses(group._communicator.bootstrap, {group.rank: address(group.rank)})

    def have_all_left(groups):
        return lambda: all(health_of(group).have_all_left() for group in groups)

    def are_inboxes_empty():
        return not any(value for key, value in store.values.copy().items() if "/inbox/" in key)

    def begin_to_exit(world):
        "With a store so slow that it seems to have stopped."
        channel = health_of(world).channel
        channel.out_of_band.why_silent = lambda waits_on_host: "the store has stopped answering"
        channel.leave_all()
        wait_until(lambda: len(channel.finished()) == size // 2)
        return channel

    def ping(channel):
        next(channel.waiting_for_others())
        wait_until(lambda: not channel.unresponsive)

    with ThreadPoolExecutor(size) as pool:
        worlds = step("init", join, everyone)
        groups = step("subgroup", lambda world: world.subgroup(everyone), worlds)
        splits = step("split", lambda world: world.split([everyone]), worlds)
        assert step("mesh", mesh, groups) == [{rank: address(rank) for rank in everyone}] * size
        step("close", cc.Group.close, groups, then=have_all_left(groups))
        in_turn = lambda: [group.close() for group in splits]
        step("close in turn", lambda _: in_turn(), [0], then=have_all_left(splits))
        early = step("early exit", begin_to_exit, worlds[::2], then=are_inboxes_empty)
        with mock.patch.object(watchdog, "ANSWER_SECONDS", -1):
            step("ping", ping, early, then=are_inboxes_empty)
        step("exit", lambda _: watchdog.leave_open_worlds(), [0], then=lambda: not store.values)
    return figures


print(json.dumps([measure(int(size)) for size in sys.argv[1:]]))
"""


def test_writes_grow_linearly_up_to_256_ranks():
    small, large = json.loads(run_python(JOB, 32, 256, timeout=300).check().stdout)
    for step in small:
        print(f"{step}: {small[step]} at 32 ranks, {large[step]} at 256")
    for step in small:
        for measure in ("requests", "bytes"):
            # Eight times the ranks. Growth with their square would make it 64.
            assert 0 < large[step][measure] < 20 * small[step][measure], (step, measure)
