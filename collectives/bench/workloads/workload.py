"""What is measured: a collective at a size, with nccl-tests' conventions for both."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from collectives.bench.harness.timing import RoundSchedule
from collectives.bench.sizes import format_size
from collectives.bench.workloads.counts import (
    Routes,
    changing_routes,
    in_proportion,
    random_routes,
    received,
    rotations,
)
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.calls import OpSpec
from collectives_runtime.ops.replica_groups import Groups
from collectives_runtime.ops.specs import COLLECTIVES, Barrier, check_call
from collectives_runtime.ops.transfers import EXCHANGE, SEND
from collectives_runtime.ops.uneven import COUNTED, RAGGED_ALL_TO_ALL, UNEVEN_ALL_TO_ALL

RAGGED, BARRIER = RAGGED_ALL_TO_ALL.name, "barrier"
#: Between each even position and the next.
IN_PAIRS = ("send", "round_trip")
MESSAGES = (*IN_PAIRS, "sendrecv")
#: All that can be timed. "sendrecv" is nccl-tests' shift around a ring.
CALLS = COLLECTIVES | {RAGGED: RAGGED_ALL_TO_ALL, BARRIER: Barrier(), "sendrecv": EXCHANGE}
CALLS |= dict.fromkeys(IN_PAIRS, SEND)
ROOTED = tuple(name for name, spec in COLLECTIVES.items() if "root" in spec.options)
GATHERING = ("all_gather", "gather")
#: New on every call. With "exchanged", a rank does not know how much it will receive.
NEW_COUNTS = ("changing", "exchanged")
COUNTS = ("even", "uneven", *NEW_COUNTS)
TOKENS = 128
_SCATTERING = ("reduce_scatter", "scatter")
# Their size is that of one piece times the number of ranks.
IN_PIECES = (*GATHERING, *_SCATTERING, "all_to_all", RAGGED)
_PIECE_ALIGNMENT = 16


def bus_factor(collective: str, ranks: int) -> float:
    """Return busbw over algbw."""
    others = (ranks - 1) / ranks
    if collective == "all_reduce":
        return 2 * others
    if collective == "round_trip":
        return 2.0
    return others if collective in IN_PIECES else 1.0


@dataclass(frozen=True)
class Problem:
    """One call on a group of `ranks`: a position's input, and the method's options."""

    collective: str
    shape: tuple[int, ...]
    dtype: np.dtype
    ranks: int
    options: dict[str, Any]
    result_shape: tuple[int, ...]
    spec: OpSpec
    #: nccl-tests' size, in elements. It is the same at every position.
    whole_count: int
    #: Of an uneven all-to-all.
    routes: Routes = ()

    @property
    def op(self) -> str | None:
        return self.options.get("op", "sum") if self.spec.reduces else None

    @property
    def root(self) -> int | None:
        return self.options.get("root", 0) if self.collective in ROOTED else None

    @property
    def is_along_first_axis(self) -> bool:
        return not any(map(self.options.get, ("axis", "split_axis", "concat_axis")))

    @property
    def input_count(self) -> int:
        return math.prod(self.shape)

    @property
    def result_count(self) -> int:
        return math.prod(self.result_shape)

    @property
    def nbytes(self) -> int:
        """nccl-tests' size: the larger of input and result."""
        return self.whole_count * self.dtype.itemsize

    @property
    def count(self) -> int:
        """nccl-tests' count: the elements in one rank's piece."""
        pieces = self.ranks if self.collective in IN_PIECES else 1
        return self.whole_count // pieces

    @property
    def bus_factor(self) -> float:
        return bus_factor(self.collective, self.ranks)

    def roles(self, position: int) -> tuple[bool, bool]:
        """Say whether the input at a position is read, and whether it gets a result."""
        if self.collective == "send":
            return position % 2 == 0, position % 2 == 1
        if self.root in (None, position):
            return True, True
        is_to_root = self.collective in ("reduce", "gather")
        return is_to_root, not is_to_root

    def least_traffic(self, in_place: bool) -> int:
        """Count the bytes that the whole group must read and write, each once."""
        read = written = self.whole_count * self.ranks
        if self.collective in ("broadcast", "scatter", *GATHERING):
            read = self.whole_count
        if self.collective in ("reduce", "gather", *_SCATTERING):
            written = self.whole_count
        if self.collective == "send":
            read = written = read // 2
        if self.collective == "permute":
            read = self.input_count * len(self.options["pairs"])
        if in_place and self.collective in ("broadcast", "all_gather"):
            written -= read
        if in_place and self.collective == "all_to_all":
            read = written = read - self.input_count
        if in_place and self.collective in ("gather", "scatter"):
            read = written = read - self.count
        return (read + written) * self.dtype.itemsize


