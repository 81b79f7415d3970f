"""Finding nccl-tests' output in a log, among a launcher's prefixes and NCCL's debug lines."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from collectives.bench.nccl_tests import BLOCKING, OWN_NOTE, OWN_TITLE, PROGRAMS, TYPES
from collectives.reports.logs.printed import Figures, PrintedLine, PrintedRank, PrintedRun

_COLLECTIVES = {program: collective for collective, program in PROGRAMS.items()}
_PROGRAM = re.compile(rf"(?<![a-z_])({'|'.join(_COLLECTIVES)})")
_ANNOUNCEMENT = re.compile(r"Collective test starting:\s*(\S+)")
_SETTINGS = re.compile(r"\bnThread\s+\d+\s+nGpus\b")
_CALLS = re.compile(r"(?<!warmup )(?<!agg )\biters:\s*(\d{1,9})")
_GRAPH = re.compile(r"\bgraph:\s*[1-9]")
_RANK = re.compile(
    r"\bRank\s+(\d{1,9})\s+(?:Group\s+(\d{1,19})\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)\s+"
    r"device\s+\d+\s*(?:\[[^\]]{0,40}\])?(.*)"
)
_COLUMNS = re.compile(r"\b(?:size\s+count|(bytes)\s+N)\s+type\b(.*)")
_ROW = re.compile(rf"(?<![\w.])(\d{{1,19}})\s+(\d{{1,19}})\s+({'|'.join(TYPES)})\b(.*)")
_FAILURES = re.compile(r"Out of bounds values\s*:\s*(\d+)")
# What follows the host's name in a debug line: process, thread and device.
_DEBUG = re.compile(r":\d{1,10}:\d{1,10} \[-?\d{1,3}\] ")
_HOST = re.compile(r"[A-Za-z][\w.-]{0,63}$")
_LONGEST_HOST = 64
# Launchers' tags, such as [1,0]<stdout>: and [0], and the dates of -S.
_TAGS = re.compile(r"\[[^\[\]]{0,80}\](?:<std\w{3}>)?:?|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")
_FIGURE = re.compile(r"\d{1,20}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?|N/A|-?nan|inf")
# The last figure of a placement in old tables. No bandwidth is printed like this.
_OLD_ERROR = re.compile(r"\de[-+]\d\d|N/A")
_FIGURES = len(Figures._fields)


@dataclass(frozen=True)
class _Columns:
    """The default is for rows that were copied without their heading."""

    has_root: bool | None = None
    #: Options such as -I add columns to each placement.
    per_placement: int = _FIGURES

    def starts_with_root(self, cells: list[str]) -> bool:
        if self.has_root is not None:
            return self.has_root
        return len(cells) < _FIGURES or not _OLD_ERROR.fullmatch(cells[_FIGURES - 1])


def printed_runs(text: str) -> list[PrintedRun]:
    """Return the runs that have a table. Lines that are none of nccl-tests' are passed over."""
    reader = _Reader()
    for number, line in enumerate(text.splitlines(), start=1):
        reader.read(number, line)
    reader.drop_unfinished_row()
    for run in reader.runs:
        run.check_times()
    return [run for run in reader.runs if run.lines or run.damaged]


