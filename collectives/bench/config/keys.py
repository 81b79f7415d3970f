"""The keys that mean the same in every kind of case, and the flags that override a file's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.summary import OR
from collectives.bench.sizes import size_range
from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.ops.numerics import as_dtype

COMMON_KEYS = ("format", "name", "backend", "tuned", "ranks", "baseline", "algorithm", "rounds")
BACKENDS = ("auto", "cuda", "host")
FLOATS = ("float32", "float16", "bfloat16")
FLOAT32 = np.dtype("float32")


def read_baselines(section: YamlSection, comparable: Sequence[str]) -> tuple[str, ...]:
    parse = choice(dict.fromkeys(comparable))
    return section.values("baseline", lambda text: OR.join(map(parse, text.split(OR))))


def read_rounds(section: YamlSection, usual: RoundSchedule) -> RoundSchedule:
    return replace(
        usual,
        rounds=section.value("rounds", integer(1), usual.rounds),
        calls=section.value("calls", integer(1), usual.calls),
        warmup=section.value("warmup", integer(0), usual.warmup),
    )


def dtype_among(names: Sequence[str]) -> Callable[[str], np.dtype]:
    return lambda text: as_dtype(choice(names)(text))


def read_floats(section: YamlSection) -> tuple[np.dtype, ...]:
    return section.values("dtype", dtype_among(FLOATS), (FLOAT32,))


def read_widths(section: YamlSection, dtype: np.dtype) -> tuple[int, ...]:
    """Kernels take rows of whole packets."""
    return section.values("width", integer(1, multiple_of=PACKET // dtype.itemsize))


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
