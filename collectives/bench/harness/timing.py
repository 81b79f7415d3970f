"""Timing several subjects in interleaved rounds."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from collectives.bench.harness.cores import core_wait_seconds, other_threads_wakeups
from collectives.bench.harness.devices import Action
from collectives.bench.harness.job import Job
from collectives.bench.results.schema import REWRITTEN

TIMINGS = ("eager", REWRITTEN, "graph", "host")
GRAPH_CALLS = 20
_EAGER_CALLS = 2000
FEWEST_CALLS = 3
#: How often contenders that are timed in pairs are prepared anew.
REPEATS = 8
# So few that no launch queue fills, which would make the host wait for the device.
_HOST_BATCH = 30
_SINGLE_CALLS = 200
_ROUND_SECONDS = 0.02
_EAGER_TRIALS = 3
_GROWTH = 9
_STRAGGLER_FACTOR = 1.25

# Runs one round, and returns its seconds a call.
_Runner = Callable[[], float]


class _Turn(NamedTuple):
    """One subject's round on this rank, in seconds, and the share of it spent without a core."""

    per_call: float
    elapsed: float
    core_wait: float
    wakeups: int


class _Pace(NamedTuple):
    """What surrounds a call that is waited for by itself. Only what follows it is timed."""

    rewrite: bool = False
    barrier_before: bool = False
    barrier_after: bool = False


_ONE_BY_ONE = {
    # Without the barrier, one rank's call would include the rest of another's writing.
    REWRITTEN: _Pace(rewrite=True, barrier_before=True),
    "blocking": _Pace(),
    "lockstep": _Pace(barrier_after=True),
    "aligned": _Pace(barrier_before=True),
}
_MOST_CALLS = {"graph": GRAPH_CALLS} | dict.fromkeys(_ONE_BY_ONE, _SINGLE_CALLS)


@dataclass(frozen=True)
class RoundSchedule:
    """How to time. Without `calls`, a round has as many as fill a fixed time."""

    timing: str = "eager"
    rotate: bool = False
    rounds: int = 7
    calls: int | None = None
    warmup: int = 1
    #: Of the timed graph.
    replays: int = 1
    #: Calls take turns on as many operands as fit in so many bytes, as in nccl-tests.
    spread_bytes: int = 0
    #: Whether calls in place get enough operands that no sum overflows.
    keeps_finite: bool = True
    #: Whether further calls are timed one by one.
    times_tail: bool = True
    #: In place of `rounds`: for so long, turns are paired. They have equal numbers of calls, and
    #: every other round is in reverse order.
    seconds: float | None = None

    @property
    def most_timed(self) -> int:
        return self.calls or _MOST_CALLS.get(self.timing, _EAGER_CALLS)

    @property
    def is_one_by_one(self) -> bool:
        return self.timing in _ONE_BY_ONE

    def with_warmup(self, timed: int) -> int:
        """Count all the calls of a round that times `timed` of them."""
        return 2 * timed if self.timing == "graph" else timed + self.warmup


@dataclass(frozen=True)
class Subject:
    """The same call on each set of operands. Rounds take the sets in turn.

    Calls that spoil their own input give `reset`, and how many may run before it is needed.
    `rewrite` writes the input of the call with that index. Each turn runs within `setting()`.
    """

    calls: Sequence[Action]
    reset: Action = lambda: None
    lifetime: int | None = None
    idle: bool = False
    rewrite: Callable[[int], None] = lambda index: None
    setting: Callable[[], AbstractContextManager[object]] = nullcontext

    def batch(self, start: int, count: int) -> list[Action]:
        return [self.calls[index % len(self.calls)] for index in range(start, start + count)]


