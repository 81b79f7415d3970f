"""A checked call, and the interface of the specs that say what each kind of call means."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from collectives_runtime.arguments import as_int, as_position
from collectives_runtime.errors import ArgumentError

from .numerics import check_reducible
from .routes import Routing, View, axis_first

Shape = tuple[int, ...]


class ArrayInfo(NamedTuple):
    """What ranks must agree on about an array."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


_NOTHING = ArrayInfo((0,), np.dtype("uint8"))
#: Arrays of a list in a description.
_MOST_SHOWN = 8


def fingerprint_of(description: str) -> int:
    """32 bits that ranks exchange in place of the description of a call."""
    return zlib.crc32(description.encode())


class Link(NamedTuple):
    """One direction between this rank and another position."""

    peer: int
    is_send: bool


@dataclass(frozen=True)
class Call:
    """Its fingerprint is equal on all ranks that take part, or they have a mismatch."""

    spec: "OpSpec"
    #: One rank's inputs, unless the spec says otherwise.
    operands: tuple[ArrayInfo, ...]
    group_size: int
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    algorithm: str = "auto"
    #: In a call that takes and returns lists, the call on each array.
    items: "tuple[Call, ...] | None" = None
    #: In a step of another call, that one's fingerprint.
    step_of: int | None = None

    @property
    def operand(self) -> ArrayInfo:
        """The first. A call without arrays moves no bytes."""
        return self.operands[0] if self.operands else _NOTHING

    @property
    def is_plural(self) -> bool:
        """Whether its inputs are given as a sequence, and so are its results."""
        return self.items is not None or self.spec.has_several_results

    @cached_property
    def fingerprint(self) -> int:
        return fingerprint_of(self.spec.signature(self)) if self.step_of is None else self.step_of

    @property
    def links(self) -> tuple[Link, ...] | None:
        """None where the whole group takes part."""
        return self.spec.links(self)

    def inputs(self, position: int) -> tuple[ArrayInfo, ...]:
        if self.items is None:
            return self.spec.inputs(self, position)
        return tuple(info for item in self.items for info in item.inputs(position))

    def results(self, position: int) -> tuple[ArrayInfo, ...]:
        if self.items is not None:
            return tuple(info for item in self.items for info in item.results(position))
        return self.spec.results(self, position)

    def result(self, position: int) -> ArrayInfo | None:
        """The only one, or None at a position that gets none."""
        return next(iter(self.results(position)), None)

    def step(self, x: ArrayInfo | None, result: ArrayInfo | None) -> "Call":
        """A part of this call that only moves data, as a back end sees it."""
        spec = _Step(self.spec.name, x, result)
        return Call(spec, (x or result or _NOTHING,), self.group_size, step_of=self.fingerprint)

    def __str__(self) -> str:
        return self.spec.describe(self, _MOST_SHOWN)


