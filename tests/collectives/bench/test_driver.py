"""The driver, on one rank whose contenders the test makes up."""

from types import SimpleNamespace

import pytest

from collectives.bench.driver import Contender, Experiment, Prepared
from collectives.bench.harness.devices import HostDevice
from collectives.bench.harness.timing import RoundSchedule, Subject
from collectives.bench.results.labels import ran_label
from collectives.bench.results.schema import Skip
from collectives.bench.results.summary import with_speedups
from collectives_runtime.errors import ArgumentError


def measure(contenders, timing="eager", loopback=False):
    job = SimpleNamespace(
        world=SimpleNamespace(backend="cuda", size=1, synchronize=lambda: None),
        device=HostDevice(),
        barrier=lambda: None,
        gather=lambda value: [value],
        nccl_uses_loopback=loopback,
    )
    columns = {"case": "c", "collective": "copy", "bytes": 8, "dtype": "int64"}
    return Experiment(job, RoundSchedule(timing, rounds=1, calls=2), columns).measure(contenders)


def copier(name, delay=0):
    """Copies its input to its result, or with a delay that of an earlier call."""
    state, seen = {}, [None]

    def call():
        seen.append(state["input"])
        state["result"] = seen[-1 - delay]

    prepared = Prepared(
        Subject([call]),
        lambda: {"ran": name},
        lambda draw, returned: int(state["result"] != draw),
        lambda draw: state.update(input=draw, result=None),
        checked_calls=1,
    )
    return Contender(name, lambda: prepared)


@pytest.mark.parametrize("timing", ["eager", "graph"])
def test_a_stale_result_is_wrong(timing):
    rows = measure([copier("right"), copier("stale", delay=1)], timing)
    assert [(row.ran, row.wrong) for row in rows] == [("right", 0), ("stale", 1)]


def test_a_refusal_is_given_once_and_the_rest_is_measured():
    def refuse():
        raise ArgumentError("never")

    refused = [Contender("other", refuse, method) for method in ("direct", "new-result")]
    row, skip = measure([*refused, copier("auto")])
    assert (row.algorithm, skip) == ("auto", Skip("c: other", "never"))


@pytest.mark.parametrize(
    ("timing", "loopback", "has_ratio"),
    [("graph", False, True), ("graph", True, False), ("host", True, True)],
)
def test_nccl_over_loopback_is_marked_and_no_baseline_but_of_host_time(timing, loopback, has_ratio):
    rows = measure([copier("auto"), copier("NCCL")], timing, loopback)
    ours, theirs = with_speedups(rows, ["NCCL"])
    assert ("NCCL" in ours.speedups) == has_ratio
    assert [ran_label(ours), ran_label(theirs)] == ["auto", "NCCL" + " over loopback" * loopback]
