"""The results file: what `collectives bench` writes, and `report` and `compare` read."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, TextIO

from collectives_runtime.errors import CollectiveError

FORMAT = 1
#: The settings that rows of one curve share: all that was asked for but the size.
SERIES = (
    *("case", "collective", "dtype", "op", "root", "ranks", "replica_groups", "arrays"),
    *("in_place", "timing", "rotate", "method", "algorithm", "variant", "counts", "tokens"),
)
#: The methods that add independent work: after the blocking call, and beside the non-blocking one.
SERIAL, OVERLAPPED = "serial", "overlapped"
#: In place of a collective, in rows that time more than one call.
PROGRAM, TRAINING_STEP = "program", "training_step"
#: The timing in which each call's input has just been written.
REWRITTEN = "rewritten"
#: Begins the reason of a skip that is a fault, and so fails the run once the rest is measured.
FAILED = "it failed"
# Ranks that wait for a core for more of a round than this are timing the scheduler.
_MOST_CORE_WAIT = 0.2
# The shape of a dump's row says how often a step makes the call, which does not change its time.
_CALLS_IN_A_STEP = re.compile(r" x\d+(?=,|$)")
#: How the files of `save_json` and `save_csv` begin.
SAVED_STARTS = (b'{\n "format"', b"case,")


class ResultsError(CollectiveError):
    """A results file cannot be read or written."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One algorithm at one size. docs/benchmarks.md explains each field.

    The CSV's columns are in this order, and scripts count them, so a new one goes last.
    """

    case: str = ""
    collective: str
    bytes: int
    asked_bytes: int | None = None
    count: int | None = None
    shape: str | None = None
    dtype: str
    op: str | None = None
    root: int | None = None
    ranks: int | None = None
    replica_groups: str | None = None
    arrays: str = "ordinary"
    in_place: bool = False
    timing: str = "eager"
    rotate: bool = False
    method: str = "direct"
    algorithm: str
    variant: str | None = None
    ran: str
    blocks: int | None = None
    threads: int | None = None
    time_us: float
    noise: float = 0.0
    latency_us: float | None = None
    tail_us: float | None = None
    algbw: float
    busbw: float
    memory_limit_share: float | None = None
    wrong: int
    slowest_rank: int | None = None
    straggler: int | None = None
    calls: int | None = None
    counts: str = "even"
    tokens: int | None = None
    core_wait: float = 0.0
    min_busbw: float | None = None
    hidden_share: float | None = None
    checked: bool = True
    over_loopback: bool = False
    peak_bytes: int | None = None
    backend_bytes: int | None = None
    peak_share: float | None = None
    wakeups: float = 0.0
    time_ratio: float | None = None
    time_ratio_margin: float | None = None
    speedups: dict[str, float] = field(default_factory=dict)
    busy_baselines: list[str] = field(default_factory=list)
    rounds_us: list[float] = field(default_factory=list)
    repeats: list[int] = field(default_factory=list)
    ranks_us: dict[str, float] = field(default_factory=dict)
    busbw_by_group: dict[str, float] = field(default_factory=dict)
    swept_us: dict[str, float] = field(default_factory=dict)

    @property
    def nominal_bytes(self) -> int:
        """The size before it was rounded to whole pieces."""
        return self.asked_bytes or self.bytes

    @property
    def is_program(self) -> bool:
        """Whether it times a compiled program or a training step, and not one collective."""
        return self.collective in (PROGRAM, TRAINING_STEP)

    @property
    def is_host_time(self) -> bool:
        """Whether it times only the issuing of calls, and so has no bandwidths."""
        return self.timing == "host"

    @property
    def can_be_baseline(self) -> bool:
        """Loopback slows NCCL's data, though not the issuing of its calls."""
        return not self.wrong and (self.is_host_time or not self.over_loopback)

    @property
    def is_busy(self) -> bool:
        """Whether other work held the ranks' cores, so that the time says little."""
        return self.core_wait > _MOST_CORE_WAIT

    @property
    def sound_speedups(self) -> dict[str, float | None]:
        """The speed-ups, with None for each that a busy host has distorted."""
        return {
            baseline: None if self.is_busy or baseline in self.busy_baselines else speedup
            for baseline, speedup in self.speedups.items()
        }

    @property
    def series(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SERIES}

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the same measurement in two runs."""
        shape = self.shape and _CALLS_IN_A_STEP.sub("", self.shape)
        return (*self.series.values(), shape, self.nominal_bytes)


@dataclass(frozen=True)
class Skip:
    """Something that was asked for and could not run."""

    what: str
    reason: str


#: What came of the contenders that were timed together.
Outcomes = list[Row | Skip]


@dataclass
class Results:
    """A run's description and all that it has measured so far."""

    run: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    complete: bool = False

    @property
    def wrong_rows(self) -> int:
        return sum(row.wrong > 0 for row in self.rows)

    @property
    def failures(self) -> list[str]:
        """The skips that are faults."""
        return [f"{s.what}: {s.reason}" for s in self.skipped if s.reason.startswith(FAILED)]

    def add_skips(self, outcomes: Outcomes) -> list[Skip]:
        """Keep the skips among them, and return those that are new."""
        skips = dict.fromkeys(each for each in outcomes if isinstance(each, Skip))
        self.skipped += (new := [skip for skip in skips if skip not in self.skipped])
        return new


def save_json(results: Results, path: Path, more: Mapping[str, object] = {}) -> None:
    """`more` has further keys, for other programs that read the file."""
    document = {"format": FORMAT, **vars(results), **more}
    # A run saves after every size, so this keeps to json's fast encoder, which cannot indent.
    encode = json.JSONEncoder(default=vars).encode

    def in_lines(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(encode, value)) + "\n ]"
        return json.dumps(value, indent=1).replace("\n", "\n ")

    entries = (f" {encode(key)}: {in_lines(value)}" for key, value in document.items())
    with _replacing(path) as file:
        file.write("{\n" + ",\n".join(entries) + "\n}\n")


def save_csv(results: Results, path: Path) -> None:
    columns = [column.name for column in fields(Row) if column.default_factory is MISSING]
    with _replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(getattr(row, name)) for name in columns] for row in results.rows)


def _cell(value: object) -> object:
    """Keep a spreadsheet from running text as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    """Write beside `path` and rename, so that an interrupted run leaves a whole file."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.part")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise ResultsError(f"cannot write {path}: {error.strerror}") from None
