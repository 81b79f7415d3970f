"""The typed IR: immutable instructions in a graph, checked as they are made.

Opcodes are HLO's. There are no layouts, tuples or calls: the reader resolves those. Control
flow and some ops that passes make have several results, which "get-tuple-element" picks out.
shape_rules.py gives each opcode's operands and attributes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from collectives.programs.array_type import ArrayType
from collectives.programs.shape_rules import infer_types

COLLECTIVES = frozenset(
    {
        "all-reduce",
        "all-reduce-fusion",
        "reduce-scatter",
        "all-gather",
        "all-to-all",
        "ragged-all-to-all",
        "collective-permute",
        "collective-broadcast",
        "piecewise-transfer",
    }
)
TRANSFERS = frozenset({"send", "recv", "recv-done"})
CONTROL_FLOW = frozenset({"while", "conditional"})
#: Peers may wait in these, so they keep their order.
ORDERED = COLLECTIVES | TRANSFERS | CONTROL_FLOW
IDS = frozenset({"partition-id", "replica-id"})

_serials = itertools.count()


class Instruction:
    """One operation. Instructions compare by identity, and run in the order they were made."""

    __slots__ = ("attributes", "name", "opcode", "operands", "serial", "types")

    def __init__(
        self, opcode: str, operands: Iterable[Instruction] = (), name: str = "", **attributes: Any
    ) -> None:
        self.opcode = opcode
        self.operands = tuple(operands)
        self.attributes: Mapping[str, Any] = attributes
        self.name = name or opcode
        given = [t for x in self.operands for t in x.types]
        self.types: tuple[ArrayType, ...] = infer_types(opcode, given, attributes)
        self.serial = next(_serials)

    @property
    def type(self) -> ArrayType:
        return self.types[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.types[0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.types[0].dtype

    def changed(self, operands: Iterable[Instruction], **attributes: Any) -> Instruction:
        """The same operation with other operands or attributes."""
        return Instruction(self.opcode, operands, self.name, **{**self.attributes, **attributes})

    def copied(self, replacements: Mapping[Instruction, Instruction]) -> Instruction:
        """A copy that reads the operands' replacements, which have the same types."""
        copy = object.__new__(Instruction)
        copy.opcode, copy.attributes = self.opcode, self.attributes
        copy.name, copy.types = self.name, self.types
        copy.operands = tuple([replacements[x] for x in self.operands])
        copy.serial = next(_serials)
        return copy

    def __repr__(self) -> str:
        operands = ", ".join(f"%{x.name}" for x in self.operands)
        return f"%{self.name} = {', '.join(map(str, self.types))} {self.opcode}({operands})"


def parameter(array_type: ArrayType, name: str = "") -> Instruction:
    return Instruction("parameter", (), name, dtype=array_type.dtype, shape=array_type.shape)


def constant(value: Any, dtype: np.dtype | None = None) -> Instruction:
    return Instruction("constant", value=np.array(value, dtype, order="C"))


def reshape(x: Instruction, shape: Sequence[int]) -> Instruction:
    return x if x.shape == tuple(shape) else Instruction("reshape", [x], shape=tuple(shape))


def cast(x: Instruction, dtype: np.dtype, name: str = "") -> Instruction:
    return x if x.dtype == dtype else Instruction("convert", [x], name, dtype=dtype)


def transpose(x: Instruction, order: Sequence[int]) -> Instruction:
    if list(order) == list(range(len(x.shape))):
        return x
    return Instruction("transpose", [x], dimensions=tuple(order))


def cut(x: Instruction, dimension: int, start: int, stop: int, step: int = 1) -> Instruction:
    """A static slice along one dimension."""
    ranges = list(map(range, x.shape))
    ranges[dimension] = range(start, stop, step)
    return Instruction("slice", [x], ranges=tuple(ranges))


def fill(scalar: Instruction, shape: Sequence[int]) -> Instruction:
    """An array of `shape` that holds `scalar` everywhere."""
    if scalar.shape == tuple(shape):
        return scalar
    return Instruction("broadcast", [scalar], shape=tuple(shape), dimensions=())


def elements(several: Instruction) -> list[Instruction]:
    """Each result of an op that has several."""
    return [
        Instruction("get-tuple-element", [several], several.name, index=index)
        for index in range(len(several.types))
    ]


