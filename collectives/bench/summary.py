"""Ratios between the rows of a case, and their geometric means."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from collectives.bench.results import Row
from collectives.bench.sizes import format_size

# A baseline names a value of one of these. Other collectives bring their own operator and root.
_AXES = {
    "algorithm": ("algorithm", "variant"),
    "method": ("method", "variant"),
    "collective": ("collective", "op", "root", "variant"),
}
_FLAGS = {"in_place": ("out of place", "in place"), "rotate": ("same inputs", "rotated inputs")}


@dataclass(frozen=True)
class Line:
    """One curve's figures by size: speed-ups over a baseline, or shares of the memory limit."""

    label: str
    against: str
    by_size: dict[str, float]

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.by_size.values())


def with_speedups(rows: Sequence[Row], baselines: Sequence[str]) -> list[Row]:
    """Give each row its speed over the fastest right row that differs from it by a baseline."""
    speedups: list[dict[str, float]] = [{} for _ in rows]
    for baseline in baselines:
        for axis, free in _AXES.items():
            times = defaultdict(list)
            for row in rows:
                if getattr(row, axis) == baseline and not row.wrong:
                    times[_conditions(row, free)].append(row.time_us)
            for row, ratios in zip(rows, speedups, strict=True):
                matching = times.get(_conditions(row, free))
                if matching and getattr(row, axis) != baseline and not row.wrong:
                    ratios[baseline] = min(matching) / row.time_us
    return [replace(row, speedups=ratios) for row, ratios in zip(rows, speedups, strict=True)]


def _conditions(row: Row, free: Sequence[str]) -> tuple[Any, ...]:
    return (*(value for name, value in row.series.items() if name not in free), *_size(row))


def _size(row: Row) -> tuple[str | None, int]:
    return row.shape, row.asked_bytes or row.bytes


def summarise(rows: Sequence[Row]) -> list[Line]:
    """Return a line for each curve and baseline of one case, ordered by baseline."""
    lines: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    for row, label in zip(rows, series_labels(rows), strict=True):
        shape, size = _size(row)
        figures = dict(row.speedups)
        if row.memory_limit_share is not None and not row.wrong:
            figures["memory limit"] = row.memory_limit_share
        for against, figure in figures.items():
            lines[against][label][shape or format_size(size)] = figure
    return [
        Line(label, against, by_size)
        for against, by_label in lines.items()
        for label, by_size in by_label.items()
    ]


def series_labels(rows: Sequence[Row]) -> list[str]:
    """Name each row's curve by its algorithm, and by the settings that differ among `rows`."""
    series = [row.series for row in rows]
    names = list(series[0]) if rows else []
    differing = [name for name in names if len({s[name] for s in series} - {None}) > 1]
    shown = [n for n in names if n in (*differing, "algorithm", "variant", "replica_groups")]
    if len({s["replica_groups"] for s in series}) == 1:
        shown.remove("replica_groups")
    return [", ".join(_word(n, s[n]) for n in shown if s[n] is not None) for s in series]


def _word(name: str, value: Any) -> str:
    if name in _FLAGS:
        return _FLAGS[name][value]
    return {"ranks": f"{value} ranks", "root": f"root {value}"}.get(name, str(value))
