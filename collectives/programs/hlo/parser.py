"""The grammar of HLO text, with the shorthand that XLA's parser takes.

Nested operands and inline computations get names here, so that readers see only the long form.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator

from collectives.programs.hlo.scanner import Scanner
from collectives.programs.hlo.syntax import (
    ANY_RANKS,
    ARRAY,
    CALLEE_KEYS,
    COMMENT,
    HOW_TO_PRINT,
    MAX_INSTRUCTIONS,
    MAX_NESTING,
    MAX_RANKS,
    NAME,
    STRING,
    Block,
    HloError,
    Module,
    Statement,
    check_length,
    error_at,
    too_many_instructions,
)
from collectives_runtime.errors import ArgumentError

_NAMED = rf"%?({NAME.pattern}):?"
_MODULE = re.compile(r"HloModule\s++%?([^\s,:]++):?")
_TABLE_ROW = rf"\s*+\d++\s*+(?:{STRING}|\{{[^{{}}]*+\}})"
_TABLES = re.compile(
    rf"(?:\s*+(?:FileNames|FunctionNames|FileLocations|StackFrames)\b(?:{_TABLE_ROW})*+)*+"
)
_COMPUTATION = re.compile(rf"(ENTRY\s++)?{_NAMED}")
_INSTRUCTION = re.compile(rf"(ROOT\s++)?{_NAMED}\s*+=")
_LONE_INSTRUCTION = re.compile(rf"{_INSTRUCTION.pattern}|(?={ARRAY.pattern}\s*+[a-z])")
_START = re.compile(
    rf"(?:\s++|{COMMENT})*+"
    rf"(?:HloModule\s|ENTRY\s|FileNames\s|ROOT\s|{_NAMED}\s*+[=({{\[/])"
)
_INSTRUCTION_LINE = re.compile(r"\n[ \t]*+(?:ROOT )?%?[\w.\-]++ = ")
_OPCODE = re.compile(r"([a-z][\w\-]*+)\s*+(?=\()")
_ONLY_NAMES = re.compile(rf"\((?:\s*+%?{NAME.pattern}\s*+(?:,|(?=\))))*+\s*+\)")
_OPERAND = re.compile(rf"{_NAMED}\s*+(?=[,)])")
_REFERENCE = re.compile(_NAMED)
_ATTRIBUTE = re.compile(r",\s*+([\w\-]++)\s*+=")
_WORD = re.compile(rf"{STRING}|[^\s,(){{}}\[\]\"']++")
# What goes on with a value, besides a bracket: as in [2,2]<=[2,2]T(1,0), and literal=f32[] 1.
_SCALAR = r"(?:-?(?:\d[\w.+\-]*+|inf|nan)|true|false)(?![\w.\-:]|\s*+[=({])"
_CONNECTIVE = re.compile(rf"<=|T(?=\s*+\()|{_SCALAR}")
_STABLEHLO = re.compile(r"\b(?:stablehlo|mhlo|func)\.[a-z]|^module\s++[@{a]", re.MULTILINE)


def parse_module(text: str) -> Module:
    if not isinstance(text, str):
        raise ArgumentError(f"HLO must be text, not {type(text).__name__}; pass {HOW_TO_PRINT}")
    check_length(len(text))
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    if not _START.match(text):
        raise _not_hlo(text)
    # Inlining only adds to these, and counting them is far quicker than reading them.
    written = _INSTRUCTION_LINE.finditer(text)
    if excess := next(itertools.islice(written, MAX_INSTRUCTIONS, None), None):
        raise too_many_instructions(text.count("\n", 0, excess.end()) + 1)
    try:
        return _Parser(text).module()
    except HloError:
        if "HloModule" not in text and _STABLEHLO.search(text):  # which may start as HLO does
            raise _not_hlo(text) from None
        raise


def _not_hlo(text: str) -> HloError:
    start = text.lstrip()[:40].partition("\n")[0]
    way_out = f"pass the text that {HOW_TO_PRINT} gives"
    if "\0" in start:
        return error_at(1, f"this is UTF-16 or binary data; {way_out}, saved as UTF-8")
    if found := _STABLEHLO.search(text):
        line = text.count("\n", 0, found.start()) + 1
        return error_at(line, f"this is StableHLO, not HLO; {way_out}")
    cause = f"this starts with {start!r}" if start else "this is empty"
    return error_at(
        1, f"HLO text starts with 'HloModule NAME' or a computation, but {cause}; {way_out}"
    )


def _count(attributes: dict[str, str], key: str, line: int) -> int | None:
    if (value := attributes.get(key)) is None:
        return None
    if not re.fullmatch("[0-9]{1,9}", value) or not 0 < int(value) <= MAX_RANKS:
        raise error_at(line, f"{key}={value[:20]} must be a whole number from 1 to {MAX_RANKS:,}")
    return int(value)


def _takes(block: Block, entry_layout: str) -> bool:
    """Whether the block's parameters hold the arrays that the header lists."""

    def arrays(text: str) -> list[tuple[str, str]]:
        return sorted((name, "".join(dims.split())) for name, dims, _ in ARRAY.findall(text))

    shapes = (s.shape_text for s in block.statements.values() if s.opcode == "parameter")
    return arrays(" ".join(shapes)) == arrays(entry_layout.partition("->")[0])


