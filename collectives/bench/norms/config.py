"""The keys of a case that times an all-reduce with a residual add and RMSNorm."""

from dataclasses import replace
from itertools import product

from collectives.bench.config.common_keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.norms.case import NormCase
from collectives.bench.norms.contenders import METHODS, NAMED
from collectives.bench.norms.operands import NormProblem
from collectives_runtime.algorithms.catalog import PACKET, parse_algorithm
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import as_dtype
from collectives_runtime.ops.specs import COLLECTIVES

_FLOATS = ("float16", "bfloat16", "float32")
_PROBLEM_KEYS = ("rows", "width", "dtype", "arrays")
_CASE_KEYS = (*COMMON_KEYS, "method", "timing", "calls")


def read_case(section: YamlSection, name: str) -> NormCase:
    section.check_keys([*_CASE_KEYS, *_PROBLEM_KEYS, "rms_norms"])
    algorithms = section.values("algorithm", _parse_algorithm, ("auto", "unfused"))
    methods = section.values("method", choice(METHODS), METHODS[:1])
    timing = section.value("timing", choice(("eager", "graph")), "eager")
    schedule = replace(read_rounds(section), timing=timing)
    problems = [p for entry in section.pop_sections("rms_norms") for p in _read_problems(entry)]
    return NormCase(name, list(dict.fromkeys(problems)), algorithms, methods, schedule)


def _parse_algorithm(text: str) -> str:
    if (name := text.lower()) not in NAMED:
        try:
            parse_algorithm(name, COLLECTIVES["all_reduce"])
        except ArgumentError as error:
            raise ValueError(", ".join([str(error), *(() if "@" in name else NAMED)])) from None
    return name


def _read_problems(section: YamlSection) -> list[NormProblem]:
    section.check_keys([*_CASE_KEYS, *_PROBLEM_KEYS], required=("rows", "width"))
    problems = [
        NormProblem(rows, width, as_dtype(dtype), arrays)
        for arrays, dtype, width, rows in product(
            section.values("arrays", choice(("ordinary", "group.empty")), ("ordinary",)),
            section.values("dtype", choice(_FLOATS), ("float32",)),
            section.values("width", integer(1)),
            section.values("rows", integer(1)),
        )
    ]
    with section.blame("width"):
        for problem in problems:
            if problem.width % (lanes := PACKET // problem.dtype.itemsize):
                raise ValueError(f"expected a multiple of {lanes}, found {problem.width}")
    return problems
