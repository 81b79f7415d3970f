"""What every kind of benchmark provides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from collectives.bench.harness.job import Job
from collectives.bench.results.schema import Row, Skip
from collectives.bench.results.step import TimedStep


class Case(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def preferred_ranks(self) -> int | None:
        """How many ranks to start when the user does not say."""

    def check(self, job: Job) -> None:
        """Raise ConfigError on every rank if the case cannot run. Called before any case runs."""

    def steps(self) -> int:
        """Count the lists that `run` yields."""

    def run(self, job: Job) -> Iterator[list[Row | Skip]]:
        """Measure on every rank, and yield what was timed together."""


@runtime_checkable
class StepCase(Protocol):
    """A case whose rows are the parts of one step. They are shown together, once all are in."""

    def check_size(self, size: int) -> None:
        """Raise ConfigError if a job of so many ranks is not worth starting."""

    def step_of(self, job: Job, rows: Sequence[Row]) -> TimedStep: ...


class Floor(NamedTuple):
    """The least bus bandwidth in GB/s, which holds as far as the next floor's size."""

    from_bytes: int
    busbw: float


@dataclass(frozen=True)
class Benchmark:
    """A case, with the settings that all kinds share."""

    case: Case
    backend: str = "auto"
    tuned: bool = True
    ranks: tuple[int, ...] = ()
    baselines: tuple[str, ...] = ()
    #: By rising size, and the collectives that must meet them.
    floors: tuple[Floor, ...] = ()
    collectives: tuple[str, ...] = ()

    def runs_on(self, ranks: int) -> bool:
        return not self.ranks or ranks in self.ranks