def ancestors(
    roots: Iterable[Instruction], *, stop: Callable[[Instruction], bool] | None = None
) -> list[Instruction]:
    """The roots and all that they read, in running order; nothing is sought behind a `stop`."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        instruction = pending.pop()
        if stop is None or not stop(instruction):
            for operand in instruction.operands:
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)
    return sorted(seen, key=lambda instruction: instruction.serial)


def copy_missing(instructions: Iterable[Instruction], new: dict[Instruction, Instruction]) -> None:
    """Give each instruction that has no stand-in in `new` a copy, which reads the stand-ins."""
    for x in instructions:
        if x not in new:
            new[x] = x.copied(new)


class Computation:
    """A function from parameters to results.

    Its `effects` run although no result may need them: sends, recvs, and the loops and branches
    that hold some. Nothing else is part of it unless it is needed.
    """

    def __init__(
        self,
        parameters: Iterable[Instruction],
        results: Iterable[Instruction],
        effects: Iterable[Instruction] = (),
    ) -> None:
        self.parameters = tuple(parameters)
        self.results = tuple(results)
        self.effects = tuple(effects)
        self.instructions = ancestors(self.parameters + self.results + self.effects)

    @property
    def parameter_types(self) -> tuple[ArrayType, ...]:
        return tuple(x.type for x in self.parameters)

    @property
    def result_types(self) -> tuple[ArrayType, ...]:
        return tuple(x.type for x in self.results)

    @cached_property
    def users(self) -> dict[Instruction, list[Instruction]]:
        """Who reads each instruction, once per read. Being a result is not a read."""
        users: dict[Instruction, list[Instruction]] = {x: [] for x in self.instructions}
        for instruction in self.instructions:
            for operand in instruction.operands:
                users[operand].append(instruction)
        return users

    @cached_property
    def _result_set(self) -> frozenset[Instruction]:
        return frozenset(self.results)

    def sole_user(self, instruction: Instruction) -> Instruction | None:
        """The instruction's one reader, if nothing else needs its value."""
        users = self.users[instruction]
        return users[0] if len(users) == 1 and instruction not in self._result_set else None

    def inline(self, arguments: Sequence[Instruction]) -> list[Instruction]:
        """The results of a copy that reads `arguments`, of a computation with no effects."""
        copies = self.copies(arguments)
        return [copies[x] for x in self.results]

    def copies(self, arguments: Sequence[Instruction]) -> dict[Instruction, Instruction]:
        """Each instruction's copy, where the parameters are `arguments`."""
        copies = dict(zip(self.parameters, arguments, strict=True))
        copy_missing(self.instructions, copies)
        return copies

    def replaced(self, new: Mapping[Instruction, Instruction]) -> Computation:
        """The computation that these stand-ins for its instructions make up."""
        roots = self.parameters, self.results, self.effects
        return Computation(*([new[x] for x in part] for part in roots))

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, including those of loops and branches."""
        for instruction in self.instructions:
            yield instruction
            for region in regions(instruction):
                yield from region.walk()


def regions(instruction: Instruction) -> tuple[Computation, ...]:
    """A loop's (condition, body), or a conditional's branches."""
    return instruction.attributes["regions"] if instruction.opcode in CONTROL_FLOW else ()


Rule = Callable[[Instruction, Mapping[Instruction, Instruction]], Instruction | None]


def rewrite(computation: Computation, rule: Rule) -> Computation:
    """Copy a computation in order, letting `rule(old, new)` replace any instruction.

    `new` maps each instruction so far, `old` included, to its stand-in in the copy. The rule
    returns a replacement built on those stand-ins, or None to keep `new[old]`.
    """
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions:
        new[old] = old.copied(new)
        if old.opcode != "parameter" and (replacement := rule(old, new)) is not None:
            assert replacement.types == old.types, f"{old} was rewritten as {replacement}"
            new[old] = replacement
    return computation.replaced(new)


def everywhere(
    computation: Computation, transform: Callable[[Computation], Computation]
) -> Computation:
    """Apply `transform` to every loop and branch, innermost first, then to the computation."""

    def descend(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        inner = tuple(everywhere(region, transform) for region in regions(old))
        return old.changed(new[old].operands, regions=inner) if inner else None

    if any(x.opcode in CONTROL_FLOW for x in computation.instructions):
        computation = rewrite(computation, descend)
    return transform(computation)