class OpSpec(ABC):
    """What one kind of call means. Nothing else in the runtime knows a call by its name."""

    name: str
    #: With their defaults, in the order in which they are shown.
    options: ClassVar[Mapping[str, Any]] = {}
    #: The option that names the input's axis which is cut into a piece for each rank.
    splits: ClassVar[str | None] = None
    #: The option that names the result's axis which holds a piece from each rank.
    joins: ClassVar[str | None] = None
    #: Whether a rank's whole input may go to every other, so that traffic grows with the group.
    fans_out: ClassVar[bool] = False
    #: Whether there is one total of whole inputs, so that each rank can reduce a slice of it.
    has_one_total: ClassVar[bool] = False
    #: Whether it may also be called on a list of arrays. Its options must then be `op`, `root` or
    #: `axis`, so that small arrays can travel as one.
    takes_lists: ClassVar[bool] = False
    #: Whether it gives a tuple of results.
    has_several_results: ClassVar[bool] = False
    #: Whether it has counts, which may change on every call, so that no plan may depend on them.
    is_uneven: ClassVar[bool] = False
    #: Whether it is such a call, and takes tokens to their experts or back.
    routes_tokens: ClassVar[bool] = False
    #: Whether the caller must give `out`.
    needs_out: ClassVar[bool] = False

    @property
    def reduces(self) -> bool:
        return "op" in self.options

    def check(self, call: Call) -> dict[str, Any]:
        """Raise ArgumentError, or return the options in one canonical spelling."""
        options, (shape, dtype) = dict(call.options), call.operand
        for name, value in call.options.items():
            if name == "op":
                check_reducible(dtype, value)
                options[name] = str(value)
            elif name.endswith("axis"):
                options[name] = check_axis(value, name, shape)
            elif name in ("root", "peer"):
                options[name] = as_position(value, name, call.group_size)
        if self.splits:
            _check_divides(shape, options[self.splits], call.group_size)
        return options

    def inputs(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        """Empty at a position that gives none."""
        return call.operands

    def results(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        shapes = self.result_shapes(call, position)
        return tuple(ArrayInfo(shape, call.operand.dtype) for shape in shapes)

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        """Empty at a position that gets no result."""
        shape = list(call.operand.shape)
        if self.splits:
            shape[call.options[self.splits]] //= call.group_size
        if self.joins:
            shape[call.options[self.joins]] *= call.group_size
        return (tuple(shape),)

    @abstractmethod
    def routing(self, call: Call, position: int) -> Routing:
        """What travels, between arrays in the order of `flat_views`."""

    def flat_views(self, call: Call, position: int) -> tuple[View | None, View | None]:
        """Of the input and of the result, such that each piece is one run of elements."""

        def by_pieces(option: str | None, *shapes: Shape) -> View | None:
            if not (option and shapes):
                return None
            return axis_first(shapes[0], call.options[option], call.group_size)

        results = self.result_shapes(call, position)
        return by_pieces(self.splits, call.operand.shape), by_pieces(self.joins, *results)

    def links(self, call: Call) -> tuple[Link, ...] | None:
        """With the few ranks that take part. None where the whole group does."""
        return None

    def operand_name(self, call: Call, side: str, index: int) -> str:
        """In a message. `side` is "x" or "out"."""
        return side if call.items is None else f"{side}[{index}]"

    def describe(self, call: Call, most_arrays: int | None = None) -> str:
        arrays = list(map(str, call.operands))
        if call.items is not None:
            arrays = [abridged(arrays[: len(call.items)], most_arrays)]
        return self.spell(call, arrays, call.options)

    def spell(self, call: Call, arrays: Sequence[str], options: Mapping[str, Any]) -> str:
        words = [*arrays, *(f"{name}={value!r}" for name, value in options.items())]
        if call.algorithm != "auto":
            words.append(f"algorithm={call.algorithm!r}")
        return f"{self.name}({', '.join(words)})"

    def signature(self, call: Call) -> str:
        """What the ranks that take part compare."""
        return self.describe(call)


@dataclass(frozen=True)
class _Step(OpSpec):
    name: str
    x: ArrayInfo | None
    result: ArrayInfo | None

    def inputs(self, call: Call, position: int) -> tuple[ArrayInfo, ...]:
        return (self.x,) if self.x else ()

    def result_shapes(self, call: Call, position: int) -> tuple[Shape, ...]:
        return (self.result.shape,) if self.result else ()

    def routing(self, call: Call, position: int) -> Routing:
        raise AssertionError("whoever makes a step gives its routing")


def abridged(words: Sequence[str], most: int | None) -> str:
    """As a list. The digest tells apart two that differ only in what is left out."""
    if most is not None and len(words) > most:
        digest = fingerprint_of(" ".join(words))
        words = [*words[:most], f"and {len(words) - most} more, digest {digest:08x}"]
    return f"[{', '.join(words)}]"


def check_axis(value: Any, name: str, shape: Shape) -> int:
    axis = as_int(value, name)
    if not -len(shape) <= axis < len(shape):
        way_out = f"use 0 to {len(shape) - 1}" if shape else "reshape the array to (1,)"
        raise ArgumentError(f"{name} {axis} is out of range for shape {shape}; {way_out}")
    return axis % len(shape)


def _check_divides(shape: Shape, axis: int, group_size: int) -> None:
    if shape[axis] % group_size:
        raise ArgumentError(
            f"axis {axis} of shape {shape} does not split evenly over {group_size} ranks; "
            f"pad it from {shape[axis]} to {shape[axis] + -shape[axis] % group_size}"
        )
