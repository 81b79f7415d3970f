"""Runs a Python function on stand-ins, and records what it does."""

import contextvars
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collectives.programs.array_type import S32, ArrayType
from collectives.programs.hlo.syntax import MAX_NESTING
from collectives.programs.ir import (
    COLLECTIVES,
    Computation,
    Instruction,
    ancestors,
    copy_missing,
    elements,
    parameter,
)
from collectives.programs.program import Program, on_ranks
from collectives.programs.tracing.traced import Traced, instruction_of, program_dtype
from collectives_runtime.arguments import as_int, as_shape
from collectives_runtime.errors import ArgumentError
from collectives_runtime.memory.foreign import borrow, is_tensor
from collectives_runtime.ops.replica_groups import check_ids


@dataclass
class Trace:
    ranks: int | None
    loop_depth: int = 0
    _numbers: itertools.count = field(default_factory=itertools.count)

    def name(self, opcode: str) -> str:
        return f"{opcode}.{next(self._numbers)}"


_current = contextvars.ContextVar[Trace]("trace")


def current_trace(operation: str) -> Trace:
    if (found := _current.get(None)) is None:
        raise ArgumentError(
            f"cc.ops.{operation} works only in a function that cc.trace is running; "
            "on real arrays, use the group's methods"
        )
    return found


def trace(fn: Callable[..., Any], *examples: Any, ranks: int | None = None) -> Program:
    """The program that `fn` describes with `cc.ops` and Python's operators.

    Only the shapes and types of `examples` count; they are those of one rank's arguments.
    Without `ranks`, the groups and pairs that `fn` names decide the number of ranks; if it names
    none, the program runs on any number.

    >>> import collectives as cc
    >>> program = cc.trace(lambda x: cc.ops.all_reduce(x * 2), np.float32([0]))
    >>> cc.simulate(lambda g: g.compile(program)(np.float32([g.rank]))[0].item(), 3)
    [6.0, 6.0, 6.0]
    """
    ranks = None if ranks is None else as_int(ranks, "ranks", minimum=1)
    parameters = [parameter(_type_of(x), f"arg{number}") for number, x in enumerate(examples)]
    token = _current.set(Trace(ranks))
    try:
        returned = fn(*map(Traced, parameters))
    finally:
        _current.reset(token)
    results = _as_list(returned, "the traced function's result")
    entry = Computation(parameters, map(instruction_of, results))
    _refuse_leaks(entry)
    program = Program(entry, None, name=getattr(fn, "__name__", "traced").strip("<>"))
    ranks = _checked_ranks(entry, ranks)
    return on_ranks(program, ranks) if ranks else program


def _type_of(example: Any) -> ArrayType:
    if is_tensor(example):
        example = borrow(example, "an example")
    elif not hasattr(example, "dtype"):
        example = np.asarray(example)
    return ArrayType(program_dtype(example.dtype), as_shape(example.shape))


def _as_list(given: Any, what: str) -> list[Any]:
    items = list(given) if isinstance(given, tuple | list) else [given]
    for item in items:
        if item is None or isinstance(item, tuple | list | dict):
            found = "None" if item is None else f"a {type(item).__name__}"
            raise ArgumentError(f"{what} holds {found}; use an array or a flat tuple of arrays")
    return items


def _refuse_leaks(computation: Computation) -> None:
    if sum(x.opcode == "parameter" for x in computation.instructions) > len(computation.parameters):
        raise ArgumentError(
            "a value from another trace, or from inside a loop's body, was used outside it; "
            "pass it as an argument, or return it from the body"
        )


def _checked_ranks(entry: Computation, ranks: int | None) -> int | None:
    collectives = [x for x in entry.walk() if x.opcode in COLLECTIVES]
    lists = {x: x.attributes.get("groups") or x.attributes.get("pairs", ()) for x in collectives}
    ranks = ranks or max((max(ids) + 1 for listed in lists.values() for ids in listed), default=0)
    for x, listed in lists.items():
        check_ids(listed, ranks, "ranks")
        if listed and x.opcode.startswith(("all", "reduce")) and sum(map(len, listed)) != ranks:
            raise ArgumentError(f"the groups {listed} of %{x.name} must list all {ranks} ranks")
    return ranks or None


def fori_loop(lower: Any, upper: Any, body: Callable[[Traced, Any], Any], init: Any) -> Any:
    """`state = init; for i in range(lower, upper): state = body(i, state)`, traced once.

    The state is an array or a tuple of arrays, and keeps its types. The bounds may be traced.
    """
    context = current_trace("fori_loop")
    if context.loop_depth >= MAX_NESTING:
        raise ArgumentError(f"loops nest deeper than {MAX_NESTING} levels; flatten the program")
    bounds = [instruction_of(bound) for bound in (lower, upper)]
    if any(bound.shape or bound.dtype.kind not in "iu" for bound in bounds):
        raise ArgumentError(f"fori_loop: the bounds {lower!r} and {upper!r} must be integers")
    initial = [instruction_of(lower, S32), instruction_of(upper, S32)]
    initial += map(instruction_of, _as_list(init, "fori_loop's init"))
    counter, limit, *state = parameters = [parameter(x.type, "i") for x in initial[:2]] + [
        parameter(x.type, "state") for x in initial[2:]
    ]

    def packed(values: Sequence[Instruction]) -> Any:
        return tuple(map(Traced, values)) if isinstance(init, tuple | list) else Traced(values[0])

    context.loop_depth += 1
    try:
        returned = _as_list(body(Traced(counter), packed(state)), "the result of fori_loop's body")
    finally:
        context.loop_depth -= 1
    following = list(map(instruction_of, returned))
    if [x.type for x in following] != [x.type for x in state]:
        was, became = (", ".join(str(x.type) for x in side) for side in (state, following))
        raise ArgumentError(f"fori_loop: the body turns ({was}) into ({became}); keep the types")
    results = [(Traced(counter) + 1).instruction, limit, *following]
    step, captured = _close_over(parameters, results)
    tested = [x.copied({}) for x in step.parameters]
    condition = Computation(tested, [Instruction("compare", tested[:2], direction="LT")])
    loop = Instruction(
        "while", initial + captured, context.name("while"), regions=(condition, step)
    )
    return packed(elements(loop)[2 : len(initial)])


def _close_over(
    parameters: list[Instruction], results: list[Instruction]
) -> tuple[Computation, list[Instruction]]:
    """A loop body in which values from outside are further parameters, passed on unchanged."""

    def is_outside(x: Instruction) -> bool:
        return x.serial < parameters[0].serial

    used = ancestors(parameters + results, stop=is_outside)
    captured = list(filter(is_outside, used))
    new = {x: parameter(x.type, x.name) for x in parameters + captured}
    copy_missing(used, new)
    body = Computation(
        (new[x] for x in parameters + captured), (new[x] for x in results + captured)
    )
    _refuse_leaks(body)
    return body, captured
