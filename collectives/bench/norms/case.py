"""Timing `all_reduce_rms_norm` beside its contenders, with every result checked."""

from itertools import product

from collectives.bench.case import ProblemCase
from collectives.bench.config.keys import read_floats, read_widths
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.driver import Experiment
from collectives.bench.harness.job import Job
from collectives.bench.norms.contenders import METHODS, NAMED, NormSetup, contenders_named
from collectives.bench.norms.operands import NormData, NormProblem
from collectives.bench.results.schema import Outcomes
from collectives.bench.workloads.workload import bus_factor
from collectives_runtime.algorithms.catalog import parse_algorithm
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.specs import COLLECTIVES

# Operands, what fills them, and room for PyTorch's buffers and for checking.
_ARRAYS_NEEDED = 11
# FlashInfer's workspace has so many inputs of each rank.
_WORKSPACE_INPUTS = 4


def _parse_algorithm(text: str) -> str:
    if (name := text.lower()) not in NAMED:
        try:
            parse_algorithm(name, COLLECTIVES["all_reduce"])
        except ArgumentError as error:
            raise ValueError(", ".join([str(error), *(() if "@" in name else NAMED)])) from None
    return name


class NormCase(ProblemCase[NormProblem]):
    collective = "all_reduce_rms_norm"
    case_keys = ("method", "timing", "calls")
    required_keys, optional_keys = ("rows", "width"), ("dtype", "arrays")
    parse_algorithm, usual_algorithms = _parse_algorithm, ("auto", "unfused")
    known_methods = METHODS

    @staticmethod
    def read_problems(entry: YamlSection) -> list[NormProblem]:
        return [
            NormProblem(rows, width, dtype, arrays)
            for arrays in entry.values("arrays", choice(("ordinary", "group.empty")), ("ordinary",))
            for dtype in read_floats(entry)
            for width in read_widths(entry, dtype)
            for rows in entry.values("rows", integer(1))
        ]

    @property
    def _largest(self) -> NormProblem:
        return max(self.problems, key=lambda problem: problem.nbytes)

    def check(self, job: Job) -> None:
        arrays = _ARRAYS_NEEDED
        if "flashinfer" in self.algorithms and job.world.backend == "cuda":
            arrays += _WORKSPACE_INPUTS * job.world.size
        largest = self._largest
        job.check_fits(self.name, [(largest.label, arrays * largest.nbytes)], "use fewer rows")

    def measure(self, job: Job, problem: NormProblem) -> Outcomes:
        columns = self.columns(problem, problem.nbytes, arrays=problem.arrays)
        data, factor = NormData(job, problem), bus_factor("all_reduce", job.world.size)
        with data.operands() as operands:
            setup = NormSetup(job, problem, data, operands, self._largest.nbytes)
            return Experiment(job, self.schedule, columns, factor).measure(
                each
                for method, algorithm in product(self.methods, self.algorithms)
                for each in contenders_named(setup, algorithm, method)
            )
