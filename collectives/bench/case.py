"""What every kind of benchmark provides, and the form that most of them share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from collectives.bench.config.keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice
from collectives.bench.driver import Columns
from collectives.bench.harness.job import Job
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.schema import Outcomes, Row
from collectives.bench.results.step import TimedStep

#: One shape of a case's work. It has a `label` and a `dtype`.
P = TypeVar("P", bound=Any)


@dataclass(frozen=True)
class Case(ABC):
    name: str

    #: Whether its rows are the parts of one step, and so are shown together once all are in.
    has_total: ClassVar[bool] = False

    @property
    def preferred_ranks(self) -> int | None:
        """How many ranks to start when the user does not say."""
        return None

    def check_size(self, size: int) -> None:  # noqa: B027
        """Raise ConfigError if a job of so many ranks is not worth starting."""

    @abstractmethod
    def check(self, job: Job) -> None:
        """Raise ConfigError on every rank if the case cannot run. Called before any case runs."""

    @abstractmethod
    def length(self) -> int:
        """Count the lists that `run` yields."""

    @abstractmethod
    def run(self, job: Job) -> Iterator[Outcomes]:
        """Measure on every rank, and yield what was timed together."""

    def total(self, job: Job, rows: Sequence[Row]) -> TimedStep:
        raise NotImplementedError


@dataclass(frozen=True)
class ProblemCase(Case, Generic[P]):
    """Contenders take turns on each of a list of problems.

    A subclass declares its keys, reads its problems, and measures one.
    """

    problems: Sequence[P]
    algorithms: Sequence[str]
    methods: Sequence[str]
    schedule: RoundSchedule

    #: What its rows give as their collective.
    collective: ClassVar[str]
    #: Besides `COMMON_KEYS`. Those of a problem may also stand in the case, as defaults.
    case_keys: ClassVar[tuple[str, ...]] = ()
    required_keys: ClassVar[tuple[str, ...]]
    optional_keys: ClassVar[tuple[str, ...]] = ()
    #: Whether the key that marks the kind lists entries. If not, the case is its only entry.
    has_entries: ClassVar[bool] = True
    parse_algorithm: ClassVar[Callable[[str], str]]
    usual_algorithms: ClassVar[tuple[str, ...]]
    known_methods: ClassVar[tuple[str, ...]] = ("direct",)
    usual_schedule: ClassVar[RoundSchedule] = RoundSchedule()

    @classmethod
    def read(cls, section: YamlSection, name: str, kind_key: str) -> Self:
        problem_keys = (*cls.required_keys, *cls.optional_keys)
        known = (*COMMON_KEYS, *cls.case_keys, *problem_keys)
        section.check_keys((*known, kind_key), () if cls.has_entries else cls.required_keys)
        algorithms = section.values("algorithm", cls.parse_algorithm, cls.usual_algorithms)
        methods = section.values("method", choice(cls.known_methods), ("direct",))
        timing = section.value("timing", choice(("eager", "graph")), "eager")
        schedule = replace(read_rounds(section, cls.usual_schedule), timing=timing)
        entries = section.pop_sections(kind_key) if cls.has_entries else []
        for entry in entries:
            entry.check_keys(known, cls.required_keys)
            entry.warn_of_own((*COMMON_KEYS, *cls.case_keys), "only a case can set it, so move it")
        problems = (each for entry in entries or [section] for each in cls.read_problems(entry))
        return cls(name, list(dict.fromkeys(problems)), algorithms, methods, schedule)

    @staticmethod
    @abstractmethod
    def read_problems(entry: YamlSection) -> Iterable[P]: ...

    @abstractmethod
    def measure(self, job: Job, problem: P) -> Outcomes: ...

    def length(self) -> int:
        return len(self.problems)

    def run(self, job: Job) -> Iterator[Outcomes]:
        return (self.measure(job, problem) for problem in self.problems)

    def columns(self, problem: P, nbytes: int, **more: Any) -> Columns:
        """Return what the rows of a problem have in common."""
        shared = {"case": self.name, "collective": self.collective, "shape": problem.label}
        return shared | {"bytes": nbytes, "dtype": problem.dtype.name} | more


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
    #: The share of its baseline's time that a row may take on top.
    max_cost: float | None = None

    def runs_on(self, ranks: int) -> bool:
        return not self.ranks or ranks in self.ranks
