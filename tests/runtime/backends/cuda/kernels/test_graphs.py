"""Graphs that run side by side: what native/graphs.c tells the kernels, and what they do."""

import ctypes
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from collectives_runtime.backends.cuda.extension import LaunchArguments, native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.backends.cuda.kernels.launches import LaunchAddresses
from collectives_runtime.ops.specs import check_call
from tests.support.emulator import EmulatedGroup, address_of, on_device
from tests.support.fake_gpus import ALL_REDUCE, wait_until

LOCKS, UNLOCKS, BOTH, FINGERPRINT = abi.LOCKS, abi.UNLOCKS, abi.LOCKS | abi.UNLOCKS, 77


class Kernel:
    """On the fake driver. A node's `seen` arguments change only once they are committed."""

    def __init__(self, driver, member):
        self._driver, self._member = driver, member
        self._arguments, self._stream = abi.Arguments(fingerprint=FINGERPRINT), ctypes.c_uint64()
        self._parameters = ctypes.c_uint64(ctypes.addressof(self._arguments))
        self._launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)(self._enqueue)

    def _enqueue(self, *_):
        copy, seen = abi.Arguments.from_buffer_copy(self._arguments), abi.Arguments()

        def commit():
            seen.locking, seen.fingerprint = copy.locking, copy.fingerprint

        commit()
        details = {"parameters": ctypes.c_uint64(ctypes.addressof(copy)), "commit": commit}
        self._work = self._driver.enqueue(self._stream.value, "kernel", seen=seen, **details)
        return 0

    def __call__(self):
        queue, stream = self._member.queue, self._member.stream
        pointers = ctypes.addressof(self._stream), 0, ctypes.addressof(self._parameters)
        queue.enter(LaunchArguments(stream, 0), 0)
        addresses = LaunchAddresses(address_of(self._launch), 0, *pointers, queue)
        assert native.launch_kernel(addresses, stream) == 0
        return self._work.details["seen"]

    def captured(self, times, *, is_ours=False):
        self._driver.begin_capture(stream := self._member.stream)
        if is_ours:
            self._member.gpu.device.own_capture = self._driver._streams[stream].graph.number + 1
        seen = [self() for _ in range(times)]
        self._driver.end_capture(stream)
        return [arguments.locking for arguments in seen], {a.fingerprint for a in seen}


def test_only_the_ends_of_a_graph_touch_the_lock_and_each_graph_has_its_name(gpus):
    kernel, peers = (Kernel(gpus.driver, member) for member in gpus.group())
    assert kernel().locking == 0
    assert kernel.captured(2, is_ours=True) == ([LOCKS, UNLOCKS], {FINGERPRINT})
    assert kernel().locking == 0
    (three, first), (one, second) = graphs = [kernel.captured(times) for times in (3, 1)]
    assert (three, one) == ([LOCKS, 0, UNLOCKS], [BOTH])
    assert len(first | second | {FINGERPRINT}) == 3
    assert [peers.captured(times) for times in (3, 1)] == graphs
    assert ((eager := kernel()).locking, eager.fingerprint) == (BOTH, FINGERPRINT)


def test_the_first_graph_follows_an_eager_call_that_took_no_lock(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    driver.gate(a.stream)
    pending, _ = a.collective()
    Kernel(driver, a).captured(1)
    assert driver.launched("kernel")[-1].follows(pending)


def test_a_captured_call_gets_scratch_memory_of_its_graphs_own(gpus):
    (a,), driver = gpus.group(1), gpus.driver
    eager = a.nccl_launcher(ALL_REDUCE, 1)
    forking = native.for_graphs(eager, a.queue, lambda stream: a.nccl_launcher(ALL_REDUCE, stream))
    launcher = a.queue.launcher(forking, 0)
    driver.begin_capture(a.stream)
    a.launch(launcher)
    driver.end_capture(a.stream)
    a.launch(launcher)
    assert [work.details["count"] for work in driver.launched("all_reduce")] == [a.stream, 1]


class Graphs:
    """Two of one call each, on each of two emulated ranks."""

    def __init__(self, collective, algorithm, **options):
        self.group, self._plans = EmulatedGroup(2, timeout=0.3, **options), {}
        self._is_sum, call = (
            collective == "all_reduce",
            check_call(collective, (500,), "float32", 2),
        )
        for rank, name in np.ndindex(2, 2):
            self._plans[rank, name] = self.group.plan(call, algorithm, rank)
            (launch,) = self.group.launches[rank]
            launch.arguments[0].locking = BOTH
            launch.arguments[0].fingerprint ^= name

    def is_right(self, rank, name, delay=0):
        time.sleep(delay)
        x, out = np.full(500, 10**name, "f4"), np.zeros(500 if self._is_sum else 1000, "f4")
        self._plans[rank, name](on_device(x), out=on_device(out))
        return (out == (1 + self._is_sum) * 10**name).all()

    @property
    def faults(self):
        return [status.fault for status in self.group.statuses]


KERNELS = pytest.mark.parametrize(
    "kernel",
    [
        ("all_reduce", "one-shot"),
        ("all_reduce", "two-shot-push"),
        ("all_reduce", "two-shot"),
        ("all_gather", "one-shot"),
        ("all_gather", "pull"),
    ],
    ids=" ".join,
)


@KERNELS
def test_graphs_take_turns_and_one_that_starts_inside_another_is_shut_out(kernel):
    graphs = Graphs(*kernel)
    graphs.group.statuses[0].timeout_ns = graphs.group.statuses[1].timeout_ns = 20 * 10**9
    for name in (0, 1, 1, 0):
        assert all(graphs.group.on_each_rank(lambda rank, name=name: graphs.is_right(rank, name)))
    with ThreadPoolExecutor(1) as pool:
        lock = ctypes.c_uint64.from_address(ctypes.addressof(graphs.group.counters[0]) + 136)
        pool.submit(graphs.is_right, 0, 0)
        wait_until(lambda: lock.value)
        assert not graphs.is_right(0, 1)
    assert graphs.faults == [abi.SIDE_BY_SIDE, 0]


@KERNELS
def test_however_graphs_meet_no_rank_has_a_wrong_result_and_no_fault(kernel):
    luck = random.Random(0)
    for _ in range(4):
        graphs, runs = Graphs(*kernel), list(np.ndindex(2, 2))
        delays = [luck.random() * 0.004 for _ in runs]
        with ThreadPoolExecutor(4) as pool:
            outcomes = list(pool.map(graphs.is_right, *zip(*runs, strict=True), delays))
        assert all(ok or graphs.faults[rank] for (rank, _), ok in zip(runs, outcomes, strict=True))
