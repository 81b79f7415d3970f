"""HLO as it is written: shapes, statements and computations, and the limits on them."""

from __future__ import annotations

import difflib
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from collectives.programs.array_type import DTYPES, ArrayType
from collectives_runtime.errors import ArgumentError

MAX_CHARACTERS = 1 << 30
MAX_INSTRUCTIONS = 2_000_000  # once calls are inlined
MAX_TUPLE_ARRAYS = 4_000_000  # once calls are inlined, and counted for each use of a tuple
MAX_NESTING = 64  # of calls and loops, and of brackets
MAX_RANKS = 1 << 20
MAX_DIMENSIONS, MAX_BYTES = 64, (1 << 63) - 1  # of an array, in NumPy
ANY_RANKS = 'ranks="any"'  # marks a traced program that runs on any number of ranks
HOW_TO_PRINT = "jax.jit(f).lower(*args).compile().as_text()"

CALLEE_KEYS = frozenset(
    {"calls", "to_apply", "condition", "body"}
    | {"branch_computations", "true_computation", "false_computation"}
)

STRING = r""""(?:[^"\\]++|\\[\s\S])*+"|'(?:[^'\\]++|\\[\s\S])*+'"""
COMMENT = r"//[^\n]*+|(?>/\*[\s\S]*?\*/)"
NAME = re.compile(r"[\w.\-]++")
#: The element type, the dimensions and the layout.
ARRAY = re.compile(r"\b([a-z]\w*+)\s*+\[([^\[\]]*+)\](?:\s*+\{([\d,\s]*+)(?::[^{}]*+)?\})?")
_PUNCTUATION = re.compile(r"[(){}\[\],]")


class HloError(ArgumentError):
    """Text that we cannot read. The message names the line."""


def error_at(line: int, cause: object) -> HloError:
    return HloError(f"HLO line {line}: {cause}")


@dataclass(frozen=True)
class Shape:
    """An array's type and layout, or a tuple of shapes. A token is an empty tuple."""

    leaves: tuple[ArrayType, ...]
    minor_to_major: tuple[int, ...] = ()
    elements: tuple[Shape, ...] = ()

    @staticmethod
    def of_tuple(elements: Sequence[Shape]) -> Shape:
        return Shape(tuple(leaf for x in elements for leaf in x.leaves), (), tuple(elements))

    @functools.cached_property
    def leaf_offsets(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(len(element.leaves) for element in self.elements))


@dataclass(slots=True)
class Statement:
    """One instruction, as written."""

    name: str
    shape_text: str  # empty if it is left out
    opcode: str
    operands: list[str]
    literal: str  # a constant's values, or a parameter's number
    attributes: dict[str, str]
    line: int
    inferred_shape: Shape | None = None

    @property
    def has_shape(self) -> bool:
        return bool(self.shape_text or self.inferred_shape)

    @property
    def shape(self) -> Shape:
        if self.shape_text:
            return parse_shape(self.shape_text)
        if self.inferred_shape is None:
            raise ArgumentError(
                f"the shape of %{self.name} cannot be inferred; write it before {self.opcode}"
            )
        return self.inferred_shape

    @property
    def callees(self) -> list[str]:
        return [name for key in self.attributes if key in CALLEE_KEYS for name in self.names(key)]

    def attribute(self, key: str) -> str:
        if key not in self.attributes:
            raise ArgumentError(f"{self.opcode} needs the attribute {key}=")
        return self.attributes[key]

    def optional(self, key: str) -> str | None:
        """A misspelt one would leave its default in force."""
        if key not in self.attributes:
            _check_no_near_miss(key, tuple(k for k, v in self.attributes.items() if v != "{}"))
        return self.attributes.get(key)

    def integers(self, key: str, default: str | None = None) -> tuple[int, ...]:
        text = self.attribute(key) if default is None else self.optional(key) or default
        return tuple(int(part) for part in text.strip("{}").split(",") if part.strip())

    def integer(self, key: str) -> int:
        return int(self.attribute(key).strip("{}"))

    def flag(self, key: str, *, default: bool = False) -> bool:
        if (text := self.optional(key)) not in (None, "true", "false"):
            raise ArgumentError(f"{key}= takes true or false, not {text}")
        return default if text is None else text == "true"

    def names(self, key: str) -> list[str]:
        return NAME.findall(self.attribute(key))


