"""Setting a log beside our results. A log knows nothing of cases, methods or kinds of array."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from collectives.bench.results.labels import timing_label
from collectives.bench.results.schema import Results, Row
from collectives.reports.logs.rows import is_log

#: What makes two calls the same, besides their size and the number of ranks.
CALL = ("collective", "dtype", "op", "root", "in_place", "is_host_time", "counts", "tokens")
# What puts rows on the same chart.
_SURROUNDINGS = ("case", "ranks", "replica_groups", "arrays", "timing", "rotate")

#: Rows by their call and size.
_Index = dict[tuple[object, ...], list[Row]]


def counterparts(logged: Sequence[Row], others: Sequence[Row]) -> list[Row | None]:
    """Return for each row of a log the most similar other one of the same call and size.

    Repeats pair off in order, and no row is used twice.
    """
    index: _Index = {}
    for row in others:
        if not row.shape:
            index.setdefault((*_call(row), row.bytes), []).append(row)
    found = []
    for row in logged:
        unused = index.get((*_call(row), row.bytes), [])
        found.append(nearest := _nearest(row, unused))
        if nearest:
            # Only its own repeats stay, or a repeat in the log would pair with another's row.
            unused[:] = [
                other
                for other in unused
                if other is not nearest and (other.key == nearest.key or other.ranks != row.ranks)
            ]
    return found


def on_the_same_charts(runs: Mapping[str, Results]) -> dict[str, Results]:
    """Move each curve of a log to where our results have the same call, at any size."""
    ours: _Index = {}
    for results in runs.values():
        curves = {tuple(row.series.values()): row for row in results.rows if not row.shape}
        for row in () if is_log(results) else curves.values():
            ours.setdefault(_call(row), []).append(row)

    def moved(row: Row) -> Row:
        if not (host := _nearest(row, ours.get(_call(row), []))):
            return row
        # The chart's title will give our timing, so the curve must name its own.
        variant = timing_label(row) if row.timing != host.timing else None
        return replace(row, variant=variant, **{key: getattr(host, key) for key in _SURROUNDINGS})

    return {
        name: replace(results, rows=[*map(moved, results.rows)]) if is_log(results) else results
        for name, results in runs.items()
    }


def _call(row: Row) -> tuple[object, ...]:
    return tuple(getattr(row, name) for name in CALL)


def _nearest(logged: Row, rows: Sequence[Row]) -> Row | None:
    def distance(row: Row) -> tuple[bool, ...]:
        return (
            row.method != "direct",
            row.algorithm != "auto",
            row.timing != logged.timing,
            row.arrays != "ordinary",
            row.rotate,
            row.replica_groups is not None,
        )

    as_many_ranks = [r for r in rows if r.ranks == logged.ranks or None in (r.ranks, logged.ranks)]
    return min(as_many_ranks, key=distance, default=None)
