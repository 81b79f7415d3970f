"""One run of one of nccl-tests' programs, as it was printed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from collectives.reports.results_file import LARGEST, is_in_range


class Figures(NamedTuple):
    """One placement of one line."""

    time_us: float
    algbw: float
    busbw: float
    #: Wrong elements; in old versions, the largest error. None where nothing was checked.
    error: float | None

    @classmethod
    def read(cls, time_us: str, algbw: str, busbw: str, error: str | None) -> "Figures":
        """Raise ValueError for figures that no measurement has. An error may be anything."""
        measured = float(time_us), float(algbw), float(busbw)
        if not all(map(is_in_range, measured)):
            raise ValueError(f"{measured} are not a time and two bandwidths")
        if error in (None, "N/A"):
            return cls(*measured, None)
        return cls(*measured, float(error) if 0 <= float(error) < LARGEST else LARGEST)


class PrintedLine(NamedTuple):
    size: int
    elements: int
    type: str
    #: None where the column is absent, blank, "none" or -1.
    op: str | None
    root: int | None
    out_of_place: Figures
    in_place: Figures

    def adds_up(self, unit_us: float = 1) -> bool:
        """Whether its times in that unit fit its size and bandwidths. Old versions leave a rank's
        own piece, at most half of the size, out of algbw, and a large one may have one digit."""
        slack = max(0.01, unit_us / 1000)
        return all(
            0.45 * self.size <= 1e3 * (each.algbw + 0.01) * (each.time_us * unit_us + slack)
            and 1e3 * (each.algbw - 0.01) * (each.time_us * unit_us - slack) <= 1.4 * self.size + 1
            for each in (self.out_of_place, self.in_place)
        )

    def scaled(self, unit_us: float) -> "PrintedLine":
        out_of_place, in_place = (
            each._replace(time_us=round(each.time_us * unit_us, 6))
            for each in (self.out_of_place, self.in_place)
        )
        return self._replace(out_of_place=out_of_place, in_place=in_place)


class PrintedRank(NamedTuple):
    group: int
    host: str
    device: str


@dataclass
class PrintedRun:
    #: The collective that it says it ran, and the last one that the text before it names.
    announced: str | None = None
    mentioned: str | None = None
    by_perf: bool = False
    timing: str = "eager"
    calls: int | None = None
    ranks: dict[int, PrintedRank] = field(default_factory=dict)
    #: Old versions print the largest error where new ones count wrong elements.
    counts_wrong: bool = True
    #: The oldest print milliseconds, and do not say so. The likelier unit of time comes first.
    units_us: tuple[float, ...] = (1, 1000)
    #: By the number of the file's line on which each starts.
    lines: dict[int, PrintedLine] = field(default_factory=dict)
    #: The numbers of those that cannot be read to their end, or that contradict themselves.
    damaged: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    closed: bool = False
    failed: bool = False

    def check_times(self) -> None:
        """Put them in microseconds, and leave out rows whose bandwidths belong to other times."""
        if self.timing == "host":  # the bandwidths are then of times that are not printed
            return
        lines = self.lines
        unit = max(self.units_us, key=lambda us: sum(line.adds_up(us) for line in lines.values()))
        self.lines = {at: line.scaled(unit) for at, line in lines.items() if line.adds_up(unit)}
        self.damaged = sorted([*self.damaged, *lines.keys() - self.lines.keys()])