@functools.lru_cache(maxsize=256)
def _check_no_near_miss(key: str, given: tuple[str, ...]) -> None:
    if typed := difflib.get_close_matches(key, given, 1, cutoff=0.85):
        raise ArgumentError(f"it has {typed[0]}= and no {key}=; write that")


@dataclass(slots=True)
class Blame:
    """A context in which any failure to make sense of a statement is reported at its line."""

    statement: Statement

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        malformed = (ValueError, TypeError, LookupError, ArithmeticError)
        if not isinstance(error, malformed) or isinstance(error, HloError):
            return
        cause = str(error)
        if not isinstance(error, ArgumentError):
            cause = (
                f"this {self.statement.opcode} has malformed operands or attributes ({error}); "
                "pass XLA's own text"
            )
        raise error_at(self.statement.line, f"%{self.statement.name}: {cause}") from None


@dataclass
class Block:
    """One computation, as written."""

    name: str
    statements: dict[str, Statement] = field(default_factory=dict)
    root: str = ""


@dataclass
class Module:
    name: str
    line: int
    any_ranks: bool
    blocks: dict[str, Block]
    entry: Block
    #: None where the header gives no count.
    replicas: int | None = None
    partitions: int | None = None

    @property
    def counts(self) -> tuple[int, int]:
        """Of replicas and of partitions."""
        return self.replicas or 1, self.partitions or 1

    @property
    def ranks(self) -> int:
        return math.prod(self.counts)

    def statements(self) -> Iterator[tuple[Block, Statement]]:
        return ((block, s) for block in self.blocks.values() for s in block.statements.values())

    def block(self, name: str) -> Block:
        if name not in self.blocks:
            raise ArgumentError(f"no computation is called %{name}; is part of the text missing?")
        return self.blocks[name]


def split_at_commas(text: str) -> list[str]:
    """The parts between commas that no bracket encloses."""
    parts, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        depth += (mark[0] in "({[") - (mark[0] in ")}]")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()])
            start = mark.end()
    return [part for part in (*parts, text[start:]) if part.strip()]


@functools.lru_cache(maxsize=4096)
def parse_shape(text: str) -> Shape:
    text = " ".join(text.split())
    if text.startswith("("):
        return Shape.of_tuple(list(map(parse_shape, split_at_commas(text[1:-1]))))
    match = ARRAY.fullmatch(text)
    if not match:
        raise ArgumentError(f"{text[:60]!r} is not a shape, such as f32[2,3]")
    name, dimensions, layout = match.groups()
    if name == "token":
        return Shape(())
    if name not in DTYPES:
        raise ArgumentError(f"the element type {name} is not supported; use one of {list(DTYPES)}")
    if not re.fullmatch(r"( ?\d++ ?(,|$))*+ ?", dimensions):
        raise ArgumentError(f"{text} has no fixed size; compile the function for static shapes")
    shape = tuple(int(n) for n in dimensions.split(",") if n.strip())
    if len(shape) > MAX_DIMENSIONS:
        raise ArgumentError(f"an array has at most {MAX_DIMENSIONS} dimensions, not {len(shape)}")
    if math.prod(filter(None, shape)) * DTYPES[name].itemsize > MAX_BYTES:
        raise ArgumentError(f"{text[:60]} is larger than any array can be; correct the shape")
    row_major = tuple(reversed(range(len(shape))))
    order = tuple(map(int, re.findall(r"\d+", layout or ""))) or row_major
    if sorted(order) != sorted(row_major):
        raise ArgumentError(f"the layout of {text} does not list each dimension once")
    return Shape((ArrayType(DTYPES[name], shape),), order)


def check_length(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise ArgumentError(
            f"the HLO has {characters:,} characters, over the limit of {MAX_CHARACTERS:,}; "
            "pass large constants as arguments"
        )


def too_many_instructions(line: int) -> HloError:
    cause = f"inlined, the program has over {MAX_INSTRUCTIONS:,} instructions"
    return error_at(line, f"{cause}; use a loop, or split it")
