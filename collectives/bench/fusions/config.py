"""The keys of a case that times compiled programs."""

import re

from collectives.bench.config.common_keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.fusions.case import ALGORITHMS, ProgramCase
from collectives.bench.fusions.recipes import RECIPES, ProgramProblem
from collectives_runtime.ops.numerics import as_dtype

_FLOATS = ("float32", "float16", "bfloat16")
_PROBLEM_KEYS = ("program", "shape", "dtype", "weights")


def read_case(section: YamlSection, name: str) -> ProgramCase:
    section.check_keys([*COMMON_KEYS, *_PROBLEM_KEYS, "programs"])
    algorithms = section.values("algorithm", choice(ALGORITHMS), ("fused", "unfused"))
    schedule = read_rounds(section, rounds=5)
    problems = [_read_problem(entry) for entry in section.pop_sections("programs")]
    return ProgramCase(name, problems, algorithms, schedule)


def _read_problem(section: YamlSection) -> ProgramProblem:
    section.check_keys([*COMMON_KEYS, *_PROBLEM_KEYS], required=("program", "shape"))
    program = section.value("program", choice(RECIPES), "")
    names = RECIPES[program].dimensions

    def parse_shape(text: str) -> tuple[int, ...]:
        lengths = re.split(r"\s*x\s*", text)
        if len(lengths) != len(names):
            raise ValueError(f"{program} takes {' x '.join(names)}, found {text!r}")
        return tuple(map(integer(1), lengths))

    dtype = section.value("dtype", choice(_FLOATS), "float32")
    weights = section.value("weights", choice([*_FLOATS, "int8"]), dtype)
    shape = section.value("shape", parse_shape, ())
    return ProgramProblem(program, shape, as_dtype(dtype), as_dtype(weights))
