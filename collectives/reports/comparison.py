"""Sets two runs side by side, and tells a slowdown from noise."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from collectives.bench.results.caveats import TUNED, busy_caveats, is_noted_as_busy, notes_of
from collectives.bench.results.labels import timing_label
from collectives.bench.results.schema import SERIES, Results, Row
from collectives.reports.counterparts import CALL, counterparts
from collectives.reports.logs.rows import is_log
from collectives_runtime.errors import ArgumentError

# Facts about a run that make its times another machine's.
_SETTING = ("backend", "device", "link", "ranks_per_gpu", "mpi")
# Beyond this, a pair that is within its margin may still hide a large change.
_MOST_NOISE = 0.25


@dataclass(frozen=True)
class Change:
    """One measurement in both runs."""

    old: Row
    new: Row
    tolerance: float
    #: Whether each was timed on a busy host.
    is_old_busy: bool
    is_new_busy: bool

    @property
    def ratio(self) -> float:
        return self.new.time_us / self.old.time_us

    @property
    def margin(self) -> float:
        """The share by which the times may differ and still count as the same."""
        return self.tolerance + self.old.noise + self.new.noise

    @property
    def verdict(self) -> str:
        if self.new.wrong:
            return "wrong"
        if self.ratio > 1 + self.margin:
            return "slower"
        if self.ratio < 1 - self.margin and not self.is_old_busy:
            return "faster"
        is_busy = self.is_old_busy or self.is_new_busy
        return "noisy" if is_busy or self.old.noise + self.new.noise > _MOST_NOISE else "same"


@dataclass(frozen=True)
class Comparison:
    changes: list[Change]
    warnings: list[str]
    #: Why the new run is not acceptable; empty if it is.
    failures: list[str]

    @property
    def mean_ratio(self) -> float | None:
        """Of the pairs that could be judged."""
        ratios = [change.ratio for change in self.changes if change.verdict != "noisy"]
        return geometric_mean(ratios) if ratios else None


def compare_runs(old: Results, new: Results, *, tolerance: float) -> Comparison:
    all_old, all_new = is_noted_as_busy(old), is_noted_as_busy(new)
    changes = [
        Change(before, after, tolerance, all_old or before.is_busy, all_new or after.is_busy)
        for before, after in _pairs(old, new)
    ]
    if not changes:
        raise ArgumentError(
            f"compare: the old run's {len(old.rows)} measurements and the new run's "
            f"{len(new.rows)} have none in common; run the same benchmark on as many ranks. "
            f"The old run has {_outline(old)}, and the new one {_outline(new)}"
            + "".join(_disjoint_settings(old, new))
        )

    warnings = [
        f"The runs differ in {fact}: {old.run.get(fact)}, then {new.run.get(fact)}."
        for fact in _SETTING
        if old.run.get(fact) != new.run.get(fact)
        and not any(is_log(results) and fact not in results.run for results in (old, new))
    ]
    timings = dict.fromkeys((timing_label(c.old), timing_label(c.new)) for c in changes)
    warnings += [f"The runs differ in timing: {a}, then {b}." for a, b in timings if a != b]
    paired = {id(row) for change in changes for row in (change.old, change.new)}
    for name, results, other in (("old", old, new), ("new", new, old)):
        if TUNED in notes_of(results) and TUNED not in notes_of(other):
            warnings.append(
                f"Only the {name} run was tuned: it followed a tuning profile. "
                "For like with like, run it with --untuned."
            )
        caveats = [note for note in notes_of(results) if note != TUNED] + busy_caveats(results)
        warnings += [f"The {name} run: {caveat}" for caveat in caveats]
        if alone := sum(id(row) not in paired for row in results.rows):
            warnings.append(f"Not compared: {alone} that only the {name} run has timed.")
    if noisy := sum(change.verdict == "noisy" for change in changes):
        warnings.append(
            f"Too noisy to judge: {noisy} of {len(changes)}. "
            "Measure on a quiet machine, with a core for each rank."
        )

    failures = []
    if slower := sum(change.verdict == "slower" for change in changes):
        failures.append(f"Slower beyond the noise: {slower} of {len(changes)}.")
    if wrong := new.wrong_rows:
        failures.append(f"Wrong results in the new run: {wrong} of {len(new.rows)}.")
    failures += new.failures
    if not new.complete:
        failures.append("The new run was interrupted.")
    return Comparison(changes, warnings, failures)


def _pairs(old: Results, new: Results) -> list[tuple[Row, Row]]:
    olds, news = ([row for row in results.rows if row.time_us > 0] for results in (old, new))
    found: list[tuple[Row | None, Row | None]]
    if is_log(new):
        found = list(zip(counterparts(news, olds), news, strict=True))
    elif is_log(old):
        found = list(zip(olds, counterparts(olds, news), strict=True))
    else:
        numbered = _by_measurement(olds)
        found = [(numbered.get(key), row) for key, row in _by_measurement(news).items()]
    return [(before, after) for before, after in found if before and after]


def _outline(results: Results) -> str:
    def listed(name: str) -> str:
        return "/".join(dict.fromkeys(str(getattr(row, name)) for row in results.rows))

    if not (sizes := [row.bytes for row in results.rows]):
        return "nothing"
    span = f"{min(sizes)} to {max(sizes)} bytes"
    return f"{listed('collective')} of {span} of {listed('dtype')} on {listed('ranks')} ranks"


def _disjoint_settings(old: Results, new: Results) -> Iterator[str]:
    """Name what keeps the runs apart, such as a case's name, where their outlines may not."""
    for name in CALL if is_log(old) or is_log(new) else SERIES:
        olds, news = ({str(getattr(row, name)) for row in each.rows} for each in (old, new))
        if olds and news and olds.isdisjoint(news):
            before, after = ("/".join(sorted(values)) for values in (olds, news))
            yield f". They differ in {name}: {before}, then {after}"


def _by_measurement(rows: Sequence[Row]) -> dict[Any, Row]:
    """Number the repeats of a measurement, so that they pair off in order."""
    seen: Counter[Any] = Counter()
    numbered = {}
    for row in rows:
        seen[row.key] += 1
        numbered[row.key, seen[row.key]] = row
    return numbered
