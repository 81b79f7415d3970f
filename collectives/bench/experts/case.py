"""Timing a dispatch and its combine against their contenders, with every result checked."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from collectives.bench.driver import Experiment
from collectives.bench.errors import ConfigError
from collectives.bench.experts.contenders import contender_named
from collectives.bench.experts.operands import ExpertProblem, ExpertSetup
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.schema import Row, Skip


@dataclass(frozen=True)
class ExpertCase:
    name: str
    problems: Sequence[ExpertProblem]
    algorithms: Sequence[str]
    schedule: RoundSchedule

    @property
    def preferred_ranks(self) -> int | None:
        return None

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

    def steps(self) -> int:
        return len(self.problems)

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        for problem in self.problems:
            columns = {
                "case": self.name,
                "collective": "moe_all_to_all",
                "shape": problem.label,
                "bytes": problem.nbytes,
                "dtype": problem.dtype.name,
                "arrays": "tensor" if problem.layout == "expert" else "ordinary",
            }
            with ExitStack() as cleanup:
                setup = ExpertSetup(job, problem, cleanup)
                outcomes = Experiment(job, self.schedule, columns).measure(
                    contender_named(setup, algorithm) for algorithm in self.algorithms
                )
            yield outcomes
