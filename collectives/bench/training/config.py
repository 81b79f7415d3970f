"""The keys of a case that times training steps."""

from collectives.bench.config.common_keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.training.case import ALGORITHMS, TrainingCase
from collectives.bench.training.shape import HEAD_WIDTH, TransformerShape

_SHAPE_KEYS = ("layers", "width", "batch", "tokens")
_CASE_KEYS = (*COMMON_KEYS, "calls")


def read_case(section: YamlSection, name: str) -> TrainingCase:
    section.check_keys([*_CASE_KEYS, *_SHAPE_KEYS, "transformers"])
    algorithms = section.values("algorithm", choice(ALGORITHMS), ("dist-collectives", "dist-gloo"))
    schedule = read_rounds(section)
    shapes = [_read_shape(entry) for entry in section.pop_sections("transformers")]
    return TrainingCase(name, shapes, algorithms, schedule)


def _read_shape(section: YamlSection) -> TransformerShape:
    section.check_keys([*_CASE_KEYS, *_SHAPE_KEYS], required=_SHAPE_KEYS)
    shape = TransformerShape(*(section.value(key, integer(1), 0) for key in _SHAPE_KEYS))
    with section.blame("width"):
        if shape.width % HEAD_WIDTH:
            raise ValueError(f"expected a multiple of {HEAD_WIDTH}, found {shape.width}")
    return shape
