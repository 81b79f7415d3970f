"""The collectives that one step of a dump makes, even if its other ops cannot be read."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from collectives.programs.array_type import DTYPES, ArrayType
from collectives.programs.communication import calls_in, groups_of, method_of, options_of
from collectives.programs.hlo import collective_ops
from collectives.programs.hlo.reader import Leaves, Reader, read_module
from collectives.programs.hlo.syntax import ARRAY, Blame, Block, Module, Statement
from collectives.programs.ir import COLLECTIVES, Computation, Instruction, ancestors, regions
from collectives.programs.passes.known_values import Ranks
from collectives.programs.passes.simplify import simplify_program
from collectives.programs.passes.trip_counts import trip_count
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.replica_groups import Groups

_COMMUNICATING = {*collective_ops.OPCODES, "send"}
_KNOWN_TRIPS = re.compile(r'known_trip_count[\\"\s:{]++n[\\"\s:]++(\d{1,18})')


@dataclass
class DumpedCollective:
    name: str  # of the first instruction that makes this call
    kind: str  # the name of the group's method
    shape: tuple[int, ...]  # of one rank's input
    dtype: np.dtype
    groups: Groups
    options: dict[str, Any]
    count: int = 0  # in a step

    @property
    def group_size(self) -> int:
        """Of the largest group."""
        return max(map(len, self.groups))


@dataclass
class Survey:
    ranks: int
    collectives: list[DumpedCollective] = field(default_factory=list)
    #: Why each collective that is not listed could not be read.
    skipped: list[str] = field(default_factory=list)
    #: The loops and conditionals whose collectives are counted once, for want of the true number.
    uncounted: list[str] = field(default_factory=list)


def _communicates(statement: Statement) -> bool:
    return statement.opcode.removesuffix("-start") in _COMMUNICATING


class _Surveyor(Reader):
    """Keeps every collective, and takes what it cannot read as unknown."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.skipped: dict[tuple[int, str], str] = {}
        self.known_trips: dict[str, int] = {}
        self._hide_unsupported_types()

    def _hide_unsupported_types(self) -> None:
        """As tokens they hold no array, and the tuples around them can still be read."""

        def hidden(array: re.Match[str]) -> str:
            is_readable = array[1] in DTYPES and not re.search(r"[^\d,\s]", array[2])
            return array[0] if is_readable else "token[]"

        for _, statement in self.module.statements():
            if _communicates(statement):
                with self._skipping(statement):
                    _ = statement.shape
            statement.shape_text = ARRAY.sub(hidden, statement.shape_text)

    @contextlib.contextmanager
    def _skipping(self, statement: Statement) -> Iterator[None]:
        try:
            with Blame(statement):
                yield
        except ArgumentError as error:
            if not statement.has_shape:  # so nothing can stand in for it
                raise
            # A loop or a call that cannot be read takes its collectives with it.
            if self._holds_collectives(statement):
                self.skipped.setdefault((statement.line, statement.name), str(error))

    def _holds_collectives(self, statement: Statement) -> bool:
        callees = filter(None, map(self.module.blocks.get, statement.callees))
        inner = (x for callee in callees for x in callee.statements.values())
        return _communicates(statement) or any(map(self._holds_collectives, inner))

    def value_of(self, statement: Statement, block: Block, values: dict[str, Leaves]) -> Leaves:
        if statement.opcode == "while" and (
            known := _KNOWN_TRIPS.search(statement.attributes.get("backend_config", ""))
        ):
            self.known_trips[statement.name] = int(known[1])
        if (statement.line, statement.name) not in self.skipped:
            with self._skipping(statement):
                value = super().value_of(statement, block, values)
                if _communicates(statement):
                    given = {x for name in statement.operands for x in values[name]}
                    made = ancestors(value, stop=given.__contains__)
                    self.effects += [x for x in made if x.opcode in COLLECTIVES and x not in given]
                return value
        return [Instruction("unknown", **leaf._asdict()) for leaf in statement.shape.leaves]


def distinct_collectives(text: str, ranks: int | None = None) -> Survey:
    """`ranks` stands in for a count that the text leaves open."""
    module = read_module(text, ranks=ranks)
    surveyor, survey = _Surveyor(module), Survey(module.ranks)
    found: dict[str, DumpedCollective] = {}

    def visit(computation: Computation, times: int) -> None:
        calls = calls_in(computation)
        for x in computation.effects:
            if x.opcode == "send" or (x in calls and calls[x][0] is x):
                for call in _calls_to_time(calls.get(x, [x]), module.ranks):
                    found.setdefault(repr(call), DumpedCollective(x.name, *call)).count += times
            trips = None
            if x.opcode == "while":
                trips = surveyor.known_trips.get(x.name) or trip_count(x)
            if trips is None and regions(x) and x.name not in survey.uncounted:
                survey.uncounted.append(x.name)
            for number, region in enumerate(regions(x)):
                # A loop's condition runs once more than its body.
                visit(region, times if trips is None else times * (trips + (number == 0)))

    entry = surveyor.computation(module.entry)
    visit(simplify_program(entry, Ranks(module.ranks, module.counts[0])), 1)
    survey.collectives = [x for x in found.values() if x.count]
    survey.skipped = list(surveyor.skipped.values())
    return survey


def _calls_to_time(together: Sequence[Instruction], ranks: int) -> Iterator[tuple[Any, ...]]:
    """A send is timed as a permute, and the arrays of a tuple as one of each type."""
    x = together[0]
    method = "permute" if x.opcode == "send" else method_of(x)
    inputs = sorted((member.operands[0].type for member in together), key=lambda t: t.dtype.name)
    for dtype, alike in groupby(inputs, lambda t: t.dtype):
        arrays, options = list(alike), options_of(x)
        if len(arrays) > 1:
            arrays = [ArrayType(dtype, (sum(array.size for array in arrays),))]
            options |= {"axis": 0} if "axis" in options else {}
        yield method, arrays[0].shape, dtype, groups_of(x, ranks), options
