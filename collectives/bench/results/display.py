"""What a run prints: tables that read well in a log, and on request a progress bar under them."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from rich.progress import Progress
from rich.table import Column, Table

from collectives.bench.acceptance import Reading, Verdict
from collectives.bench.results.caveats import row_caveats
from collectives.bench.results.labels import (
    HOST_TIME,
    IMPLEMENTATION,
    counted,
    distinct_labels,
    heading,
    implementation_label,
    ran_label,
    size_label,
)
from collectives.bench.results.schema import Results, Row, Skip
from collectives.bench.results.step import TEXT_COLUMNS, TimedStep
from collectives.bench.results.summary import SHARES, Line, summarise
from collectives.console import print_table, text_console

# Widths are fixed, so that rows line up although each is printed as it finishes. Any other column
# is as wide as its name.
_WIDTHS = {"size(B)": 11, "algorithm": 11, "time(us)": 10, "p50(us)": 9, "p99(us)": 9}
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe"}
_WIDTH, _UNWRAPPED = 120, 1000
_BUSY = "busy"


class Display:
    """Prints nothing unless `active`, so that every rank can make the same calls."""

    def __init__(self, steps: int, *, active: bool, progress: bool, rows: bool = True) -> None:
        self._console = text_console(terminal=progress, quiet=not active)
        # A refreshing thread would take time from the rank that is being measured.
        self._progress = Progress(
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not (active and progress),
        )
        self._task = self._progress.add_task("measuring", total=steps)
        self._shows_rows = rows
        self._heading = ""

    def __enter__(self) -> "Display":
        if not self._progress.disable:
            self._progress.start()
            # On Ctrl-C a launcher may kill this rank, which then could not bring the cursor back.
            self._console.show_cursor()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str = "") -> None:
        self._console.print(text, soft_wrap=True)

    def remark(self, text: str) -> None:
        for line in textwrap.wrap(text, _WIDTH - 2, break_on_hyphens=False):
            self.say(f"# {line}")

    def describe(self, run: dict[str, Any]) -> None:
        self.remark(f"{_placement(run)}; {run['backend']} back end; {run['device']}; {run['mpi']}")
        self.remark(f"A copy runs at {run['copy_bandwidth']:.1f} GB/s, read plus written.")
        self.remark("Times are the slowest rank's. 1 KiB is 1024 bytes, and 1 GB is 10^9.")
        for note in run["notes"]:
            self.remark(note)

    def step(self, rows: Sequence[Row], skips: Sequence[Skip]) -> None:
        if rows and self._shows_rows:
            self._print_rows(rows)
        for skip in skips:
            self.say(f"# Skipped {skip.what}: {skip.reason}")
        self._progress.update(self._task, advance=1, refresh=True)

    def conclude(self, results: Results) -> None:
        for case, rows in groupby(results.rows, lambda row: row.case):
            self._print_summary(case, list(rows))
        for caveat in row_caveats(results):
            self.remark(caveat)
        stragglers = [row.straggler for row in results.rows if row.straggler is not None]
        for rank in sorted(set(stragglers)):
            self.say(
                f"# Straggler: rank {rank} was far behind in {stragglers.count(rank)} of the rows."
            )
        for row in results.rows:
            if row.wrong:
                self.say(
                    f"# WRONG: {counted(row.wrong, 'element')} of {row.collective}, "
                    f"{row.bytes} bytes of {row.dtype}, by {implementation_label(row)} "
                    f"({ran_label(row)}), on {row.arrays} arrays, in {row.case}"
                )

    def total(self, step: TimedStep) -> None:
        self.say()
        if self._shows_rows:
            self.remark(step.title)
            self._print_columns(step.columns(), TEXT_COLUMNS)
        for sentence in step.sentences():
            self.remark(sentence)

    def pronounce(self, verdict: Verdict) -> None:
        for case, group in groupby(verdict.readings, lambda reading: reading.row.case):
            readings = list(group)
            self.say(f"\n# {case}: bus bandwidth of each group, where it is lowest for its floor")
            names = ("", "size", "group", "busbw(GB/s)", "floor(GB/s)", "slowest rank", "verdict")
            labels = distinct_labels([reading.row for reading in readings])
            lines = map(_reading_cells, readings, labels)
            self._print_columns(list(zip(names, *lines, strict=True)), ["", "group", "verdict"])
        self.say()
        for remark in verdict.remarks:
            self.remark(remark)
        reasons = verdict.failures or [verdict.claim]
        self.remark(" ".join([f"Verdict: {verdict.word}.", *reasons]))

    def _print_rows(self, rows: Sequence[Row]) -> None:
        in_the_row = ["dtype"] if rows[0].shape or rows[0].is_program else []
        title, settings = heading(rows, leave_out=(*in_the_row, *IMPLEMENTATION))
        labels = [implementation_label(row) for row in rows]
        if len({row.arrays for row in rows}) > 1:
            labels = [f"{row.arrays}, {label}" for row, label in zip(rows, labels, strict=True)]
        is_new = self._heading != f"{title} ({settings})"
        if is_new:
            self._heading = f"{title} ({settings})"
            self.say()
            self.remark(self._heading)
        cells = list(map(_cells, rows, labels))
        table = _table(list(cells[0]), ("algorithm", "ran"), gap=1, show_header=is_new)
        for column, name in zip(table.columns, cells[0], strict=True):
            column.min_width = _WIDTHS.get(name, len(name))
        for each in cells:
            table.add_row(*(each.get(name, "-") for name in cells[0]))
        print_table(self._console, table, width=_UNWRAPPED)

    def _print_summary(self, case: str, rows: Sequence[Row]) -> None:
        if all(row.is_host_time for row in rows):
            case += f" ({HOST_TIME})"
        for against, group in groupby(summarise(rows), lambda line: line.against):
            lines = list(group)
            sizes = list(dict.fromkeys(size for line in lines for size in line.by_size))
            has_mean, is_speed = len(sizes) > 1, against not in SHARES
            if is_speed:
                title, style = f"times as fast as {against}", "{:.2f}"
            else:
                title, style = SHARES[against], "{:.0%}"
            self.say(f"\n# {case}: {title}")
            names = [*sizes, *["geomean"] * has_mean, *["time ratio"] * is_speed]
            cells = [_summary_cells(line, style) for line in lines]
            columns = [[name, *(each.get(name, "-") for each in cells)] for name in names]
            for part in _fitting(["", *(line.label for line in lines)], columns):
                self._print_columns(part, text=[""])

    def _print_columns(self, columns: Sequence[Sequence[str]], text: Sequence[str]) -> None:
        names, *lines = zip(*columns, strict=True)
        table = _table(names, text, gap=2)
        for line in lines:
            table.add_row(*line)
        print_table(self._console, table, width=_UNWRAPPED)


def _reading_cells(reading: Reading, label: str) -> tuple[str, ...]:
    outcome = "pass" if reading.passes else "wrong" if reading.row.wrong else "fail"
    figures = f"{reading.busbw:.3f}", f"{reading.floor:g}", str(reading.slowest_rank)
    return label, size_label(reading.row), reading.group, *figures, outcome


def _summary_cells(line: Line, style: str) -> dict[str, str]:
    figures = line.by_size | {"geomean": line.mean, "time ratio": line.mean and 1 / line.mean}
    return {name: _BUSY if f is None else style.format(f) for name, f in figures.items()}


def _fitting(labels: list[str], columns: Sequence[list[str]]) -> Iterator[list[list[str]]]:
    """Deal columns to as many tables as the width needs. Each starts with the labels."""
    part = [labels]
    for column in columns:
        if part[1:] and sum(max(map(len, each)) + 2 for each in (*part, column)) > _WIDTH:
            yield part
            part = [labels]
        part.append(column)
    yield part


def _table(names: Sequence[str], text: Sequence[str], gap: int, show_header: bool = True) -> Table:
    columns = [Column(name, justify="left" if name in text else "right") for name in names]
    return Table(
        *columns, box=None, padding=(0, 0, 0, gap), pad_edge=False, show_header=show_header
    )


def _placement(run: dict[str, Any]) -> str:
    text = f"{counted(run['ranks'], 'rank')} on {', '.join(run['hosts'])}"
    if run["shared_gpu"]:
        return f"{text}, {run['ranks_per_gpu']} to a GPU"
    if run["backend"] != "cuda" or run["ranks"] == 1:
        return text
    # The link is that between the GPUs of one host.
    link = f", linked by {_LINKS[run['link']]}" if run["ranks"] > len(run["hosts"]) else ""
    return f"{text}, a GPU each{link}"


def _cells(row: Row, label: str) -> dict[str, str]:
    """Leaves out the columns that do not apply to the row."""
    cells = {"size(B)": str(row.bytes), "algorithm": label, "time(us)": f"{row.time_us:.2f}"}
    if not row.is_host_time:
        cells["algbw(GB/s)"] = f"{row.algbw:.2f}"
    if not (row.is_host_time or row.is_program):
        cells["busbw(GB/s)"] = f"{row.busbw:.2f}"
    cells |= {"#wrong": str(row.wrong) if row.checked else "-", "noise": f"{row.noise:.0%}"}
    if row.tail_us is not None:
        cells |= {"p50(us)": f"{row.latency_us:.2f}", "p99(us)": f"{row.tail_us:.2f}"}
    if row.peak_bytes is not None:
        cells["peak(MiB)"] = f"{row.peak_bytes / 2**20:.0f}"
    return cells | {"ran": f"{ran_label(row)}, on {row.shape}" if row.shape else ran_label(row)}
