"""Sorts result rows into what a report shows: sections, with a curve for each contender."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from collectives.bench.results import Results, Row
from collectives.bench.sizes import format_size

# Okabe and Ito's palette, which stays distinct with colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ((), (6, 3), (2, 2), (8, 3, 2, 3))
_MOST_SIZE_TICKS = 7


@dataclass(frozen=True)
class Metric:
    title: str
    of: Callable[[Row], float]
    is_logarithmic: bool


METRICS = (
    Metric("Time per call (µs)", lambda row: row.time_us, is_logarithmic=True),
    Metric("Bus bandwidth (GB/s)", lambda row: row.busbw, is_logarithmic=False),
)


@dataclass(frozen=True)
class Curve:
    label: str
    colour: str
    dashes: tuple[int, ...]
    rows: list[Row]

    @property
    def marker_fill(self) -> str:
        return "white" if self.dashes else self.colour


@dataclass(frozen=True)
class Section:
    """Measurements that differ only in size, algorithm and run, and so share their axes."""

    title: str
    settings: str
    curves: list[Curve]

    @property
    def rows(self) -> list[Row]:
        return [row for curve in self.curves for row in curve.rows]

    @property
    def metrics(self) -> list[Metric]:
        """Leaves out bus bandwidth where nothing crossed a bus."""
        return [
            metric
            for metric in METRICS
            if any(y > 0 for curve in self.curves for _, y, _ in self.points(curve, metric))
        ]

    @property
    def shapes(self) -> list[str]:
        """The x axis, if rows have shapes; those have no order, so no line joins them."""
        if not any(row.shape for row in self.rows):
            return []
        return list(dict.fromkeys(map(size_label, self.rows)))

    def points(self, curve: Curve, metric: Metric) -> list[tuple[float, float, Row]]:
        shapes = self.shapes
        return [
            (shapes.index(size_label(row)) if shapes else math.log2(row.bytes), metric.of(row), row)
            for row in curve.rows
            if (shapes or row.bytes > 0) and (metric.of(row) > 0 or not metric.is_logarithmic)
        ]

    def x_ticks(self) -> list[tuple[float, str]]:
        if self.shapes:
            return list(enumerate(self.shapes))
        sizes = sorted({row.bytes for row in self.rows if row.bytes > 0}) or [1]
        room = math.log2(sizes[-1] / sizes[0]) / _MOST_SIZE_TICKS
        ticks: list[tuple[float, str]] = []
        for size in sizes:
            if not ticks or math.log2(size) - ticks[-1][0] >= room:
                ticks.append((math.log2(size), format_size(size)))
        return ticks


def size_label(row: Row) -> str:
    return row.shape or format_size(row.bytes)


def contender_label(row: Row) -> str:
    return row.algorithm if row.method == "direct" else f"{row.algorithm}, {row.method}"


def heading(row: Row) -> tuple[str, str]:
    """Return a title, and in words the other settings that a row's section has in common."""
    title = row.collective if row.case in ("", row.collective) else f"{row.case}: {row.collective}"
    settings = [
        row.ranks and f"{row.ranks} {'rank' if row.ranks == 1 else 'ranks'}",
        row.replica_groups and f"groups {row.replica_groups}",
        row.dtype,
        row.op,
        row.root is not None and f"root {row.root}",
        f"{row.arrays} arrays",
        row.in_place and "in place",
        row.timing,
        row.rotate and "inputs rotated",
    ]
    return title, ", ".join(setting for setting in settings if isinstance(setting, str) and setting)


def sections_of(runs: Mapping[str, Results]) -> list[Section]:
    """Group the rows of runs, given by name."""
    grouped: dict[tuple[str, str], dict[tuple[str, str], list[Row]]] = {}
    for name, results in runs.items():
        for row in results.rows:
            by_curve = grouped.setdefault(heading(row), {})
            by_curve.setdefault((contender_label(row), name), []).append(row)
    return [Section(*key, _curves(rows, name_runs=len(runs) > 1)) for key, rows in grouped.items()]


def _curves(rows_by_curve: Mapping[tuple[str, str], list[Row]], *, name_runs: bool) -> list[Curve]:
    """Tell contenders apart by colour, and runs by dashes."""
    contenders, runs = (list(dict.fromkeys(names)) for names in zip(*rows_by_curve, strict=True))
    curves = []
    for (contender, run), rows in rows_by_curve.items():
        lap, colour = divmod(contenders.index(contender), len(_COLOURS))
        dashes = _DASHES[(lap * len(runs) + runs.index(run)) % len(_DASHES)]
        label = f"{contender} ({run})" if name_runs else contender
        by_size = sorted(rows, key=lambda row: row.bytes)
        curves.append(Curve(label, _COLOURS[colour], dashes, by_size))
    return curves


def caveats(results: Results) -> list[str]:
    """Return what a reader must know before trusting a run's figures."""
    notes = results.run.get("notes")
    sentences = [str(note) for note in notes] if isinstance(notes, list) else []
    if wrong := sum(row.wrong > 0 for row in results.rows):
        sentences.append(f"{wrong} of {len(results.rows)} measurements gave wrong results.")
    if not results.complete:
        sentences.append("The run was interrupted, so some measurements are missing.")
    return sentences
