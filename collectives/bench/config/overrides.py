"""The command-line flags that override a file's keys."""

from dataclasses import dataclass, replace

import numpy as np

from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.sizes import size_range


@dataclass(frozen=True)
class Overrides:
    """Settings from the command line, which win over the file's."""

    first: int | None = None
    last: int | None = None
    factor: int | None = None
    dtype: np.dtype | None = None
    op: str | None = None
    warmup: int | None = None
    calls: int | None = None

    def sizes(self, sizes: tuple[int, ...], factor: int | None) -> tuple[int, ...]:
        if not (self.first or self.last or self.factor):
            return sizes
        only_lowered = self.last and not (self.first or self.factor) and self.last <= max(sizes)
        if only_lowered and (kept := tuple(size for size in sizes if size <= (self.last or 0))):
            return kept
        first = self.first or min(*sizes, self.last or sizes[0])
        last = self.last or max(*sizes, first)
        return size_range(first, last, self.factor or factor or 2)

    def schedule(self, schedule: RoundSchedule) -> RoundSchedule:
        warmup = schedule.warmup if self.warmup is None else self.warmup
        return replace(schedule, warmup=warmup, calls=self.calls or schedule.calls)
