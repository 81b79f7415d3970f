"""Timing a dispatch and its combine against their contenders, with every result checked."""

from contextlib import ExitStack
from itertools import product

from collectives.bench.case import ProblemCase
from collectives.bench.config.keys import read_floats, read_widths
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.driver import Experiment
from collectives.bench.errors import ConfigError
from collectives.bench.experts.contenders import NAMED, contender_named
from collectives.bench.experts.operands import ExpertProblem, ExpertSetup
from collectives.bench.harness.job import Job
from collectives.bench.results.schema import Outcomes
from collectives_runtime.algorithms.catalog import HOST_ALGORITHMS, TOKEN_KERNELS

_ALGORITHMS = ("auto", "nccl", *HOST_ALGORITHMS, *(each.name for each in TOKEN_KERNELS), *NAMED)


class ExpertCase(ProblemCase[ExpertProblem]):
    collective = "moe_all_to_all"
    case_keys = ("timing", "calls")
    required_keys, optional_keys = ("tokens", "width", "top_k", "num_experts"), ("dtype", "layout")
    parse_algorithm, usual_algorithms = choice(_ALGORITHMS), ("auto", "all-gather")

    @staticmethod
    def read_problems(entry: YamlSection) -> list[ExpertProblem]:
        counts, top_ks = (entry.values(key, integer(1)) for key in ("num_experts", "top_k"))
        with entry.blame("top_k"):
            if max(top_ks) > min(counts):
                raise ValueError(f"expected at most {min(counts)}, found {max(top_ks)}")
        return [
            ExpertProblem(tokens, width, top_k, experts, dtype, layout)
            for layout in entry.values("layout", choice(("rank", "expert")), ("rank",))
            for dtype in read_floats(entry)
            for experts, top_k in product(counts, top_ks)
            for width in read_widths(entry, dtype)
            for tokens in entry.values("tokens", integer(1))
        ]

    def check(self, job: Job) -> None:
        size = job.world.size
        for problem in self.problems:
            if problem.experts % size:
                raise ConfigError(
                    f"{self.name}: {problem.experts} experts do not split over {size} ranks"
                )
        # Each contender has at least an inbox and an outbox.
        arrays = 2 + 2 * size * len(self.algorithms)
        job.check_fits(self.name, ((each.label, arrays * each.nbytes) for each in self.problems))

    def measure(self, job: Job, problem: ExpertProblem) -> Outcomes:
        arrays = "tensor" if problem.layout == "expert" else "ordinary"
        columns = self.columns(problem, problem.nbytes, arrays=arrays)
        with ExitStack() as cleanup:
            setup = ExpertSetup(job, problem, cleanup)
            return Experiment(job, self.schedule, columns).measure(
                contender_named(setup, algorithm) for algorithm in self.algorithms
            )
