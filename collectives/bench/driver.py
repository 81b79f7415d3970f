"""The one loop of every benchmark: try the contenders, check them, time them, write their rows."""

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collectives.bench.errors import ConfigError
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import (
    REPEATS,
    RoundSchedule,
    Subject,
    Timing,
    time_interleaved,
)
from collectives.bench.results.schema import Outcomes, Row, Skip
from collectives_runtime.errors import ArgumentError

#: The data of trial calls. Checks use the draws after it.
WARM_DRAW = 0
CHECKED_CALLS = 3
#: Fields of a row, by name.
Columns = dict[str, Any]


@dataclass(frozen=True)
class Prepared:
    """A contender on this rank, ready to be checked and timed."""

    subject: Subject
    #: Says what the latest call ran.
    describe: Callable[[], Columns]
    #: Takes the draw, and what the checked calls returned.
    count_wrong: Callable[[int, list[Any]], int]
    #: Writes a draw's inputs, and poisons the results.
    load: Callable[[int], None] = lambda draw: None
    #: How many calls in a row give the same result.
    checked_calls: int = CHECKED_CALLS


#: What a rank runs that takes no part, and only keeps step.
IDLE = Prepared(Subject([lambda: None], idle=True), dict, lambda draw, returned: 0)


@dataclass
class Contender:
    """A row to be measured: one way to do an experiment's work, be it ours or another library's."""

    algorithm: str
    #: Raises ArgumentError, or its first call does, if the contender cannot run.
    prepare: Callable[[], Prepared]
    method: str = "direct"
    variant: str | None = None
    columns: Columns = field(default_factory=dict)
    prepared: Prepared = IDLE
    refusal: str | None = None


@dataclass
class Experiment:
    """Contenders take turns on one piece of work. Every method is collective over the whole job."""

    job: Job
    schedule: RoundSchedule
    #: What all its rows have in common.
    columns: Columns
    bus_factor: float = 0.0
    #: On how many draws of data the results are checked.
    checks: int = 1
    #: The rank whose word is taken for what ran.
    witness: int = 0

    def measure(self, contenders: Iterable[Contender]) -> Outcomes:
        if self.schedule.timing == "graph" and self.job.world.backend != "cuda":
            what = f"{self.columns['case']}: {self.columns['collective']}"
            return [Skip(what, "graph timing needs the cuda back end")]
        contenders = list(contenders)
        admitted = self.admit(contenders)
        wrong = np.zeros(len(admitted), int)
        for draw in range(WARM_DRAW + 1, WARM_DRAW + 1 + self.checks):
            wrong = np.maximum(wrong, [self._check(each.prepared, draw) for each in admitted])
        totals = np.sum(self.job.gather(wrong), axis=0).tolist()
        time = self._time_in_repeats if self.schedule.seconds else self.time
        rows = list(map(self._row, admitted, time(admitted, self.schedule), totals))
        self.finish()
        return [*self.relate(rows), *self._skips(contenders)]

    def admit(self, contenders: Sequence[Contender]) -> list[Contender]:
        """Return those that every rank can run, and mark the others refused.

        Each makes one call, which connects, compiles and loads what a graph could not.
        """
        own: list[Any] = [contender.refusal or self._try(contender) for contender in contenders]
        for contender, *trials in zip(contenders, *self.job.gather(own), strict=True):
            contender.refusal = next((each for each in trials if isinstance(each, str)), None)
            if not contender.refusal:
                contender.columns |= trials[self.witness]
        return [contender for contender in contenders if not contender.refusal]

    def time(self, contenders: Sequence[Contender], schedule: RoundSchedule) -> list[Timing]:
        return time_interleaved(self.job, [each.prepared.subject for each in contenders], schedule)

    def figures(self, contender: Contender, timing: Timing) -> Columns:
        """Return the fields of a row that come from its timing."""
        return timing.columns()

    def relate(self, rows: list[Row]) -> list[Row]:
        """Add the figures that come from several rows."""
        return rows

    def finish(self) -> None:
        self.job.world.synchronize()
        self.job.device.synchronize()  # Our groups do not know of another library's calls.

    def _time_in_repeats(
        self, contenders: Sequence[Contender], schedule: RoundSchedule
    ) -> list[Timing]:
        """Prepare them anew for each, and each first as often as last, so that luck evens out."""
        assert schedule.seconds
        schedule, repeats = replace(schedule, seconds=schedule.seconds / REPEATS), []
        for repeat in range(REPEATS if contenders else 0):
            fresh = [replace(each, columns={}) for each in contenders]
            self.admit(fresh[::-1] if repeat % 2 else fresh)
            if refusal := next(filter(None, (each.refusal for each in fresh)), None):
                raise ConfigError(f"{self.columns['case']}: in a repeat, {refusal}")
            gc.collect()
            repeats.append(self.time(fresh, schedule))
            schedule = replace(schedule, calls=repeats[0][0].calls)
        return [Timing.joined(parts) for parts in zip(*repeats, strict=True)]

    def _try(self, contender: Contender) -> Columns | str:
        """Return what ran, or why nothing can."""
        try:
            contender.prepared = prepared = contender.prepare()
            prepared.load(WARM_DRAW)
            prepared.subject.calls[0]()
            ran = prepared.describe()
        except ArgumentError as error:
            return str(error)
        self.finish()
        return ran

    def _check(self, prepared: Prepared, draw: int) -> int:
        """Run the last calls the way they are timed, and count the wrong elements."""
        calls = prepared.subject.batch(-prepared.checked_calls, prepared.checked_calls)
        if prepared.subject.idle:
            return 0
        # A call on other data comes first, so that what it leaves behind cannot pass for a result.
        prepared.load(WARM_DRAW)
        calls[-1]()
        prepared.load(draw)
        if self.schedule.timing == "graph":
            calls = [self.job.device.capture(calls)]
        returned = [call() for call in calls]
        self.finish()
        return prepared.count_wrong(draw, returned)

    def _row(self, contender: Contender, timing: Timing, wrong: int) -> Row:
        columns: Columns = {
            "ranks": self.job.world.size,
            "timing": self.schedule.timing,
            "rotate": self.schedule.rotate,
            "algorithm": contender.algorithm,
            "method": contender.method,
            "variant": contender.variant,
        }
        columns |= self.columns | contender.columns | self.figures(contender, timing)
        columns["over_loopback"] = self.job.nccl_uses_loopback and "nccl" in columns["ran"].lower()
        # The time to issue a call says nothing of how fast its data move.
        algbw = 0.0 if self.schedule.timing == "host" else columns["bytes"] / timing.time_us / 1e3
        busbw = algbw * self.bus_factor
        return Row(**columns, algbw=algbw, busbw=busbw, wrong=wrong, checked=self.checks > 0)

    def _skips(self, contenders: Sequence[Contender]) -> list[Skip]:
        """A reason is given once for an algorithm, with the first method that it stopped."""
        skips: dict[tuple[str, str], Skip] = {}
        for each in contenders:
            if each.refusal:
                method = "" if each.method == "direct" else f", {each.method}"
                skip = Skip(f"{self.columns['case']}: {each.algorithm}{method}", each.refusal)
                skips.setdefault((each.algorithm, each.refusal), skip)
        return list(skips.values())