@dataclass(frozen=True)
class Timing:
    """Microseconds a call. Arrays have a line for each of `ranks`, and a column per sample."""

    calls: int
    ranks: list[int]
    rounds: np.ndarray
    singles: np.ndarray
    #: The share of the median round for which some rank was waiting for a core.
    core_wait: float = 0.0
    #: Of a rank's other threads, in a second.
    wakeups: float = 0.0
    #: The rounds of each part, if it was joined from several.
    repeats: list[int] = field(default_factory=list)

    @classmethod
    def joined(cls, parts: Sequence["Timing"]) -> "Timing":
        return replace(
            parts[0],
            rounds=np.hstack([part.rounds for part in parts]),
            core_wait=float(np.median([part.core_wait for part in parts])),
            wakeups=float(np.mean([part.wakeups for part in parts])),
            repeats=[part.rounds.shape[1] for part in parts],
        )

    @property
    def time_us(self) -> float:
        return self.time_us_of(self.ranks)

    def time_us_of(self, ranks: Sequence[int]) -> float:
        """Return the time as if these ranks had run alone."""
        return float(np.median(self.rounds[np.isin(self.ranks, ranks)].max(axis=0)))

    def columns(self) -> dict[str, Any]:
        """Return the timing fields of a results row."""
        by_round, by_rank = self.rounds.max(axis=0), np.median(self.rounds, axis=1)
        low, high = np.percentile(by_round, [25, 75])
        slowest = int(by_rank.argmax())
        # A straggler is far behind the typical rank in every round, which noise seldom is.
        behind = self.rounds[slowest] > _STRAGGLER_FACTOR * np.median(self.rounds, axis=0)
        columns = {
            "time_us": self.time_us,
            "noise": float(high - low) / self.time_us,
            "rounds_us": by_round.round(3).tolist(),
            "ranks_us": dict(zip(map(str, self.ranks), by_rank.round(3).tolist(), strict=True)),
            "core_wait": round(self.core_wait, 3),
            "wakeups": round(self.wakeups),
            "repeats": self.repeats,
            "calls": self.calls,
            "slowest_rank": self.ranks[slowest],
            "straggler": self.ranks[slowest] if behind.size > 2 and behind.all() else None,
        }
        if self.singles.size:
            median, tail = np.percentile(self.singles.max(axis=0), [50, 99]).tolist()
            columns |= {"latency_us": median, "tail_us": tail}
        return columns


def time_interleaved(
    job: Job, subjects: Sequence[Subject], schedule: RoundSchedule
) -> list[Timing]:
    """Time each subject. They take turns round by round, so that drift touches all alike."""
    if not subjects:
        return []
    counts = _first_counts(job, subjects, schedule)
    if schedule.seconds:
        counts = [min(counts)] * len(counts)
        schedule = replace(schedule, calls=counts[0], times_tail=False)
    runners = _prepare(job, subjects, counts, schedule)
    by_round = []
    for order in _orders(job, schedule):
        by_round.append(_one_round(job, subjects[order], runners[order], schedule)[order])
        if schedule.timing in ("eager", REWRITTEN) and not schedule.calls:
            # When ranks lose their cores to other work, a call takes a thousand times as long.
            made = np.add(counts, schedule.warmup)
            bearable = _fitting_counts(job, by_round[-1], made, _GROWTH * _ROUND_SECONDS)
            counts = np.minimum(counts, bearable).tolist()
            runners = _prepare(job, subjects, counts, schedule)
    singles = [_single_calls(job, c, n, schedule) for c, n in zip(subjects, counts, strict=True)]
    own = zip(subjects, zip(*by_round, strict=True), singles, strict=True)
    by_rank = job.gather([None if subject.idle else parts for subject, *parts in own])
    return [_timing(n, schedule, parts) for n, *parts in zip(counts, *by_rank, strict=True)]


def _orders(job: Job, schedule: RoundSchedule) -> Iterator[slice]:
    """Yield the order of each round's turns."""
    if not schedule.seconds:
        yield from [slice(None)] * schedule.rounds
        return
    end = time.perf_counter() + schedule.seconds
    while True:
        yield from (slice(None), slice(None, None, -1))
        if job.gather(time.perf_counter() >= end)[0]:
            return


def _timing(calls: int, schedule: RoundSchedule, by_rank: Sequence[Any]) -> Timing:
    """Each rank gives a subject's turns and single calls, or None if it was idle."""
    active = {rank: parts for rank, parts in enumerate(by_rank) if parts}
    turns, singles = map(np.array, zip(*active.values(), strict=True))
    per_call, elapsed, core_wait, wakeups = np.moveaxis(turns, 2, 0)
    # A graph is timed by the GPU, which does not wait for the host's cores.
    wait = 0.0 if schedule.timing == "graph" else float(np.median(core_wait.max(axis=0)))
    rate = float(wakeups.sum() / elapsed.sum())
    return Timing(calls, list(active), per_call * 1e6, singles * 1e6, wait, rate)


def _prepare(
    job: Job, subjects: Sequence[Subject], counts: Sequence[int], schedule: RoundSchedule
) -> list[_Runner]:
    kinds = {"eager": _eager_round, "graph": _graph_round, "host": _host_round}
    prepare = (kinds | dict.fromkeys(_ONE_BY_ONE, _one_by_one_round))[schedule.timing]
    return [prepare(job, c, count, schedule) for c, count in zip(subjects, counts, strict=True)]


