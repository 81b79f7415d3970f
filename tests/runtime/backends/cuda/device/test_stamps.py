"""The times of a GPU's calls reach the record, from emulated kernels and on the fake driver."""

import ctypes
import sys
import threading
import time

import numpy as np
import pytest

from collectives_runtime.backends.cuda.extension import native
from collectives_runtime.backends.cuda.kernels import abi
from collectives_runtime.faults.record import JobPlace, Record
from collectives_runtime.ops.specs import check_call
from tests.support.emulator import EmulatedGroup, on_device
from tests.support.fake_gpus import ALL_REDUCE, address, wait_until

LATE = 0.03


@pytest.fixture
def timed(gpus):
    """Gives a recorder a record and a GPU's stamps. The GPU's clock seems an hour ahead."""
    records, (any_member,) = [], gpus.group(1)

    def start(recorder):
        records.append(record := Record(JobPlace("job", 0, 1)))
        recorder.keep_in(record, range(len(recorder.members)), world=0)
        stamps, copy = (np.zeros(abi.STAMPS_BYTES, np.uint8) for _ in range(2))
        recorder.timer.stamps = address(stamps)
        places = {"times": record.times_address, "stamps": address(stamps), "copy": address(copy)}
        collector = native.Collector(
            device=any_member.gpu.device,
            **places,
            stream=0,
            clock_offset=3600 * 10**9,
            owner=(stamps, copy, record),
        )
        record.collectors.append(collector)
        return record

    yield start
    for record in records:
        record.collectors[0].stop()


def issue(member):
    """Records the member's next launch."""
    activity = member.recorder.activity("all_reduce", "all_reduce()", nbytes=8)
    member.recorder.record(activity, sys._getframe(1))


def running(record):
    return record.current_times()["sites"]["running"].sum()


@pytest.mark.parametrize("algorithm", ["one-shot", "two-shot"])
def test_a_kernel_s_time_holds_its_wait_and_ranks_name_the_call_alike(timed, algorithm):
    group = EmulatedGroup(3)
    records = [timed(health.recorder) for health in group._healths]
    run = group.prepare(check_call("all_reduce", (4,), "float32", 3), algorithm)

    def step(rank):
        if rank == 2:
            wait_until(lambda: running(records[0]) and running(records[1]))
            time.sleep(LATE)
        run(rank, np.ones(4, "float32"))

    group.on_each_rank(step)
    calls = [health.recorder.recent_with_times(1)[0] for health in group._healths]
    assert min(calls[0].seconds, calls[1].seconds) > LATE
    assert all(abs(call.started - time.monotonic()) < 60 for call in calls)
    assert len({record.times["recent"][0]["id"] for record in records}) == 1
    assert not any(map(running, records))


@pytest.mark.parametrize("locking", [0, abi.LOCKS | abi.UNLOCKS])
@pytest.mark.parametrize("algorithm", ["one-shot", "two-shot"])
def test_a_kernel_whose_peer_never_comes_ends_and_is_not_counted(timed, algorithm, locking):
    group, x = EmulatedGroup(2, timeout=0.01), on_device(np.ones(4, "float32"))
    record = timed(group._healths[0].recorder)
    plan = group.plan(check_call("all_reduce", (4,), "float32", 2), algorithm, 0)
    group.launches[0][0].arguments[0].locking = locking
    (call := threading.Thread(target=plan, args=[x], kwargs={"out": x}, daemon=True)).start()
    wait_until(lambda: not call.is_alive())
    assert group.statuses[0].fault == abi.DEADLINE
    assert not running(record)
    assert (record.times["issued"], record.times["finished"]) == (1, 0)


def test_each_replay_through_nccl_counts_and_the_capture_does_not(gpus, timed):
    (a,) = gpus.group(1)
    record, launcher = timed(a.recorder), a.queue.launcher(a.nccl_launcher(ALL_REDUCE), 0)
    gpus.driver.begin_capture(a.stream)
    issue(a), a.launch(launcher)
    graph = gpus.driver.end_capture(a.stream)
    site = record.times["sites"][1]
    assert (site["calls"], site["ended"]) == (0, site["issued"])
    gpus.driver.launched("all_reduce")[-1].run = lambda: time.sleep(LATE)
    for _ in range(3):
        gpus.driver.replay(graph, a.stream)
    a.synchronize()
    (counter,) = a.recorder.totals().values()
    assert (counter.calls, counter.finished, site["bytes"]) == (1, 3, 24)
    assert counter.seconds > 3 * LATE
    assert len(set(record.times["recent"]["id"][:3])) == 3


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_eager_call_through_nccl_is_timed_from_its_marks_alone(gpus, timed, is_aborted):
    (a,) = gpus.group(1)
    record, mark = timed(a.recorder), a.communicator.mark
    a.nccl_launcher(ALL_REDUCE)
    issue(a), mark(a.stream, 1, 0, True)
    peer_comes = gpus.driver.gate(a.stream)
    mark(a.stream, 1, 0, False)
    wait_until(lambda: running(record))
    time.sleep(LATE)
    a.status.abort = is_aborted
    peer_comes.set(), a.synchronize()
    (call,) = a.recorder.recent_with_times(1)
    assert call.seconds is None if is_aborted else call.seconds > LATE
    assert not running(record)
    assert [work.name for work in gpus.driver.log] == ["write", "gate", "write"]


@pytest.mark.parametrize(
    ("route", "nbytes"), [("ring", 8), ("nccl", 8), ("ring", native.LARGE_CALL_BYTES)]
)
def test_a_recv_s_time_holds_its_wait_in_the_stream_too(gpus, timed, route, nbytes):
    a, b = gpus.group(2, route=route)
    record, x = timed(b.recorder), np.ones(nbytes, np.uint8)
    issue(b), b.recv(0, np.zeros_like(x))
    wait_until(lambda: running(record))  # for a large one, once that wait has been ended
    a.send(1, x), b.synchronize()
    (call,) = b.recorder.recent_with_times(1)
    assert call.seconds > (0.07 if nbytes > 8 else 0)


def test_a_paused_collector_catches_up_by_itself_once_it_is_resumed(gpus, timed):
    (a,) = gpus.group(1)
    record = timed(a.recorder)
    (collector,) = record.collectors
    collector.pause(True)
    ctypes.c_uint32.from_address(a.recorder.timer.stamps).value = 3 * abi.STAMPS
    collector.pause(False)
    wait_until(lambda: record.times["lost"])


def test_stamps_that_were_overwritten_are_counted_as_lost(gpus, timed):
    (a,) = gpus.group(1)
    record = timed(a.recorder)
    ctypes.c_uint32.from_address(a.recorder.timer.stamps).value = 3 * abi.STAMPS
    assert record.current_times()["lost"] > 2 * abi.STAMPS