@dataclass(frozen=True)
class Workload:
    """What algorithms are compared on. It has a `size` in bytes, or a `shape`."""

    collective: str
    dtype: np.dtype
    size: int | None = None
    shape: tuple[int, ...] | None = None
    label: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    groups: Groups = ()
    #: The kinds of array that take turns in its rounds.
    arrays: tuple[str, ...] = ("ordinary",)
    in_place: bool = False
    schedule: RoundSchedule = field(default_factory=RoundSchedule)
    counts: str = "even"
    #: The rows of each rank's input to `ragged_all_to_all`.
    tokens: int | None = None
    #: On how many draws of random data its results are checked.
    checks: int = 1
    #: Whether a size that rounds down to nothing is timed as an empty call.
    may_be_empty: bool = False

    @property
    def differs_by_position(self) -> bool:
        return self.counts != "even" or self.collective == RAGGED

    @property
    def exchanges_counts(self) -> bool:
        return self.counts == "exchanged"

    def group_sizes(self, world_size: int) -> list[int]:
        return [len(group) for group in self.groups] or [world_size]

    def problem(self, ranks: int, position: int = 0) -> Problem:
        """Return the call made at `position` in a group of `ranks`, or raise ArgumentError."""
        if self.in_place and self.differs_by_position:
            raise ArgumentError("uneven pieces are not timed in place")
        if self.collective == RAGGED:
            return self._ragged(ranks, position)
        if self.schedule.timing == "graph" and (
            self.collective == BARRIER or self.exchanges_counts
        ):
            raise ArgumentError("the host waits in this call, which a graph cannot capture")
        if self.counts in NEW_COUNTS:
            return self.successive_problems(ranks, position)[-1]
        even = self._even(ranks)
        return _with_uneven_counts(even, position) if self.counts == "uneven" else even

    def successive_problems(self, ranks: int, position: int) -> list[Problem]:
        """Return the calls that follow one another, of which `problem` is the last."""
        if self.counts not in NEW_COUNTS:
            return [self.problem(ranks, position)]
        if self.collective != "all_to_all":
            raise ArgumentError(f"only all_to_all is timed with {self.counts} counts")
        even = self._even(ranks)
        routings = changing_routes(even.whole_count, ranks)
        return [
            _on_routes(even, r, position, knows_due=not self.exchanges_counts) for r in routings
        ]

    def _even(self, ranks: int) -> Problem:
        shape = (self._input_count(ranks),) if self.shape is None else self.shape
        neighbours = [(position + 1) % ranks for position in range(ranks)]
        options, spec, result_shape = self.options, CALLS[self.collective], shape
        if self.collective == "permute":
            options = {"pairs": tuple(enumerate(neighbours))} | options
        if self.collective == "all_gather_slice":
            options = {"offsets": tuple(shape[0] * n for n in neighbours), "size": shape[0]}
        if self.collective in IN_PAIRS and (ranks % 2 or self.in_place):
            name = self.collective.replace("_", " ")
            raise ArgumentError(f"a {name} runs out of place, on an even number of ranks")
        if self.collective in COLLECTIVES:
            call = check_call(spec, shape, self.dtype, ranks, **options)
            (result_shape,) = spec.result_shapes(call, call.options.get("root", 0))
        whole = max(math.prod(shape), math.prod(result_shape))
        return Problem(
            self.collective, shape, self.dtype, ranks, options, result_shape, spec, whole
        )

    def _ragged(self, ranks: int, position: int) -> Problem:
        tokens = self.tokens or TOKENS
        width = self._units(tokens * self.dtype.itemsize)
        routes = random_routes(tokens, ranks)
        shape, result_shape = (tokens, width), (sum(received(routes, position)), width)
        spec, whole = RAGGED_ALL_TO_ALL, tokens * width
        return Problem(RAGGED, shape, self.dtype, ranks, {}, result_shape, spec, whole, routes)

    def _input_count(self, ranks: int) -> int:
        unit = _PIECE_ALIGNMENT * ranks if self.collective in IN_PIECES else self.dtype.itemsize
        count = self._units(unit) * unit // self.dtype.itemsize
        return count // ranks if self.collective in GATHERING else count

    def _units(self, unit: int) -> int:
        assert self.size is not None
        if self.size < unit and not self.may_be_empty:
            raise ArgumentError(f"sizes under {format_size(unit)} round down to nothing")
        return self.size // unit


def _with_uneven_counts(even: Problem, position: int) -> Problem:
    """Cut the same bytes into aligned pieces in the proportion 1 : 2 : ... : ranks."""
    if even.collective not in (*COUNTED, "all_to_all"):
        raise ArgumentError("it takes no counts")
    unit = _PIECE_ALIGNMENT // even.dtype.itemsize
    shares = in_proportion(even.whole_count // unit, range(1, even.ranks + 1))
    counts = tuple(unit * share for share in shares)
    if even.collective == "all_to_all":
        return _on_routes(even, rotations(counts), position)
    problem = replace(
        even, spec=COUNTED[even.collective], options=even.options | {"counts": counts}
    )
    if even.collective in GATHERING:
        return replace(problem, shape=(counts[position],))
    return replace(problem, result_shape=(counts[position],))


def _on_routes(even: Problem, routes: Routes, position: int, knows_due: bool = True) -> Problem:
    options = {"send_counts": routes[position]}
    if knows_due:
        options["recv_counts"] = received(routes, position)
    return replace(even, spec=UNEVEN_ALL_TO_ALL, options=options, routes=routes)