def _one_round(
    job: Job, subjects: Sequence[Subject], runners: Sequence[_Runner], schedule: RoundSchedule
) -> list[_Turn]:
    turns = []
    for subject, run in zip(subjects, runners, strict=True):
        _reset(job, subject, schedule)
        # From before the barrier: a rank that loses its core on leaving it delays the others.
        arrival, waited = time.perf_counter(), core_wait_seconds()
        job.barrier()
        with subject.setting():
            woken, start, per_call = other_threads_wakeups(), time.perf_counter(), run()
            waited, end = core_wait_seconds() - waited, time.perf_counter()
            woken = max(0, other_threads_wakeups() - woken)
        turns.append(_Turn(per_call, end - start, waited / (end - arrival), woken))
    return turns


def _reset(job: Job, subject: Subject, schedule: RoundSchedule) -> None:
    subject.reset()
    if schedule.rotate:
        job.evict_cache()
    job.device.synchronize()


def _first_counts(job: Job, subjects: Sequence[Subject], schedule: RoundSchedule) -> list[int]:
    """Warm every subject up, and agree between ranks on how many calls its rounds time."""
    for subject in subjects:
        subject.reset()
        subject.calls[0]()
    job.device.synchronize()
    most = schedule.most_timed
    lasting = [min(most, c.lifetime - schedule.warmup) if c.lifetime else most for c in subjects]
    limits = np.min(job.gather(lasting), axis=0)
    if schedule.calls:
        return limits.tolist()
    # Trial rounds grow by steps, so that a slow call is never tried in large numbers.
    timing = schedule.timing if schedule.is_one_by_one else "eager"
    trial = replace(schedule, timing=timing, rotate=False)
    counts = np.minimum(limits, FEWEST_CALLS)
    for _ in range(1 if schedule.timing == "graph" else _EAGER_TRIALS):
        runners = _prepare(job, subjects, counts.tolist(), trial)
        turns = _one_round(job, subjects, runners, trial)
        fitting = _fitting_counts(job, turns, counts + trial.warmup, _ROUND_SECONDS)
        counts = np.minimum.reduce([fitting, limits, _GROWTH * counts])
    return counts.tolist()


def _fitting_counts(job: Job, turns: list[_Turn], made: np.ndarray, budget: float) -> np.ndarray:
    """Say how many calls fit, with their untimed work, from turns that `made` so many."""
    slowest = np.max(job.gather([turn.elapsed for turn in turns]), axis=0) / made
    return np.maximum(FEWEST_CALLS, budget / slowest).astype(int)


def _one_by_one(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> list[float]:
    """Return the seconds of each call after the warm-up."""
    pace, seconds = _ONE_BY_ONE.get(schedule.timing, _Pace()), []
    for index, call in enumerate(subject.batch(0, schedule.warmup + count)):
        if pace.rewrite:
            subject.rewrite(index % len(subject.calls))
            job.device.synchronize()
        if pace.barrier_before:
            job.barrier()
        start = time.perf_counter()
        call()
        job.device.synchronize()
        if pace.barrier_after:
            job.comm.Barrier()
        seconds.append(time.perf_counter() - start)
    return seconds[schedule.warmup :]


def _one_by_one_round(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> _Runner:
    return lambda: sum(_one_by_one(job, subject, count, schedule)) / count


def _eager_round(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> _Runner:
    warm, timed = subject.batch(0, schedule.warmup), subject.batch(schedule.warmup, count)

    def run() -> float:
        for call in warm:
            call()
        job.device.synchronize()
        start = time.perf_counter()
        for call in timed:
            call()
        job.device.synchronize()
        return (time.perf_counter() - start) / count

    return run


def _host_round(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> _Runner:
    warm, timed = subject.batch(0, schedule.warmup), subject.batch(schedule.warmup, count)
    batches = [timed[first : first + _HOST_BATCH] for first in range(0, count, _HOST_BATCH)]

    def run() -> float:
        for call in warm:
            call()
        seconds = 0.0
        for batch in batches:
            job.device.synchronize()
            start = time.perf_counter()
            for call in batch:
                call()
            seconds += time.perf_counter() - start
        job.device.synchronize()
        return seconds / count

    return run


def _graph_round(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> _Runner:
    warm = timed = job.device.capture(subject.batch(0, count))
    if len(subject.calls) > 1:
        timed = job.device.capture(subject.batch(count, count))

    def replay() -> None:
        for _ in range(schedule.replays):
            timed()

    def run() -> float:
        # The warm replay absorbs the ranks' skew, and runs while the host queues the timed one.
        warm()
        return job.device.seconds(replay) / (count * schedule.replays)

    return run


def _single_calls(job: Job, subject: Subject, count: int, schedule: RoundSchedule) -> list[float]:
    """Time calls one by one, since the mean of a round hides their tail."""
    if schedule.timing not in ("eager", REWRITTEN) or not schedule.times_tail:
        return []
    _reset(job, subject, schedule)
    job.barrier()
    return _one_by_one(job, subject, min(count, _SINGLE_CALLS), schedule)
