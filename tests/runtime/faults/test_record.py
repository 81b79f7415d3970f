"""The record of recent calls, and the words for it."""

import time

import pytest

import collectives as cc
from collectives_runtime.faults.flight_recorder import CAPACITY
from collectives_runtime.faults.history import compare, condense
from collectives_runtime.faults.wording import name_ranks
from tests.support.fault_tools import X, error_from, health_of


def test_the_record_is_bounded_and_the_counters_are_not():
    with cc.init(backend="simulated") as world:
        for _ in range(CAPACITY + 5):
            world.all_reduce(X)
        records = world.recent_calls(10 * CAPACITY)
        counter = world.counters()["all_reduce", "local"]
    assert [record.number for record in records] == list(range(6, CAPACITY + 6))
    assert records[-1].source.endswith(": world.all_reduce(X)")
    assert (counter.calls, counter.bytes) == (CAPACITY + 5, (CAPACITY + 5) * X.nbytes)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_calls_have_their_times(world, async_op):
    with world.split([[0, 1]]) as group:
        x = group.xp.ones(4, "float32")
        for seconds in (0, 0.1):
            group.barrier()
            before = time.monotonic()
            if world.backend != "simulated":  # whose ranks take turns
                time.sleep(seconds * group.rank)
            done = group.all_reduce(x, async_op=async_op)
            done.wait() if async_op else None
            group.synchronize()
        first, last = (call for call in group.recent_calls() if call.collective == "all_reduce")
        assert before - 0.01 < last.started < last.started + last.seconds < time.monotonic() + 0.01
        assert world.backend == "simulated" or group.rank or last.seconds > 0.05
        counters = [c for (name, _), c in group.counters().items() if name == "all_reduce"]
        assert sum(counter.finished for counter in counters) == 2
        assert sum(c.seconds for c in counters) == pytest.approx(first.seconds + last.seconds)


def test_a_refused_call_leaves_no_trace():
    with cc.init(backend="simulated") as world:
        world.all_reduce(X)
        before = world.recent_calls(), world.counters()
        error_from(world.all_reduce, X, out=X[:1])
        assert (world.recent_calls(), world.counters()) == before


def test_histories_show_where_ranks_parted():
    def run(world):
        group = world.split([[0, 1], [2]])
        for _ in range(3):
            world.barrier()
        group.all_gather(X)
        return condense([health_of(world).recorder, health_of(group).recorder])

    report = compare(dict(enumerate(cc.simulate(run, 3))))
    assert [line.partition(" at test_record.py:")[0].strip() for line in report.splitlines()] == [
        "collectives: recent calls of ranks 0, 1, 2",
        "1 x split({{0,1},{2}})",
        "3 x barrier()",
        "then on ranks 0, 1",
        "1 x all_gather(float32[4], axis=0) by simulated in group [0, 1]",
        "in all: 1 all_gather by simulated, 16 B",
        "then on rank 2",
        "1 x all_gather(float32[4], axis=0) by local in group [2]",
        "in all: 1 all_gather by local, 16 B",
    ]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([7], "rank 7"),
        ([3, 2, 1, 0], "ranks 3, 2, 1, 0"),
        ([0, 1, 2, 3, 4, 9, 10], "ranks 0-4, 9, 10"),
        (range(0, 40, 2), f"ranks {', '.join(map(str, range(0, 32, 2)))}, and 4 more"),
    ],
)
def test_ranks_are_named_briefly(ranks, words):
    assert name_ranks(ranks) == words