class _Parser(Scanner):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._blocks: dict[str, Block] = {}
        self._depth = self._statements = 0
        #: Outside any computation, an operand that has a shape and no definition is a parameter.
        self._implied_parameters: Iterator[int] | None = None

    def module(self) -> Module:
        line, header = self.line(), self.accept(_MODULE)
        attributes = self._attributes() if header else {}
        counts = [_count(attributes, key, line) for key in ("replica_count", "num_partitions")]
        if not header and _LONE_INSTRUCTION.match(self.text, self.position):
            entry = self._lone_instructions()
        else:
            entry = self._computations(attributes.get("entry_computation_layout"))
        any_ranks = ANY_RANKS in attributes.get("frontend_attributes", "")
        name = header[1] if header else entry.name
        return Module(name, line, any_ranks, self._blocks, entry, *counts)

    def _computations(self, entry_layout: str | None) -> Block:
        """Returns the entry, which is the last of them if none is marked."""
        entry = last = None
        self.accept(_TABLES)
        while last is None or not self.at_end():
            line = self.line()
            is_entry, name = self.take(_COMPUTATION, "a computation").groups()
            if name in self._blocks:
                raise error_at(line, f"two computations are called %{name}")
            if is_entry and entry:
                raise error_at(line, f"%{entry.name} and %{name} are both the ENTRY; keep one")
            if self.at("("):
                self.bracketed()
                self.require("->", "'->' and a result shape")
                self._shape()
            last = self._block(name)
            entry = last if is_entry else entry
            self._attributes()
            self.accept(_TABLES)
        if not entry and entry_layout and not _takes(last, entry_layout):
            raise self.cut_off("the ENTRY computation")
        return entry or last

    def _lone_instructions(self) -> Block:
        block = self._blocks["main"] = Block("main")
        self._implied_parameters = itertools.count()
        while not self.at_end():
            line, (is_root, name, *_) = self.line(), self.take(_LONE_INSTRUCTION, "a name").groups()
            self._instruction(block, name, line, is_root=bool(is_root))
        block.root = block.root or next(reversed(block.statements))
        return block

    def _block(self, name: str) -> Block:
        self.require("{", f"the '{{' that opens %{name}")
        block = self._blocks[name] = Block(name)
        while not (block.statements and self.skip("}")):
            line = self.line()
            named = self.take(_INSTRUCTION, f"an instruction or the end of %{name}")
            self._instruction(block, named[2], line, is_root=bool(named[1]))
        block.root = block.root or next(reversed(block.statements))
        return block

    def _instruction(self, block: Block, name: str | None, line: int, *, is_root: bool) -> None:
        statement = self._operation(block, name, self._shape(), line)
        statement.attributes = self._attributes()
        if is_root and block.root:
            raise error_at(line, f"%{block.root} and %{name} are both the ROOT; keep one")
        block.root = statement.name if is_root else block.root

    def _operation(self, block: Block, name: str | None, shape: str, line: int) -> Statement:
        opcode = self.take(_OPCODE, "an opcode and its operands")[1]
        if opcode in ("constant", "parameter"):
            literal, operands = self.bracketed()[1:-1], []
        else:
            literal, operands = "", self._operands(block)
        name = name or f"{opcode}.anon.{self._statements}"
        return self._define(block, Statement(name, shape, opcode, operands, literal, {}, line))

    def _define(self, block: Block, statement: Statement) -> Statement:
        if statement.name in block.statements:
            cause = f"%{statement.name} is defined twice in %{block.name}; rename one"
            raise error_at(statement.line, cause)
        self._statements += 1
        if self._statements > MAX_INSTRUCTIONS:
            raise too_many_instructions(statement.line)
        block.statements[statement.name] = statement
        return statement

    def _shape(self) -> str:
        """Empty if it is left out."""
        if self.at("("):
            return self.bracketed()
        return match[0] if (match := self.accept(ARRAY)) else ""

    def _operands(self, block: Block) -> list[str]:
        if usual := self.accept(_ONLY_NAMES):
            return NAME.findall(usual[0])
        with self._nested():
            return [self._operand(block) for _ in self._items("(", ")")]

    def _operand(self, block: Block) -> str:
        line, shape = self.line(), self._shape()
        if not (named := self.accept(_OPERAND)):
            return self._operation(block, None, shape, line).name
        if self._implied_parameters and shape and named[1] not in block.statements:
            number = str(next(self._implied_parameters))
            self._define(block, Statement(named[1], shape, "parameter", [], number, {}, line))
        return named[1]

    def _attributes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        while match := self.accept(_ATTRIBUTE):
            key = match[1]
            if key in found:
                raise error_at(self.line(), f"{key}= is given twice; keep one")
            if key == "branch_computations":
                found[key] = ",".join(self._callee() for _ in self._items("{", "}"))
            else:
                found[key] = self._callee() if key in CALLEE_KEYS else self._value(key)
        if "device_ids" in found and "replica_groups" in found:  # one value, despite its comma
            found["replica_groups"] += f", device_ids={found.pop('device_ids')}"
        return found

    def _callee(self) -> str:
        if not self.at("{"):
            return self.take(_REFERENCE, "a computation or its name")[1]
        with self._nested():
            return self._block(f"inline.anon.{len(self._blocks)}").name

    def _value(self, key: str) -> str:
        start = self.position
        if not self.at(("(", "{", "[")):
            self.take(_WORD, f"the value of {key}=")
        while self.bracketed() if self.at(("(", "{", "[")) else self.accept(_CONNECTIVE):
            pass
        return self.text[start : self.position].rstrip()

    def _items(self, opener: str, closer: str) -> Iterator[None]:
        """Stops at each item of a list, for the caller to take. A comma may follow the last."""
        self.require(opener, repr(opener))
        while not self.skip(closer):
            yield
            if not self.at(closer):
                self.require(",", f"',' or {closer!r}")

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.too_deep()
        yield
        self._depth -= 1
