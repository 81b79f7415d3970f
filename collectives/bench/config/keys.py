"""The keys that mean the same in every kind of case, and the flags that override a file's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.summary import OR
from collectives.bench.sizes import size_range
from collectives_runtime.algorithms.catalog import PACKET
from collectives_runtime.ops.numerics import FLOAT32, as_dtype

COMMON_KEYS = ("format", "name", "backend", "tuned", "ranks", "baseline", "algorithm", "rounds")
#: Of the kinds whose contenders can be timed in pairs.
COST_KEYS = ("max_cost", "seconds")
BACKENDS = ("auto", "cuda", "host")
FLOATS = ("float32", "float16", "bfloat16")
_PAIRED_SECONDS = 10


def read_baselines(section: YamlSection, comparable: Sequence[str]) -> tuple[str, ...]:
    parse = choice(dict.fromkeys(comparable))
    return section.values("baseline", lambda text: OR.join(map(parse, text.split(OR))))


def read_rounds(section: YamlSection, usual: RoundSchedule) -> RoundSchedule:
    with section.blame("seconds"):
        if "seconds" in section and "max_cost" not in section:
            raise ValueError("it says for how long a `max_cost` is measured; set that, or `rounds`")
    seconds = section.value("seconds", integer(1), _PAIRED_SECONDS)
    return replace(
        usual,
        seconds=seconds if "max_cost" in section else None,
        rounds=section.value("rounds", integer(1), usual.rounds),
        calls=section.value("calls", integer(1), usual.calls),
        warmup=section.value("warmup", integer(0), usual.warmup),
    )


def read_max_cost(
    section: YamlSection, baselines: Sequence[str], taking_turns: Sequence[str]
) -> float | None:
    with section.blame("max_cost"):
        if "max_cost" in section and (len(baselines) != 1 or baselines[0] not in taking_turns):
            raise ValueError("it needs one `baseline`, which is an algorithm or a method")
    return section.value("max_cost", _parse_percentage, None)


def _parse_percentage(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*%", text)):
        raise ValueError(f"expected a percentage, such as 0.5%, found {text!r}")
    return float(match[1]) / 100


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
