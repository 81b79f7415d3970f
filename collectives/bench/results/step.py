"""The table of a dump's collectives, and their total for one step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collectives.bench.results.labels import counted
from collectives.bench.results.schema import Row
from collectives.bench.sizes import format_size

TEXT_COLUMNS = ("instruction", "collective", "type")
_LONGEST_NAME = 24


class StepLine(NamedTuple):
    """A measured row, and what it stands for in the dump."""

    row: Row
    instruction: str
    calls: int
    dumped_bytes: int
    dumped_ranks: int

    @property
    def step_us(self) -> float:
        return self.calls * self.row.time_us

    @property
    def is_scaled(self) -> bool:
        return (self.row.bytes, self.row.ranks) != (self.dumped_bytes, self.dumped_ranks)


@dataclass(frozen=True)
class TimedStep:
    case: str
    lines: Sequence[StepLine]
    #: How many distinct collectives of the dump have no line.
    untimed: int
    #: The loops and conditionals that are counted once.
    uncounted: Sequence[str]

    @property
    def total_us(self) -> float:
        return sum(line.step_us for line in self.lines)

    @property
    def is_scaled(self) -> bool:
        return any(line.is_scaled for line in self.lines)

    @property
    def title(self) -> str:
        return f"{self.case}: the collectives of one step" + ", scaled" * self.is_scaled

    def columns(self) -> list[list[str]]:
        """Each starts with its name. The costliest collective comes first."""
        lines = sorted(self.lines, key=lambda line: -line.step_us)
        cells = [self._cells(line) for line in lines]
        return [[name, *(each[name] for each in cells)] for name in cells[0]]

    def sentences(self) -> list[str]:
        calls = counted(sum(line.calls for line in self.lines), "call")
        marked = " (scaled)" * self.is_scaled
        found = [
            f"Total for a step{marked}: {self.total_us / 1e3:,.3f} ms, for the {calls} of "
            f"{self.case} one after another."
        ]
        if self.is_scaled:
            found.append(
                "Scaled: groups or sizes were cut to fit this job, so these are not the times of "
                "the dump's own job."
            )
        if any(line.row.bytes < line.dumped_bytes for line in self.lines):
            estimate = sum(x.step_us * x.dumped_bytes / (x.row.bytes or 1) for x in self.lines)
            found[-1] += (
                f" If time grows in proportion to bytes, the dump's sizes would take about "
                f"{estimate / 1e3:,.0f} ms on these ranks."
            )
        if self.uncounted:
            names = ", ".join(f"%{name}" for name in self.uncounted[:4])
            found.append(
                f"The text does not tell how often {names}{' and more' * (len(self.uncounted) > 4)}"
                " will run, so each body and branch counts once."
            )
        if self.untimed:
            found.append(f"The total leaves out {counted(self.untimed, 'skipped collective')}.")
        return found

    def _cells(self, line: StepLine) -> dict[str, str]:
        row, name = line.row, line.instruction
        cells = {
            "instruction": name
            if len(name) <= _LONGEST_NAME
            else f"...{name[3 - _LONGEST_NAME :]}",
            "collective": row.collective,
            "type": row.dtype.removeprefix("float8_"),
        }
        if self.is_scaled:
            cells["in the dump"] = f"{format_size(line.dumped_bytes)} on {line.dumped_ranks}"
        cells["timed"] = f"{format_size(row.bytes)} on {row.ranks}"
        cells |= {"time(us)": f"{row.time_us:.2f}", "calls": str(line.calls)}
        cells |= {"step(ms)": f"{line.step_us / 1e3:.3f}"}
        if not self.is_scaled:
            cells |= {"busbw(GB/s)": f"{row.busbw:.2f}"}
        return cells
