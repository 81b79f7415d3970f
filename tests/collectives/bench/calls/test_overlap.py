"""Fitting work to a call, on a clock that the test makes up."""

from types import SimpleNamespace

import pytest

from collectives.bench.calls import overlap
from collectives.bench.harness.timing import RoundSchedule


@pytest.mark.parametrize("call_us", [20, 300, 50_000])
@pytest.mark.parametrize("step_us", [0.0003, 0.003])
def test_work_lasts_as_long_as_the_call_despite_a_launch_s_cost(monkeypatch, call_us, step_us):
    def time_interleaved(job, subjects, schedule):
        return [SimpleNamespace(time_us=subject.calls[0]()) for subject in subjects]

    monkeypatch.setattr(overlap, "time_interleaved", time_interleaved)
    device = SimpleNamespace(busy_work=lambda steps: lambda: 3 + steps * step_us)
    experiment = SimpleNamespace(
        job=SimpleNamespace(device=device),
        schedule=RoundSchedule(),
        ours=lambda arrays, algorithm, method: algorithm,
        admit=list,
        time=lambda contenders, schedule: [SimpleNamespace(time_us=call_us, calls=5)],
    )
    work = overlap.work_as_long_as(experiment, "ordinary", "auto")
    assert work() == pytest.approx(call_us, rel=0.03)
