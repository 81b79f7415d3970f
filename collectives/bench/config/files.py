"""The files that `collectives bench` is given: their cases, and which kind each is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from collectives.bench.calls.config import read_calls
from collectives.bench.case import Benchmark, ProblemCase
from collectives.bench.config.keys import BACKENDS, Overrides, read_baselines, read_max_cost
from collectives.bench.config.yaml_file import YamlSection, boolean, choice, integer
from collectives.bench.errors import ConfigError

FORMAT = 1
DEFAULT_FILE = Path(__file__).with_name("default.yaml")
# XLA's own dumps end in .txt.
_HLO_SUFFIXES = (".hlo", ".txt")
INPUT_SUFFIXES = (".yaml", ".yml", *_HLO_SUFFIXES)
# A case with one of these keys times no single call. Each kind is imported when it is needed.
_KINDS = {
    "programs": "fusions.case:ProgramCase",
    "transformers": "training.language_model:LanguageModelCase",
    "parallelism": "training.parallel:ParallelCase",
    "rms_norms": "norms.case:NormCase",
    "experts": "experts.case:ExpertCase",
}


def read_files(
    paths: Sequence[Path], overrides: Overrides, *, ranks: int | None = None, scale: bool = False
) -> list[Benchmark]:
    """`ranks` and `scale` are for dumps."""
    if scale and not any(path.suffix.lower() in _HLO_SUFFIXES for path in paths):
        raise ConfigError("--scale is for HLO dumps; name one, or set sizes with -b and -e")
    benchmarks = []
    for path in paths:
        if path.suffix.lower() in _HLO_SUFFIXES:
            from collectives.bench.dumps.case import read_dump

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


def read_benchmarks(path: Path, overrides: Overrides) -> list[Benchmark]:
    """Read a YAML file: one case, or a list of `cases` under settings that they share."""
    top = YamlSection.load(path)
    with top.blame("format"):
        if (found := top.value("format", integer(1), FORMAT)) != FORMAT:
            raise ValueError(f"this release reads format {FORMAT}, not {found}; upgrade it")
    sections = top.pop_sections("cases") if "cases" in top else [top]
    numbers = [f" {n}" if len(sections) > 1 else "" for n in range(1, len(sections) + 1)]
    return [
        _read_benchmark(section, section.value("name", str, path.stem + number), overrides)
        for section, number in zip(sections, numbers, strict=True)
    ]


def _read_benchmark(section: YamlSection, name: str, overrides: Overrides) -> Benchmark:
    if kind := next(filter(section.__contains__, _KINDS), None):
        if overrides != Overrides():
            raise ConfigError(
                f"{section.path}: -b -e -f -d -o -w and --iters do not apply to {kind}; "
                "drop them, or change the file"
            )
        case_type: type[ProblemCase] = resolve_name(f"collectives.bench.{_KINDS[kind]}")
        case = case_type.read(section, name, kind)
        baselines = read_baselines(section, case.algorithms)
        max_cost = read_max_cost(section, baselines, case.algorithms)
        benchmark = Benchmark(case, baselines=baselines, max_cost=max_cost)
    else:
        benchmark = read_calls(section, name, overrides)
    return replace(
        benchmark,
        backend=section.value("backend", choice(BACKENDS), "auto"),
        tuned=section.value("tuned", boolean, True),
        ranks=section.values("ranks", integer(1)),
    )
