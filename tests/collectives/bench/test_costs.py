"""A contender's cost over its baseline, on a clock that the test makes up."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from collectives.bench.acceptance import judge
from collectives.bench.config.files import read_benchmarks
from collectives.bench.config.keys import Overrides
from collectives.bench.costs import paired_ratio, with_costs
from collectives.bench.driver import Contender, Experiment, Prepared
from collectives.bench.errors import ConfigError
from collectives.bench.harness import job as job_module
from collectives.bench.harness import timing
from collectives.bench.harness.devices import HostDevice
from collectives.bench.harness.timing import REPEATS, Subject
from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults.record import JobPlace, Record

CASE = "name: c\ncollective: all_reduce\nsizes: 8\nalgorithm: [auto, mpi]\n"
LIMIT = "baseline: mpi\nmax_cost: 0.5%\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(CASE + text)
        return read_benchmarks(tmp_path / "c.yaml", Overrides())[0]

    return read


@pytest.fixture
def measure(read, monkeypatch):
    """Calls take 5 ms. The machine grows slower, and each preparation has its `luck`."""
    clock, random = SimpleNamespace(now=0.0, in_setting=False), np.random.default_rng(0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timing, "core_wait_seconds", lambda: 0.0)
    monkeypatch.setattr("collectives.bench.driver.gc", SimpleNamespace(collect=lambda: None))
    world = SimpleNamespace(backend="host", size=1, synchronize=lambda: None)
    job = SimpleNamespace(world=world, device=HostDevice(), nccl_uses_loopback=False)
    job.barrier, job.gather = lambda: None, lambda value: [value]

    @contextmanager
    def setting():
        clock.in_setting = True
        yield
        clock.in_setting = False

    def measure(cost, luck=0.0, background=0.0):
        def contender(name, factor, **options):
            def prepare():
                own = 0.005 * factor * random.normal(1, luck)

                def call():
                    slowdown = (1 + clock.now / 5) * (1 + background * (not clock.in_setting))
                    clock.now += own * slowdown * random.normal(1, 0.01)

                return Prepared(Subject([call], **options), lambda: {"ran": name}, lambda *_: 0)

            return Contender(name, prepare)

        benchmark = read(LIMIT)
        columns = {"case": "c", "collective": "all_reduce", "bytes": 8, "dtype": "int64"}
        experiment = Experiment(job, benchmark.case.workloads[0].schedule, columns)
        both = contender("auto", 1 + cost), contender("mpi", 1, setting=setting)
        return with_costs(experiment.measure(both), benchmark), benchmark

    return measure


def failures(rows, benchmark):
    return " ".join(judge(rows, [benchmark], ["a"]).failures)


@pytest.mark.parametrize(("cost", "reason"), [(0.001, ""), (0.009, "c: a cost is over 0.5%.")])
def test_a_cost_is_told_from_its_limit_while_the_machine_drifts(measure, cost, reason):
    (ours, theirs), benchmark = measure(cost)
    assert ours.time_ratio == pytest.approx(1 + cost, abs=0.001)
    assert (ours.calls, len(ours.repeats)) == (theirs.calls, REPEATS)
    assert failures([ours, theirs], benchmark) == reason


def test_work_in_the_background_counts_if_the_baseline_s_turns_pause_it(measure):
    assert "over 0.5%" in failures(*measure(0, background=0.01))


def test_a_lucky_model_does_not_pass_for_a_gain(measure):
    assert "too noisy to tell from 0.5%" in failures(*measure(0, luck=0.02))


def test_what_was_not_measured_soundly_does_not_pass(measure):
    (ours, theirs), benchmark = measure(0)
    assert "busy host" in failures([ours, replace(theirs, core_wait=0.5)], benchmark)
    for rows in ([], [theirs], [replace(ours, time_ratio=None)]):
        assert "missing" in failures(rows, benchmark)


def test_the_interval_holds_the_true_ratio_19_times_in_20_despite_stalls():
    random, held = np.random.default_rng(0), []
    for _ in range(400):
        times = random.normal(1, 0.03, (2, REPEATS, 30)) * random.normal(1, 0.005, (2, REPEATS, 1))
        ours, theirs = (times + 5 * (random.random(times.shape) < 0.02)).reshape(2, -1)
        ratio, margin = paired_ratio(1.004 * ours, theirs, [30] * REPEATS)
        held.append(abs(ratio - 1.004) < margin < 0.02)
    assert 0.92 < np.mean(held) < 0.98


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_cost: 1%", ":5: max_cost: it needs one `baseline`"),
        ("max_cost: 1%\nbaseline: all_reduce", "which is an algorithm or a method"),
        ("max_cost: 0.5\nbaseline: mpi", ":5: max_cost: expected a percentage"),
        ("seconds: 5", ":5: seconds: it says for how long a `max_cost`"),
    ],
)
def test_a_bad_limit_is_explained(read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


def test_an_unrecorded_turn_rests_the_record_and_needs_one_to_compare_with(monkeypatch):
    record, told = Record(JobPlace("job", 0, 1)), []
    record.collectors.append(SimpleNamespace(pause=told.append))
    monkeypatch.setattr(job_module, "own_record", lambda: record)
    before = bytes(record.memory)
    with job_module.recording_paused()():
        record.beat()
        assert (told, bytes(record.memory) == before) == ([True], True)
    record.beat()
    assert (told, bytes(record.memory) == before) == ([True, False], False)
    monkeypatch.setattr(job_module, "own_record", lambda: None)
    with pytest.raises(ArgumentError, match="nothing to compare it with"):
        job_module.recording_paused()
