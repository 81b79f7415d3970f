"""A benchmark file: its cases, and which kind each is."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

from collectives.bench.calls.config import read_calls
from collectives.bench.case import Benchmark
from collectives.bench.config.common_keys import read_baselines
from collectives.bench.config.overrides import Overrides
from collectives.bench.config.yaml_file import YamlSection, boolean, choice, integer
from collectives.bench.errors import ConfigError

FORMAT = 1
BACKENDS = ("auto", "cuda", "host")

# A case with one of these keys times no single call. The config.py in that folder reads it.
_OTHER_KINDS = {
    "programs": "fusions",
    "transformers": "training",
    "parallelism": "parallel",
    "rms_norms": "norms",
    "experts": "experts",
}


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
    if kind := next(filter(section.__contains__, _OTHER_KINDS), None):
        read_case = import_module(f"collectives.bench.{_OTHER_KINDS[kind]}.config").read_case
        if overrides != Overrides():
            raise ConfigError(
                f"{section.path}: -b -e -f -d -o -w and --iters do not apply to {kind}; "
                "drop them, or change the file"
            )
        case = read_case(section, name)
        benchmark = Benchmark(case, baselines=read_baselines(section, case.algorithms))
    else:
        benchmark = read_calls(section, name, overrides)
    return replace(
        benchmark,
        backend=section.value("backend", choice(BACKENDS), "auto"),
        tuned=section.value("tuned", boolean, True),
        ranks=section.values("ranks", integer(1)),
    )
