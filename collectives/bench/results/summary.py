"""Ratios between the rows of a case, and their geometric means."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from collectives.bench.results.labels import distinct_labels, size_label
from collectives.bench.results.schema import OVERLAPPED, SERIAL, Row

# A baseline names a value of one of these. Other collectives bring their own operator and root.
_AXES = {
    "algorithm": ("algorithm", "variant"),
    "method": ("method", "variant"),
    "arrays": ("arrays",),
    "collective": ("collective", "op", "root", "tokens", "variant"),
    "counts": ("counts",),
}
#: Joins the names in a baseline that is the fastest of several.
OR = " or "
MEMORY_LIMIT, HIDDEN, PEAK = "memory limit", "hidden", "peak memory"
#: What the figures are that are no speed-ups.
SHARES = {
    MEMORY_LIMIT: "share of the memory limit",
    HIDDEN: "share of the call hidden by work",
    PEAK: "peak GPU memory, over dist-nccl's",
}


@dataclass(frozen=True)
class Line:
    """One curve's figures by size: speed-ups over a baseline, or one of the `SHARES`.

    A figure that a busy host has distorted is None.
    """

    label: str
    against: str
    by_size: dict[str, float | None]

    @property
    def mean(self) -> float | None:
        figures = [figure for figure in self.by_size.values() if figure is not None]
        if len(figures) < len(self.by_size):
            return None
        return statistics.geometric_mean(figures) if all(figures) else 0.0


def rivals_of(rows: Sequence[Row], baselines: Sequence[str]) -> list[dict[str, Row]]:
    """For each row and baseline, find the fastest right row that differs from it by just that."""
    rivals: list[dict[str, Row]] = [{} for _ in rows]
    for baseline in baselines:
        names = baseline.split(OR)
        for axis, free in _AXES.items():
            candidates = defaultdict(list)
            for row in rows:
                if getattr(row, axis) in names and row.can_be_baseline:
                    candidates[_conditions(row, free)].append(row)
            for row, found in zip(rows, rivals, strict=True):
                matching = candidates.get(_conditions(row, free))
                if matching and getattr(row, axis) not in names and not row.wrong:
                    found[baseline] = min(matching, key=lambda rival: rival.time_us)
    return rivals


def with_speedups(rows: Sequence[Row], baselines: Sequence[str]) -> list[Row]:
    return [
        replace(
            row,
            speedups={name: rival.time_us / row.time_us for name, rival in found.items()},
            busy_baselines=[name for name, rival in found.items() if rival.is_busy],
        )
        for row, found in zip(rows, rivals_of(rows, baselines), strict=True)
    ]


def with_hidden_shares(rows: Sequence[Row]) -> list[Row]:
    """Give each overlapped row the time that it saves over the serial one, as a share of the
    call's. That is 0 if it saves none."""
    times = {
        (row.method, _conditions(row, ["method"])): row.time_us for row in rows if not row.wrong
    }

    def share(row: Row) -> float | None:
        conditions = _conditions(row, ["method"])
        call, serial = (times.get((method, conditions)) for method in ("direct", SERIAL))
        if row.method != OVERLAPPED or row.wrong or not (call and serial):
            return None
        return max(0.0, (serial - row.time_us) / call)

    return [replace(row, hidden_share=share(row)) for row in rows]


def _conditions(row: Row, free: Sequence[str]) -> tuple[Any, ...]:
    settings = (value for name, value in row.series.items() if name not in free)
    return *settings, row.shape, row.nominal_bytes


def summarise(rows: Sequence[Row]) -> list[Line]:
    """Return a line for each curve and baseline of one case, ordered by baseline."""
    lines: dict[str, dict[str, dict[str, float | None]]] = defaultdict(lambda: defaultdict(dict))
    for row, label in zip(rows, distinct_labels(rows), strict=True):
        figures = row.sound_speedups
        if row.memory_limit_share is not None and not row.wrong:
            figures[MEMORY_LIMIT] = None if row.is_busy else row.memory_limit_share
        if row.hidden_share is not None:
            figures[HIDDEN] = None if row.is_busy else row.hidden_share
        if row.peak_share is not None:
            figures[PEAK] = row.peak_share
        for against, figure in figures.items():
            by_size, size = lines[against][label], size_label(row)
            # Sizes are rounded to four digits, so two may look alike.
            by_size[f"{row.nominal_bytes} B" if size in by_size else size] = figure
    return [
        Line(label, against, by_size)
        for against, by_label in lines.items()
        for label, by_size in by_label.items()
    ]
