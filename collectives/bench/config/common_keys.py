"""The keys that mean the same in every kind of case."""

from collections.abc import Sequence

from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.results.summary import OR

COMMON_KEYS = ("format", "name", "backend", "tuned", "ranks", "baseline", "algorithm", "rounds")


def read_baselines(section: YamlSection, comparable: Sequence[str]) -> tuple[str, ...]:
    parse = choice(dict.fromkeys(comparable))
    return section.values("baseline", lambda text: OR.join(map(parse, text.split(OR))))


def read_rounds(section: YamlSection, rounds: int = RoundSchedule.rounds) -> RoundSchedule:
    return RoundSchedule(
        rounds=section.value("rounds", integer(1), rounds),
        calls=section.value("calls", integer(1), None),
        warmup=section.value("warmup", integer(0), RoundSchedule.warmup),
    )
