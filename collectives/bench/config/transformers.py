"""The keys of a case that times training steps."""

from collectives.bench.cases.interface import COMMON_KEYS
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.training.shape import HEAD_WIDTH, TransformerShape
from collectives.bench.training.training_case import ALGORITHMS, TrainingCase

_SHAPE_KEYS = ("layers", "width", "batch", "tokens")
_CASE_KEYS = (*COMMON_KEYS, "algorithm", "rounds", "calls")


def read_case(section: YamlSection, name: str) -> TrainingCase:
    section.check_keys([*_CASE_KEYS, *_SHAPE_KEYS, "transformers"])
    algorithms = section.values("algorithm", choice(ALGORITHMS), ("dist-collectives", "dist-gloo"))
    schedule = RoundSchedule(
        rounds=section.value("rounds", integer(1), RoundSchedule.rounds),
        calls=section.value("calls", integer(1), None),
    )
    shapes = [_read_shape(entry) for entry in section.pop_sections("transformers")]
    return TrainingCase(name, shapes, algorithms, schedule)


def _read_shape(section: YamlSection) -> TransformerShape:
    section.check_keys([*_CASE_KEYS, *_SHAPE_KEYS], required=_SHAPE_KEYS)
    shape = TransformerShape(*(section.value(key, integer(1), 0) for key in _SHAPE_KEYS))
    with section.blame("width"):
        if shape.width % HEAD_WIDTH:
            raise ValueError(f"expected a multiple of {HEAD_WIDTH}, found {shape.width}")
    return shape
