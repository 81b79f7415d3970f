"""The split into wait and transfer, on records whose every call is known."""

import json

import numpy as np
import pytest

from collectives_runtime.faults.record_layout import RECENT
from tests.support.cli import invoke
from tests.support.inspection import inspect, write_job

RANKS = 8


def times_of(lateness, transfer=1e-4):
    """All ranks leave a call together."""
    return lateness.max(axis=0) - lateness + transfer


def late_by(seconds, ranks, rng):
    """`ranks` has the late one of each call. The others arrive within 20 µs."""
    lateness = rng.uniform(0, 2e-5, (RANKS, len(ranks)))
    lateness[ranks, np.arange(len(ranks))] += seconds
    return lateness


def assert_close(report, seconds, share):
    waits = seconds - seconds.min(axis=0)
    caused = np.bincount(seconds.argmin(axis=0), waits.sum(axis=0), RANKS)
    for key, truth in {"waited_s": waits.sum(axis=1), "caused_wait_s": caused}.items():
        found = [rank[key] for rank in report["ranks"]]
        np.testing.assert_allclose(found, truth, rtol=0, atol=share * truth.max())


def test_a_short_run_is_exact_whatever_the_clocks(tmp_path):
    rng = np.random.default_rng(0)
    seconds = times_of(rng.exponential(0.01, (RANKS, 200)), rng.uniform(0, 0.01, 200))
    write_job(tmp_path, seconds)
    report = inspect(tmp_path)
    assert_close(report, seconds, 1e-6)
    (site,) = report["sites"]
    assert (site["calls"], site["bytes"], site["late_rank"]) == (200, 800, None)
    assert site["transfer_s"] == pytest.approx(seconds.min(axis=0).sum(), 1e-6)


@pytest.mark.parametrize(
    ("chances", "late"),
    [
        ({5: 1}, 5),
        ({5: 0.8, 2: 0.2}, 5),
        ({5: 0.5, 2: 0.5}, None),
        (dict.fromkeys(range(RANKS), 1 / RANKS), None),
    ],
)
def test_a_long_run_keeps_its_totals_while_the_late_rank_changes(tmp_path, chances, late):
    rng, count = np.random.default_rng(1), 20 * RECENT
    ranks = rng.choice(list(chances), count, p=list(chances.values()))
    seconds = times_of(late_by(0.002, ranks, rng), rng.uniform(2e-4, 4e-4, count))
    write_job(tmp_path, seconds)
    report = inspect(tmp_path)
    assert_close(report, seconds, 0.05)
    assert report["sites"][0]["late_rank"] == late


def test_a_rank_that_has_only_lately_become_late_is_named(tmp_path):
    ranks = np.repeat([5, 2], [9 * RECENT, RECENT])
    write_job(tmp_path, times_of(late_by(0.002, ranks, np.random.default_rng(5))))
    overall, lately = inspect(tmp_path)["verdict"][1:3]
    assert overall.startswith("Rank 5 keeps")
    assert lately.startswith("In the last 6.3") and " s, rank 2 keeps" in lately


def test_a_stall_long_ago_is_still_charged_and_a_slow_start_is_not(tmp_path):
    rng, count = np.random.default_rng(2), 20 * RECENT
    lateness, transfers = rng.uniform(0, 2e-5, (RANKS, count)), np.full(count, 1e-4)
    lateness[3, 777], transfers[0] = 30, 10
    write_job(tmp_path, seconds := times_of(lateness, transfers))
    report = inspect(tmp_path)
    assert_close(report, seconds, 0.02)
    assert report["sites"][0]["late_rank"] == 3


def test_a_hiccup_makes_no_culprit(tmp_path):
    lateness = np.zeros((RANKS, 20))
    lateness[3, 0] = 0.4
    write_job(tmp_path, times_of(lateness))
    assert inspect(tmp_path)["sites"][0]["late_rank"] is None


def test_missing_ranks_are_named_and_the_rest_still_judged(tmp_path):
    lateness = late_by(0.1, np.full(20, 4), np.random.default_rng(3))
    write_job(tmp_path, times_of(lateness), ranks=[0, 1, 4, 5, 6])
    report = inspect(tmp_path)
    assert (report["missing_ranks"], report["sites"][0]["late_rank"]) == ([2, 3, 7], 4)
    assert "no record of ranks 2, 3, 7" in report["verdict"][-1]


def test_the_trace_puts_all_hosts_on_one_clock(tmp_path):
    lateness = late_by(0.1, np.arange(RANKS), np.random.default_rng(4))
    write_job(tmp_path, times_of(lateness))
    invoke("inspect", tmp_path, "--perfetto", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    calls, waits = ([e for e in events if e.get("cat") == kind] for kind in ("call", "wait"))
    ends = np.reshape([call["ts"] + call["dur"] for call in calls], (RANKS, RANKS))
    assert np.ptp(ends, axis=0).max() < 1
    np.testing.assert_allclose([wait["dur"] for wait in waits], [1e5] * RANKS * (RANKS - 1), 1e-3)
