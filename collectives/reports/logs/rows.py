"""The runs of a log as results, which reports and comparisons treat like our own."""

from collections.abc import Iterator, Sequence

from collectives.bench.nccl_tests import TYPES
from collectives.bench.results.schema import FAILED, Results, Row, Skip
from collectives.bench.workloads.workload import CALLS
from collectives.reports.logs.identity import collective_in_name, collective_of, group_size
from collectives.reports.logs.printed import PrintedRun

_SOURCE = "log"
_ONE_TIMING = (
    "A log has one timing of each size, by default the mean over ranks, and no measure of noise."
)


def is_log(results: Results) -> bool:
    return results.run.get("source") == _SOURCE


def results_of(runs: Sequence[PrintedRun], file_name: str, collective: str | None) -> Results:
    """`collective` decides where a table fits several. Raises ValueError with the cause."""
    damaged = [number for run in runs for number in run.damaged]
    if not any(run.lines for run in runs):
        raise ValueError(
            "no row of its table is whole, with times that fit its size and bandwidths; "
            f"the first starts on line {damaged[0]}"
        )
    rows: list[Row] = []
    for run in runs:
        if run.lines:
            hints = collective, run.mentioned, collective_in_name(file_name)
            rows += _rows(run, collective_of(run, hints))
    notes = [*dict.fromkeys(note for run in runs for note in run.notes), _ONE_TIMING]
    if damaged:
        notes.append(f"Rows that cannot be read: {len(damaged)}, from line {damaged[0]} on.")
    if any(row.ranks is None for row in rows):
        notes.append("The log lacks its whole list of ranks, so their number is unknown.")
    skipped = [Skip(f"line {number}", "the row is cut off or damaged") for number in damaged]
    if any(run.failed for run in runs) and not any(row.wrong for row in rows):
        notes.append("The log ends with FAILED: it had wrong results in rows that are missing.")
        skipped.append(Skip("a row that is missing", f"{FAILED}, with wrong results"))
    ranks = [rank for run in runs for rank in run.ranks.values()]
    facts = {
        "source": _SOURCE,
        "device": ", ".join(dict.fromkeys(rank.device for rank in ranks)),
        "hosts": list(dict.fromkeys(rank.host for rank in ranks)),
        "notes": notes,
    }
    return Results(
        {name: fact for name, fact in facts.items() if fact},
        rows,
        skipped,
        complete=all(run.closed for run in runs),
    )


def _rows(run: PrintedRun, collective: str) -> Iterator[Row]:
    program = "collectives perf" if run.by_perf else "nccl-tests"
    ranks = group_size(run, collective)
    measured = [
        (line, in_place, figures)
        for line in run.lines.values()
        for in_place, figures in ((False, line.out_of_place), (True, line.in_place))
    ]
    worst = max(figures.error or 0 for _, _, figures in measured)
    for line, in_place, figures in measured:
        if not line.size:  # It rounded down to nothing, so it has no place on an axis.
            continue
        error = figures.error or 0
        # An old log says only at its end that errors were too large, and not which.
        wrong = int(error) if run.counts_wrong else int(run.failed and error == worst)
        yield Row(
            collective=collective,
            bytes=line.size,
            count=line.elements,
            dtype=TYPES[line.type],
            op=line.op if CALLS[collective].reduces else None,
            root=line.root,
            ranks=ranks,
            in_place=in_place,
            timing=run.timing,
            algorithm=program,
            ran=program,
            time_us=figures.time_us,
            algbw=figures.algbw,
            busbw=figures.busbw,
            wrong=wrong,
            checked=figures.error is not None,
            calls=run.calls,
        )
