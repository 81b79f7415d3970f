"""What a command line of nccl-tests asks for, as the benchmark's workloads."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import numpy as np

from collectives.bench.calls.case import CollectiveCase
from collectives.bench.config.floors import parse_bandwidth
from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.nccl_tests import BLOCKING
from collectives.bench.perf.parsing import Colouring, parse_split, parse_split_mask
from collectives.bench.sizes import format_size, size_range
from collectives.bench.workloads.workload import CALLS, ROOTED, Workload
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.replica_groups import Groups

T = TypeVar("T")
MOST_LINES = 100_000


@dataclass(frozen=True, kw_only=True)
class PerfRequest:
    collective: str
    threads: int
    gpus: int
    first: int
    last: int
    step: int
    factor: int
    dtypes: Sequence[np.dtype]
    ops: Sequence[str]
    #: None is every root in turn.
    root: int | None
    calls: int
    warmup: int
    cycles: int
    checks: int
    blocking: int
    replays: int
    average: int
    registered: bool
    timestamps: bool
    algorithm: str
    colour: Colouring = lambda rank: 0
    min_busbw: float | None = None

    def __post_init__(self) -> None:
        if self.first > self.last:
            raise ArgumentError(
                f"perf: -b is {format_size(self.first)}, which is above -e, "
                f"{format_size(self.last)}; give both, since each is 32M by default"
            )
        if self.factor > 1 and not self.first:
            raise ArgumentError("perf: no factor leads on from -b 0; start at -b 1 or more")
        if self.factor <= 1 and not self.step:
            raise ArgumentError("perf: -i 0 would never reach -e; give a step, or -f 2")
        if self.blocking and self.replays:
            raise ArgumentError("perf: a graph cannot wait between its calls; drop -z or -G")
        self._check_length(roots=1)

    @property
    def sizes(self) -> Sequence[int]:
        if self.factor > 1:
            return size_range(self.first, self.last, self.factor)
        return range(self.first, self.last + 1, self.step)

    def up_to(self, last: int) -> "PerfRequest":
        return replace(self, first=min(self.first, last), last=last)

    def groups(self, ranks: int) -> Groups:
        """Return none where the job is not split."""
        by_colour: dict[int, list[int]] = {}
        for rank in range(ranks):
            by_colour.setdefault(self.colour(rank), []).append(rank)
        return tuple(map(tuple, by_colour.values())) if len(by_colour) > 1 else ()

    def case(self, ranks: int, sizes: Sequence[int]) -> CollectiveCase:
        """Return two workloads for each line of the table: out of place, and then in place."""
        groups = self.groups(ranks)
        schedule = RoundSchedule(
            "graph" if self.replays else BLOCKING[self.blocking],
            rounds=1,
            calls=self.calls,
            warmup=self.warmup,
            replays=self.replays or 1,
            spread_bytes=self.last,
            keeps_finite=False,
            times_tail=False,
        )
        workloads = [
            Workload(
                self.collective,
                dtype,
                size,
                options=options,
                groups=groups,
                arrays=("group.empty" if self.registered else "ordinary",),
                in_place=in_place,
                schedule=schedule,
                checks=self.checks,
                may_be_empty=True,
            )
            for dtype, options, size, in_place in product(
                self.dtypes,
                self._options(min(map(len, groups), default=ranks)),
                sizes,
                (False, True),
            )
        ]
        return CollectiveCase("perf", workloads, (self.algorithm,))

    def _options(self, ranks: int) -> list[dict[str, Any]]:
        """Defaults are left out, as a user leaves them out of the call."""
        roots: Sequence[int] = [0]
        if self.collective in ROOTED:
            roots = range(ranks) if self.root is None else [self.root]
        if max(roots) >= ranks:
            raise ArgumentError(f"perf: -r {self.root} is no rank of a group of {ranks}")
        self._check_length(len(roots))
        return [
            ({} if op == "sum" else {"op": op}) | ({"root": root} if root else {})
            for op, root in product(self._ops, roots)
        ]

    @property
    def _ops(self) -> Sequence[str]:
        return self.ops if CALLS[self.collective].reduces else ("sum",)

    def _check_length(self, roots: int) -> None:
        lines = len(self.sizes[: MOST_LINES + 1]) * len(self.dtypes) * len(self._ops) * roots
        if lines > MOST_LINES:
            raise ArgumentError(
                f"perf: the table would have over {MOST_LINES} lines; raise -i, or use -f 2"
            )


def with_variables(request: PerfRequest) -> PerfRequest:
    """Add what nccl-tests takes from the environment."""
    if os.environ.get("NCCL_TESTS_DEVICE", "0") not in ("", "0"):
        raise ArgumentError(
            "perf: NCCL_TESTS_DEVICE is set, but a rank takes the GPU at its place on the host; "
            "choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    colour = _variable("NCCL_TESTS_SPLIT_MASK", parse_split_mask)
    return replace(
        request,
        colour=colour or _variable("NCCL_TESTS_SPLIT", parse_split) or request.colour,
        min_busbw=_variable("NCCL_TESTS_MIN_BW", parse_bandwidth),
    )


def _variable(name: str, parse: Callable[[str], T]) -> T | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise ArgumentError(f"perf: {name}={text!r}: {error}") from None
