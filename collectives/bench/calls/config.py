"""The keys of a case that times single calls."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import yaml

from collectives.bench.calls.case import CollectiveCase
from collectives.bench.case import Benchmark
from collectives.bench.config import floors
from collectives.bench.config.keys import (
    COMMON_KEYS,
    COST_KEYS,
    Overrides,
    read_baselines,
    read_max_cost,
    read_rounds,
)
from collectives.bench.config.yaml_file import YamlSection, boolean, choice, integer
from collectives.bench.contenders.catalog import LIBRARIES
from collectives.bench.contenders.library import CHECKED_MPI, METHODS, WORK_METHODS
from collectives.bench.errors import ConfigError
from collectives.bench.harness.timing import TIMINGS, RoundSchedule
from collectives.bench.results.schema import OVERLAPPED
from collectives.bench.results.summary import OR
from collectives.bench.sizes import parse_size, size_range
from collectives.bench.workloads.array_kinds import COLUMN, DENSE_KINDS, list_length
from collectives.bench.workloads.workload import (
    BARRIER,
    CALLS,
    COUNTS,
    RAGGED,
    ROOTED,
    TOKENS,
    Workload,
)
from collectives_runtime.algorithms.catalog import PEER_MEMORY, parse_algorithm
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.numerics import FLOAT32, OPERATORS, REDUCIBLE, check_reducible
from collectives_runtime.ops.replica_groups import Groups, parse_groups

_KEYS = (
    *("collective", "sizes", "dtype", "op", "root", "replica_groups", "method", "arrays"),
    *("in_place", "timing", "rotate", "calls", "warmup", "counts", "tokens"),
    floors.KEY,
    *COMMON_KEYS,
    *COST_KEYS,
)
# nccl-tests' and XLA's spellings. "float" is 32 bits there, and 64 in NumPy.
_DTYPES = {dtype.name: dtype.name for dtype in REDUCIBLE} | {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
    "int": "int32",
}
_OWN_ALGORITHMS = ("sweep", *(name for name in LIBRARIES if name != "mpi"), CHECKED_MPI)
# Names that all_reduce does not take, each with a call that does.
_OTHER_ALGORITHMS = {"pull": "all_gather", "ragged": RAGGED, PEER_MEMORY: "sendrecv"}


def parse_dtype(text: str) -> np.dtype:
    return np.dtype(_DTYPES[choice(_DTYPES)(text)])


def parse_algorithm_name(text: str) -> str:
    """Accept what any collective accepts; one that does not is skipped with the reason."""
    name = "-".join(text.lower().replace("_", " ").split())
    if name in _OWN_ALGORITHMS:
        return name
    try:
        parse_algorithm(name, CALLS[_OTHER_ALGORITHMS.get(name.partition("@")[0], "all_reduce")])
    except ArgumentError as error:
        if "@" in name:
            raise
        raise ValueError(", ".join([str(error), *_OTHER_ALGORITHMS, *_OWN_ALGORITHMS])) from None
    return name


def _parse_array_kind(text: str) -> str:
    if length := list_length(text):
        return f"list of {length}"
    if text.lower().startswith("list"):
        raise ValueError(f"{text!r} needs a number of arrays, at least 1, as in 'list of 75'")
    return choice([*DENSE_KINDS, COLUMN])(text)


def read_calls(section: YamlSection, name: str, overrides: Overrides) -> Benchmark:
    section.check_keys([*_KEYS, "cases"], required=("collective",))
    with section.blame("cases"):
        if "cases" in section:
            raise ValueError("a case cannot hold further cases; list them all at the top")
    groups, calls = _read_groups(section), _read_workloads(section, overrides)
    sizes: tuple[int, ...] = ()
    if any(call.collective != BARRIER for call in calls):
        section.check_keys(_KEYS, required=("sizes",))
        sizes = _read_sizes(section, overrides)
    kinds = section.values("arrays", _parse_array_kind, ("ordinary",))
    algorithms = section.values("algorithm", parse_algorithm_name, ("auto",))
    methods = section.values("method", choice(METHODS), ("direct",))
    if OVERLAPPED in methods:  # Its hidden share comes from all three.
        methods = tuple(dict.fromkeys(("direct", *WORK_METHODS, *methods)))
    counts = section.values("counts", choice(COUNTS), ("even",))
    comparable = [*algorithms, *methods, *kinds, *counts, *(call.collective for call in calls)]
    baselines = read_baselines(section, comparable)
    # Kinds that take turns need their memory at the same time, so only compared ones do.
    compared = {name for baseline in baselines for name in baseline.split(OR)}
    together = [kinds] if compared & set(kinds) else [(kind,) for kind in kinds]
    workloads = [
        replace(call, size=size, groups=groups, arrays=arrays, in_place=in_place, schedule=schedule)
        for arrays, in_place, schedule, call in product(
            together,
            section.values("in_place", boolean, (False,)),
            _read_schedules(section, overrides),
            # Routing decides the counts of a ragged call, so the key does not apply to it.
            [replace(c, counts=n) for c in calls for n in (COUNTS[:1] if c.tokens else counts)],
        )
        for size in ((None,) if call.collective == BARRIER else sizes)
    ]
    return Benchmark(
        CollectiveCase(name, workloads, algorithms, methods),
        baselines=baselines,
        max_cost=read_max_cost(section, baselines, (*algorithms, *methods)),
        floors=floors.read_floors(section),
        collectives=tuple(dict.fromkeys(call.collective for call in calls)),
    )


def _read_workloads(section: YamlSection, overrides: Overrides) -> list[Workload]:
    """Return each collective with each type and operator that applies to it."""
    dtypes = section.values("dtype", parse_dtype, (FLOAT32,))
    ops = section.values("op", choice(OPERATORS), ("sum",))
    dtypes = dtypes if overrides.dtype is None else (overrides.dtype,)
    ops = ops if overrides.op is None else (overrides.op,)
    root = section.value("root", integer(0), 0)
    tokens = section.value("tokens", integer(1), TOKENS)
    calls = []
    for collective in section.values("collective", choice(CALLS)):
        options: dict[str, Any] = {"root": root} if collective in ROOTED and root else {}
        if collective == BARRIER:  # It has no operands, and no result to check.
            calls.append(Workload(collective, dtypes[0], shape=(0,), checks=0))
            continue
        if not CALLS[collective].reduces:
            rows = tokens if collective == RAGGED else None
            calls += [Workload(collective, dtype, options=options, tokens=rows) for dtype in dtypes]
            continue
        if overrides.dtype is None and overrides.op is None:
            with section.blame("op" if "op" in section else "dtype"):
                _check_any_reducible(dtypes, ops)
        else:
            _check_any_reducible(dtypes, ops)  # No line of the file is to blame.
        # The default is left out, as a user leaves it out of the call.
        with_op = [options if op == "sum" else options | {"op": op} for op in ops]
        calls += [Workload(collective, dtype, options=o) for dtype, o in product(dtypes, with_op)]
    return calls


def _check_any_reducible(dtypes: Sequence[np.dtype], ops: Sequence[str]) -> None:
    """Lists may hold pairs that make no sense, which are skipped, but not such pairs alone."""
    errors = []
    for dtype, op in product(dtypes, ops):
        try:
            return check_reducible(dtype, op)
        except ArgumentError as error:
            errors.append(error)
    raise errors[0]


def _read_schedules(section: YamlSection, overrides: Overrides) -> list[RoundSchedule]:
    rounds = overrides.schedule(read_rounds(section, RoundSchedule()))
    return [
        replace(rounds, timing=timing, rotate=rotate)
        for timing in section.values("timing", choice(TIMINGS), (rounds.timing,))
        for rotate in section.values("rotate", boolean, (rounds.rotate,))
    ]


def _read_sizes(section: YamlSection, overrides: Overrides) -> tuple[int, ...]:
    factor = None
    if isinstance(section.node("sizes"), yaml.MappingNode):
        span = section.section("sizes")
        span.check_keys(("from", "to", "factor"), required=("from", "to"))
        factor = span.value("factor", integer(2), 2)
        with section.blame("sizes"):
            ends = span.value("from", parse_size, 1), span.value("to", parse_size, 1)
            sizes = size_range(*ends, factor)
    else:
        sizes = section.values("sizes", parse_size)
        section.warn_of_thousands("sizes")
    try:
        return overrides.sizes(sizes, factor)
    except ValueError as error:
        raise ConfigError(f"-b and -e: {error}") from None


def _read_groups(section: YamlSection) -> Groups:
    if "replica_groups" not in section:
        return ()
    node = section.node("replica_groups")
    with section.blame("replica_groups"):
        if isinstance(node, yaml.ScalarNode):
            return parse_groups(node.value)
        return parse_groups([[_group_id(id_) for id_ in _members(g)] for g in _members(node)])


def _members(node: yaml.Node) -> list[yaml.Node]:
    """XLA's `{{0,1},{2,3}}` is, to YAML, a mapping of mappings without values."""
    if isinstance(node, yaml.SequenceNode):
        return node.value
    if isinstance(node, yaml.MappingNode) and all(value.value == "" for _, value in node.value):
        return [key for key, _ in node.value]
    raise ValueError("expected a list of lists, such as [[0, 1], [2, 3]]")


def _group_id(node: yaml.Node) -> int:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("expected a list of lists of ranks, and found a third level")
    return integer(0)(node.value.strip())
