"""Timing several contenders in interleaved rounds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collectives.bench.devices import Call
from collectives.bench.job import Job

GRAPH_CALLS = 20
_EAGER_CALLS = 2000
_FEWEST_CALLS = 3
_SINGLE_CALLS = 200
_STRAGGLER_FACTOR = 1.25


@dataclass(frozen=True)
class Schedule:
    """How to time. Without `calls`, a round has as many as fit in `round_seconds`."""

    timing: str = "eager"
    rotate: bool = False
    rounds: int = 7
    calls: int | None = None
    warmup: int = 1
    round_seconds: float = 0.02

    @property
    def most_timed(self) -> int:
        return self.calls or (GRAPH_CALLS if self.timing == "graph" else _EAGER_CALLS)

    def with_warmup(self, timed: int) -> int:
        """Count all the calls of a round that times `timed` of them."""
        return 2 * timed if self.timing == "graph" else timed + self.warmup


@dataclass(frozen=True)
class Contender:
    """The same call on each set of operands. Rounds take the sets in turn.

    Calls that spoil their own input give `reset`, and how many may run before it is needed.
    """

    calls: Sequence[Call]
    reset: Callable[[], None] = lambda: None
    lifetime: int | None = None
    idle: bool = False

    def batch(self, start: int, count: int) -> list[Call]:
        return [self.calls[index % len(self.calls)] for index in range(start, start + count)]


@dataclass(frozen=True)
class Timing:
    """Microseconds a call. Arrays have a line for each of `ranks`, and a column per sample."""

    calls: int
    ranks: list[int]
    rounds: np.ndarray
    singles: np.ndarray

    @property
    def time_us(self) -> float:
        return float(np.median(self.rounds.max(axis=0)))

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
            "calls": self.calls,
            "slowest_rank": self.ranks[slowest],
            "straggler": self.ranks[slowest] if behind.size > 2 and behind.all() else None,
        }
        if self.singles.size:
            median, tail = np.percentile(self.singles.max(axis=0), [50, 99]).tolist()
            columns |= {"latency_us": median, "tail_us": tail}
        return columns


def race(job: Job, contenders: Sequence[Contender], schedule: Schedule) -> list[Timing]:
    """Time each contender. They take turns round by round, so that drift touches all alike."""
    if not contenders:
        return []
    counts = _calls_per_round(job, contenders, schedule)
    prepare = _graph_round if schedule.timing == "graph" else _eager_round
    entries = list(zip(contenders, counts, strict=True))
    runners = [prepare(job, contender, count, schedule) for contender, count in entries]
    rounds: list[list[float]] = [[] for _ in contenders]
    for _ in range(schedule.rounds):
        for (contender, count), run, seconds in zip(entries, runners, rounds, strict=True):
            _line_up(job, contender, schedule)
            seconds.append(run() / count)
    singles = [_single_calls(job, contender, count, schedule) for contender, count in entries]

    timings = []
    mine = [None if c.idle else pair for c, *pair in zip(contenders, rounds, singles, strict=True)]
    for count, by_rank in zip(counts, zip(*job.gather(mine), strict=True), strict=True):
        active = {rank: pair for rank, pair in enumerate(by_rank) if pair}
        all_rounds, all_singles = (
            np.array(part) * 1e6 for part in zip(*active.values(), strict=True)
        )
        timings.append(Timing(count, list(active), all_rounds, all_singles))
    return timings


def _line_up(job: Job, contender: Contender, schedule: Schedule) -> None:
    contender.reset()
    if schedule.rotate:
        job.evict_cache()
    job.device.synchronize()
    job.barrier()


def _calls_per_round(job: Job, contenders: Sequence[Contender], schedule: Schedule) -> list[int]:
    """Warm every contender up, and agree between ranks on how many calls its rounds time."""
    counts = []
    for contender in contenders:
        contender.reset()
        contender.calls[0]()
        job.world.synchronize()
        count = schedule.most_timed
        if not schedule.calls:
            job.barrier()
            seconds = min(_wait_for(job, call) for call in contender.batch(1, 2))
            count = min(count, max(_FEWEST_CALLS, int(schedule.round_seconds / seconds)))
        if contender.lifetime:
            count = min(count, contender.lifetime - schedule.warmup)
        counts.append(count)
    return np.min(job.gather(counts), axis=0).tolist()


def _wait_for(job: Job, call: Call) -> float:
    start = time.perf_counter()
    call()
    job.device.synchronize()
    return time.perf_counter() - start


def _eager_round(
    job: Job, contender: Contender, count: int, schedule: Schedule
) -> Callable[[], float]:
    warm, timed = contender.batch(0, schedule.warmup), contender.batch(schedule.warmup, count)

    def run() -> float:
        for call in warm:
            call()
        job.device.synchronize()
        start = time.perf_counter()
        for call in timed:
            call()
        job.device.synchronize()
        return time.perf_counter() - start

    return run


def _graph_round(
    job: Job, contender: Contender, count: int, schedule: Schedule
) -> Callable[[], float]:
    warm = timed = job.device.capture(contender.batch(0, count))
    if len(contender.calls) > 1:
        timed = job.device.capture(contender.batch(count, count))

    def run() -> float:
        # The warm replay absorbs the ranks' skew, and runs while the host queues the timed one.
        warm()
        return job.device.seconds(timed)

    return run


def _single_calls(job: Job, contender: Contender, count: int, schedule: Schedule) -> list[float]:
    """Time calls one by one, since the mean of a round hides their tail."""
    if schedule.timing == "graph":
        return []
    _line_up(job, contender, schedule)
    calls = contender.batch(0, schedule.warmup + min(count, _SINGLE_CALLS))
    return [_wait_for(job, call) for call in calls][schedule.warmup :]
