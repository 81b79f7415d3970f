"""The keys of a case that times expert dispatch and combine."""

from dataclasses import replace
from itertools import product

from collectives.bench.config.common_keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.experts.case import ExpertCase
from collectives.bench.experts.contenders import NAMED
from collectives.bench.experts.operands import ExpertProblem
from collectives_runtime.algorithms.catalog import (
    HOST_ALGORITHMS,
    PACKET,
    TOKEN_DIRECT,
    TOKEN_PUSH,
)
from collectives_runtime.ops.numerics import as_dtype

_ALGORITHMS = ("auto", "nccl", *HOST_ALGORITHMS, TOKEN_PUSH.name, TOKEN_DIRECT.name, *NAMED)
_REQUIRED = ("tokens", "width", "top_k", "num_experts")
_KEYS = (*COMMON_KEYS, "timing", "calls", *_REQUIRED, "dtype", "layout")


def read_case(section: YamlSection, name: str) -> ExpertCase:
    section.check_keys([*_KEYS, "experts"])
    algorithms = section.values("algorithm", choice(_ALGORITHMS), ("auto", "all-gather"))
    timing = section.value("timing", choice(("eager", "graph")), "eager")
    schedule = replace(read_rounds(section), timing=timing)
    problems = [p for entry in section.pop_sections("experts") for p in _read_problems(entry)]
    return ExpertCase(name, list(dict.fromkeys(problems)), algorithms, schedule)


def _read_problems(section: YamlSection) -> list[ExpertProblem]:
    section.check_keys(_KEYS, required=_REQUIRED)
    problems = [
        ExpertProblem(tokens, width, top_k, experts, as_dtype(dtype), layout)
        for layout, dtype, experts, top_k, width, tokens in product(
            section.values("layout", choice(("rank", "expert")), ("rank",)),
            section.values("dtype", choice(("float16", "bfloat16", "float32")), ("float32",)),
            section.values("num_experts", integer(1)),
            section.values("top_k", integer(1)),
            section.values("width", integer(1)),
            section.values("tokens", integer(1)),
        )
    ]
    for problem in problems:
        with section.blame("width"):
            if problem.width % (lanes := PACKET // problem.dtype.itemsize):
                raise ValueError(f"expected a multiple of {lanes}, found {problem.width}")
        with section.blame("top_k"):
            if problem.top_k > problem.experts:
                raise ValueError(f"expected at most {problem.experts}, found {problem.top_k}")
    return problems