class _Reader:
    """nccl-tests prints a row in three parts, and debug lines can come between any two."""

    def __init__(self) -> None:
        self.runs = [PrintedRun()]
        self._columns = _Columns()
        self._hosts: set[str] = set()
        self._mentioned: str | None = None
        #: The line on which an unfinished row starts, and its cells so far.
        self._start, self._cells = 0, list[str]()

    def read(self, number: int, line: str) -> None:
        line = _without_debug(line, self._hosts)
        if match := _ROW.search(line):
            self.drop_unfinished_row()
            self._run(is_new=self.runs[-1].closed)
            self._start, self._cells = number, [*match.groups()[:3], *_cells(match[4])]
            self._finish_row()
        elif not self._read_comment(line) and self._cells:
            self._cells += _last_figures(line)
            self._finish_row()

    def drop_unfinished_row(self) -> None:
        if self._cells:
            self.runs[-1].damaged.append(self._start)
        self._cells = []

    def _run(self, *, is_new: bool) -> PrintedRun:
        if is_new:
            self.drop_unfinished_row()
            self.runs.append(PrintedRun())
        run = self.runs[-1]
        run.mentioned, self._mentioned = self._mentioned or run.mentioned, None
        return run

    def _opening(self) -> PrintedRun:
        """Return the run that a line above a table belongs to."""
        run = self.runs[-1]
        return self._run(is_new=bool(run.lines or run.damaged or run.closed or self._cells))

    def _read_comment(self, line: str) -> bool:
        """Say whether the line is one of those around a table."""
        run = self.runs[-1]
        if match := _RANK.search(line):
            rank = PrintedRank(int(match[2] or 0), match[3], " ".join(match[4].split()))
            self._opening().ranks[int(match[1])] = rank
            self._hosts.add(rank.host)
        elif match := _ANNOUNCEMENT.search(line):
            self._opening().announced = _collective_in(match[1]) or match[1]
        elif _SETTINGS.search(line):
            run, calls = self._opening(), _CALLS.search(line)
            run.ranks.clear()  # They are those of a run that died before its table.
            run.calls = int(calls[1]) if calls else None
            run.timing = "graph" if _GRAPH.search(line) else "eager"
        elif "Blocking Enabled" in line:
            mode = 3 if "excludes barrier" in line else 2 if "no barrier" in line else 1
            self._opening().timing = BLOCKING[mode]
        elif match := _COLUMNS.search(line):
            self._read_columns(match[2].split(), is_oldest=bool(match[1]))
        elif match := _FAILURES.search(line):
            self.drop_unfinished_row()
            run.closed, run.failed = True, bool(match[1].strip("0"))
        elif OWN_TITLE in line and "back end" in line:
            self._opening().by_perf = True
        elif OWN_NOTE in line and run.by_perf:
            run.notes.append(" ".join(line.partition(OWN_NOTE)[2].split()))
        elif (collective := _collective_in(line)) and "concluded" not in line:
            self._mentioned = collective
        else:
            return False
        return True

    def _read_columns(self, names: list[str], *, is_oldest: bool) -> None:
        run = self._opening()
        times = [index for index, name in enumerate(names) if name in ("time", "cputime")]
        width = times[1] - times[0] if len(times) > 1 else _FIGURES
        self._columns = _Columns("root" in names, max(width, _FIGURES))
        run.counts_wrong = not (is_oldest or "error" in names)
        run.units_us = (1000, 1) if is_oldest else (1, 1000)
        if "cputime" in names:
            run.timing = "host"

    def _finish_row(self) -> None:
        (size, elements, dtype, *cells), columns = self._cells, self._columns
        op = cells.pop(0) if cells and cells[0].isalpha() else "none"
        root = cells.pop(0) if cells and columns.starts_with_root(cells) else "-1"
        if len(cells) < columns.per_placement + _FIGURES:
            return
        with suppress(ValueError):
            self.runs[-1].lines[self._start] = PrintedLine(
                int(size),
                int(elements),
                dtype,
                None if op == "none" else op,
                None if int(root) < 0 else int(root),
                Figures.read(*cells[:_FIGURES]),
                Figures.read(*cells[columns.per_placement :][:_FIGURES]),
            )
            self._cells = []
        self.drop_unfinished_row()


def _collective_in(text: str) -> str | None:
    match = _PROGRAM.search(text) if "_perf" in text else None
    return _COLLECTIVES[match[1]] if match else None


def _without_debug(line: str, hosts: Collection[str]) -> str:
    """A debug line starts with the host's name, even right after the last digit of a figure."""
    if not (match := _DEBUG.search(line)):
        return line
    head = line[: match.start()]
    starts = range(max(0, len(head) - _LONGEST_HOST), len(head))
    if (known := next((start for start in starts if head[start:] in hosts), None)) is not None:
        return head[:known]
    return head[: starts.start] + _HOST.sub("", head[starts.start :])


def _cells(text: str) -> list[str]:
    """A word with a colon at its end is srun's label, repeated after an interruption."""
    words = _TAGS.sub(" ", text).split()
    return [word for word in words if not word.endswith(":")]


def _last_figures(line: str) -> list[str]:
    """Return the figures that end a line, if only a launcher's prefix can be before them."""
    cells = _cells(line)
    figures = [cell for cell in cells if _FIGURE.fullmatch(cell)]
    prefix = cells[: len(cells) - len(figures)]
    is_rest_of_row = cells[len(prefix) :] == figures and not any(map(str.isalpha, prefix))
    return figures if is_rest_of_row else []
