"""The files that `collectives bench` is given."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from collectives.bench.case import Benchmark
from collectives.bench.config.benchmark_file import read_benchmarks
from collectives.bench.config.overrides import Overrides
from collectives.bench.errors import ConfigError

DEFAULT_FILE = Path(__file__).with_name("default.yaml")
# XLA's own dumps end in .txt.
_HLO_SUFFIXES = (".hlo", ".txt")
INPUT_SUFFIXES = (".yaml", ".yml", *_HLO_SUFFIXES)


def read_files(
    paths: Sequence[Path], overrides: Overrides, *, ranks: int | None = None, scale: bool = False
) -> list[Benchmark]:
    """`ranks` and `scale` are for dumps."""
    if scale and not any(path.suffix.lower() in _HLO_SUFFIXES for path in paths):
        raise ConfigError("--scale is for HLO dumps; name one, or set sizes with -b and -e")
    benchmarks = []
    for path in paths:
        if path.suffix.lower() in _HLO_SUFFIXES:
            from collectives.bench.dumps.config import read_dump

            benchmarks.append(read_dump(path, overrides, ranks=ranks, scale=scale))
        else:
            benchmarks += read_benchmarks(path, overrides)
    for name, count in Counter(benchmark.case.name for benchmark in benchmarks).items():
        if count > 1:
            raise ConfigError(
                f"{count} cases are called {name!r}, so their results could not be told apart; "
                "give each its own `name`"
            )
    return benchmarks
