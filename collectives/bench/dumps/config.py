"""An HLO dump as a benchmark."""

from pathlib import Path

from collectives.bench.case import Benchmark
from collectives.bench.config.overrides import Overrides
from collectives.bench.dumps.case import DumpCase
from collectives.bench.errors import ConfigError
from collectives.bench.harness.timing import RoundSchedule
from collectives.programs.hlo.files import read_hlo_text
from collectives.programs.hlo.survey import distinct_collectives
from collectives_runtime.errors import CollectiveError

_MOST_REASONS = 3


def read_dump(path: Path, overrides: Overrides, *, ranks: int | None, scale: bool) -> Benchmark:
    if overrides != Overrides(warmup=overrides.warmup, calls=overrides.calls):
        raise ConfigError(f"{path}: a dump fixes sizes, types and operators; drop -b -e -f -d -o")
    try:
        survey = distinct_collectives(read_hlo_text(path), ranks)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except CollectiveError as error:
        raise ConfigError(f"{path}: {error}") from None
    if not survey.collectives:
        reasons, more = survey.skipped[:_MOST_REASONS], len(survey.skipped) - _MOST_REASONS
        reasons += [f"and {more} more"] * (more > 0)
        raise ConfigError("; ".join([f"{path} has no collective to time", *reasons]))
    return Benchmark(DumpCase(str(path), survey, overrides.schedule(RoundSchedule()), scale))
