"""The independent work of the "serial" and "overlapped" methods."""

from dataclasses import replace

from collectives.bench.calls.experiment import CallExperiment
from collectives.bench.harness.devices import Action
from collectives.bench.harness.timing import Subject, time_interleaved

_FIRST_STEPS = 1000
# A launch has a fixed cost, so one proportion does not find the length.
_CORRECTIONS = 4
_ROUNDS = 3


def work_as_long_as(experiment: CallExperiment, arrays: str, algorithm: str) -> Action:
    """Time the blocking call, and fit work to it by the same clock. Collective over the job.

    This also loads the work's kernel, which would wait for any collective that was pending.
    """
    job, steps = experiment.job, _FIRST_STEPS
    schedule = replace(experiment.schedule, rounds=_ROUNDS)
    admitted = experiment.admit([experiment.ours(arrays, algorithm, "direct")])
    # A call that is refused has no timing, and is refused beside the work too.
    for call in experiment.time(admitted, schedule):
        schedule = replace(schedule, calls=call.calls, rotate=False)
        for _ in range(_CORRECTIONS):
            (work,) = time_interleaved(job, [Subject([job.device.busy_work(steps)])], schedule)
            steps = max(1, round(steps * call.time_us / work.time_us))
    return job.device.busy_work(steps)
