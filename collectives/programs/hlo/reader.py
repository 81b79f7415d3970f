"""HLO to IR: flattens tuples, inlines calls and fusions, and checks every declared type."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count

from collectives.programs.array_type import PRED, S32
from collectives.programs.hlo import collective_ops, combining_ops, indexing_ops, transfer_ops
from collectives.programs.hlo.async_ops import Started, result_index, with_flags
from collectives.programs.hlo.inferred_shapes import infer_shape
from collectives.programs.hlo.literals import parse_literals
from collectives.programs.hlo.local_ops import LOCAL_READERS, bitcast, read_pointwise
from collectives.programs.hlo.parser import parse_module
from collectives.programs.hlo.participants import with_counts
from collectives.programs.hlo.syntax import (
    HOW_TO_PRINT,
    MAX_INSTRUCTIONS,
    MAX_NESTING,
    MAX_TUPLE_ARRAYS,
    Blame,
    Block,
    Module,
    Shape,
    Statement,
    error_at,
    split_at_commas,
    too_many_instructions,
)
from collectives.programs.ir import Computation, Instruction, elements, parameter
from collectives_runtime.errors import ArgumentError
from collectives_runtime.ops.pointwise import POINTWISE

# The value of an HLO instruction: its arrays, with any nesting of tuples flattened.
Leaves = list[Instruction]

_PASS_THROUGH = {"copy", "opt-barrier", "domain", "add-dependency"}
_COMBINING: dict[str, Callable[[Statement, Leaves, Computation], Leaves]] = {
    "map": combining_ops.read_map,
    "reduce": combining_ops.read_reduce,
    "reduce-window": combining_ops.read_reduce_window,
    "scatter": indexing_ops.read_scatter,
    "sort": combining_ops.read_sort,
}


def read_module(
    text: str, replicas: int | None = None, partitions: int | None = None, ranks: int | None = None
) -> Module:
    """A module within the limits, with its counts filled in."""
    module = parse_module(text)
    _check_limits(module)
    return with_counts(module, replicas, partitions, ranks)


def _check_limits(module: Module) -> None:
    """Measure the inlined program before building it: calls can multiply its length."""
    measured: dict[str, tuple[int, int]] = {}

    def measure(block: Block, level: int) -> tuple[int, int]:
        size, depth = 0, 0
        for statement in block.statements.values():
            size += 1
            for name in filter(module.blocks.__contains__, statement.callees):
                if name not in measured and level < MAX_NESTING:
                    measured[name] = measure(module.blocks[name], level + 1)
                inner_size, inner_depth = measured.get(name, (0, MAX_NESTING))
                size, depth = size + inner_size, max(depth, inner_depth + 1)
            if level + depth > MAX_NESTING:
                cause = f"calls and loops nest deeper than {MAX_NESTING} levels, or are recursive"
                raise error_at(statement.line, f"{cause}; flatten the program")
            if size > MAX_INSTRUCTIONS:
                raise too_many_instructions(statement.line)
        return size, depth

    measure(module.entry, 0)


def _parameter_statements(block: Block) -> list[Statement]:
    found = [s for s in block.statements.values() if s.opcode == "parameter"]
    by_number = {s.literal.strip(): s for s in found}
    if by_number.keys() != set(map(str, range(len(found)))):
        cause = f"number the parameters of %{block.name} from 0 to {len(found) - 1}, once each"
        raise error_at(found[0].line, cause)
    return [by_number[str(number)] for number in range(len(found))]


def _unsupported(statement: Statement) -> ArgumentError:
    target = statement.attributes.get("custom_call_target", "")
    if "Sharding" in target or "SPMD" in target or "sdy" in target:
        return ArgumentError(f"this HLO is not partitioned yet ({target}); pass {HOW_TO_PRINT}")
    if target.startswith(('"__cublas', '"__cudnn')):
        return ArgumentError(
            f"the custom call {target} is not supported; compile the function for JAX's CPU "
            "devices, or time this dump's collectives with `collectives bench`"
        )
    return ArgumentError(
        f"the op {statement.opcode} {target}".strip() + " is not supported; compute it outside the "
        "program and pass the result in (docs/programs.md lists the supported ops)"
    )


class Reader:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._started, self._tuple_ids = Started(), count(1)
        self._transfers: list[Statement] = []
        self._tuple_arrays = 0
        #: Of the computation that is being read.
        self.effects: list[Instruction] = []

    def entry(self) -> Computation:
        entry = self.computation(self.module.entry)
        transfer_ops.check_partners(self.module, self._transfers)
        return entry

    def computation(self, block: Block) -> Computation:
        arguments = [self._parameters(statement) for statement in _parameter_statements(block)]
        return self._region(block, chain(*arguments), arguments)

    def _region(
        self, block: Block, parameters: Iterable[Instruction], arguments: Sequence[Leaves]
    ) -> Computation:
        outer, self.effects = self.effects, []
        try:
            return Computation(parameters, self._call(block, arguments), self.effects)
        finally:
            self.effects = outer

    def _control_flow(
        self, statement: Statement, operands: Leaves, regions: Sequence[Computation]
    ) -> Leaves:
        x = Instruction(statement.opcode, operands, statement.name, regions=tuple(regions))
        if any(region.effects for region in regions):
            self.effects.append(x)
        return elements(x)

    def callee(self, statement: Statement, key: str) -> Block:
        (name,) = statement.names(key)
        return self.module.block(name)

    def scalar_function(self, statement: Statement) -> Computation:
        function = self.computation(self.callee(statement, "to_apply"))
        for x in function.instructions:
            if x.shape or x.opcode not in (*POINTWISE, "parameter", "constant"):
                raise ArgumentError(f"to_apply holds {x}; use only pointwise ops on scalars there")
        return function

    def _parameters(self, statement: Statement) -> Leaves:
        with Blame(statement):
            return [parameter(leaf, statement.name) for leaf in statement.shape.leaves]

    def _call(self, block: Block, arguments: Sequence[Leaves]) -> Leaves:
        expected = len(_parameter_statements(block))
        if expected != len(arguments):
            raise ArgumentError(f"%{block.name} takes {expected} operands, not {len(arguments)}")
        values: dict[str, Leaves] = {}
        for name, statement in block.statements.items():
            with Blame(statement):
                if statement.opcode == "parameter":
                    values[name] = arguments[int(statement.literal)]
                    _check_declared_type(statement, values[name])
                else:
                    values[name] = self.value_of(statement, block, values)
        return values[block.root]

    def value_of(self, statement: Statement, block: Block, values: dict[str, Leaves]) -> Leaves:
        value = self._read(statement, block, values)
        if not statement.has_shape:
            statement.inferred_shape = infer_shape(self.module, block, statement, value)
        _check_declared_type(statement, value)
        return value

    def _read(self, statement: Statement, block: Block, values: dict[str, Leaves]) -> Leaves:
        opcode = statement.opcode
        if opcode == "constant":
            literals = parse_literals(statement.literal, statement.shape)
            return [Instruction(opcode, (), statement.name, value=value) for value in literals]
        names = statement.operands
        for name in names:
            if name not in values:
                raise ArgumentError(f"its operand %{name} is not defined above it in %{block.name}")
        operands = [values[name] for name in names]
        if opcode == "get-tuple-element":
            element = _element(block.statements[names[0]], operands[0], statement.integer("index"))
            return self._flattened([element])
        flat = self._flattened(operands)
        if opcode in transfer_ops.OPCODES:
            value, effects = transfer_ops.read_transfer(self.module, statement, flat)
            self.effects += effects
            self._transfers.append(statement)
            return value
        if opcode.endswith("-start"):
            return self._start(statement, block, values, flat)
        if opcode.endswith("-done"):
            if not _is_its_result(block.statements[names[0]].shape, statement):
                flat = _element(block.statements[names[0]], flat, result_index(statement))
            return self._started.finish(flat, statement.name)
        if opcode in _PASS_THROUGH or opcode.endswith("-update"):
            return operands[0]
        match opcode:
            case "tuple":
                return flat
            case "after-all":
                return []
            case "bitcast":
                return [bitcast(statement, block.statements[names[0]].shape, *flat)]
            case "call" | "fusion" | "async":
                key = "to_apply" if opcode == "call" else "calls"
                return self._call(self.callee(statement, key), operands)
            case "while":
                parts = [self.computation(self.callee(statement, k)) for k in ("condition", "body")]
                return self._control_flow(statement, flat, parts)
            case "conditional":
                return self._conditional(statement, flat[0], operands[1:])
        return self._read_array_op(statement, opcode, flat)

    def _flattened(self, values: Sequence[Leaves]) -> Leaves:
        """Tuples of tuples can double in each line, so they are counted before they are built."""
        self._tuple_arrays += sum(len(value) for value in values if len(value) > 1)
        if self._tuple_arrays > MAX_TUPLE_ARRAYS:
            raise ArgumentError(
                f"the tuples that the program uses hold over {MAX_TUPLE_ARRAYS:,} arrays in all; "
                "pass fewer arrays around, or split it"
            )
        return list(chain(*values))

    def _start(
        self, start: Statement, block: Block, values: dict[str, Leaves], operands: Leaves
    ) -> Leaves:
        """Its value holds its operands, its result and XLA's flags, or else only its result."""
        plain = replace(start, opcode=start.opcode.removesuffix("-start"))
        is_bare = not start.shape.elements or (
            plain.opcode == "all-reduce" and len(start.shape.leaves) == len(operands)
        )
        at = result_index(start)
        if not is_bare:
            plain.shape_text = split_at_commas(start.shape_text[1:-1])[at]
        result = self._read(plain, block, values)
        self._started.add(result, operands)
        if is_bare:
            return result
        return with_flags(operands + result if at else result + operands, start.shape)

    def _read_array_op(self, statement: Statement, opcode: str, flat: Leaves) -> Leaves:
        if opcode in POINTWISE:
            return [read_pointwise(statement, flat)]
        if opcode in LOCAL_READERS:
            return [LOCAL_READERS[opcode](statement, *flat)]
        if opcode in collective_ops.OPCODES:
            reduces = opcode in collective_ops.REDUCING
            function = self.scalar_function(statement) if reduces else None
            tuple_id = next(self._tuple_ids)
            return collective_ops.read_collective(self.module, statement, flat, function, tuple_id)
        if opcode in _COMBINING:
            return _COMBINING[opcode](statement, flat, self.scalar_function(statement))
        if opcode == "gather":
            return [indexing_ops.read_gather(statement, *flat)]
        if opcode == "topk" or statement.attributes.get("custom_call_target") == '"TopK"':
            return combining_ops.read_top_k(statement, *flat)
        raise _unsupported(statement)

    def _conditional(
        self, statement: Statement, index: Instruction, operands: Sequence[Leaves]
    ) -> Leaves:
        if "branch_computations" in statement.attributes:
            blocks = [self.module.block(name) for name in statement.names("branch_computations")]
        else:
            blocks = [self.callee(statement, f"{side}_computation") for side in ("true", "false")]
        if index.dtype == PRED:  # true is branch 0
            index = Instruction("convert", [Instruction("not", [index])], dtype=S32)
        shared = list(dict.fromkeys(chain(*operands)))
        branches = []
        for block, own in zip(blocks, operands, strict=True):
            inside = {x: parameter(x.type, x.name) for x in shared}
            branches.append(self._region(block, inside.values(), [[inside[x] for x in own]]))
        return self._control_flow(statement, [index, *shared], branches)


def _is_its_result(started: Shape, done: Statement) -> bool:
    """Whether a started op's value holds nothing else."""
    return len(started.leaves) == len(done.shape.leaves) if done.has_shape else not started.elements


def _element(source: Statement, value: Leaves, index: int) -> Leaves:
    if not 0 <= index < len(source.shape.elements):
        raise ArgumentError(f"%{source.name} has no element {index}")
    return value[source.shape.leaf_offsets[index] : source.shape.leaf_offsets[index + 1]]


def _check_declared_type(statement: Statement, value: Leaves) -> None:
    if tuple([x.type for x in value]) != statement.shape.leaves:
        declared = ", ".join(map(str, statement.shape.leaves))
        actual = ", ".join(str(x.type) for x in value)
        raise ArgumentError(
            f"it is declared as {declared}, but this {statement.opcode} gives {actual}; "
            "correct the shape"
        )
