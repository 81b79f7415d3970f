"""The keys of a case that times a training step under each kind of parallelism."""

from dataclasses import replace

from collectives.bench.config.common_keys import COMMON_KEYS, read_rounds
from collectives.bench.config.yaml_file import YamlSection, choice, integer
from collectives.bench.parallel.case import ALGORITHMS, VARIANTS, ParallelCase
from collectives.bench.parallel.shape import PARALLELISMS, MlpShape
from collectives_runtime.ops.numerics import as_dtype

_SHAPE_KEYS = ("layers", "width", "tokens")


def read_case(section: YamlSection, name: str) -> ParallelCase:
    known = [*COMMON_KEYS, *_SHAPE_KEYS, "parallelism", "dtype", "calls", "warmup"]
    section.check_keys(known, required=_SHAPE_KEYS)
    layers, width, tokens = (section.value(key, integer(1), 0) for key in _SHAPE_KEYS)
    dtype = as_dtype(section.value("dtype", choice(("float32", "bfloat16")), "float32"))
    usual = tuple(algorithm for algorithm in ALGORITHMS if algorithm not in VARIANTS)
    return ParallelCase(
        name,
        MlpShape(layers, width, tokens, dtype),
        section.values("parallelism", choice(PARALLELISMS)),
        section.values("algorithm", choice(ALGORITHMS), usual),
        replace(read_rounds(section), times_tail=False),
    )
