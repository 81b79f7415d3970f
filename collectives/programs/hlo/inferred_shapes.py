"""The shapes of statements that leave theirs out."""

from collections.abc import Sequence

from collectives.programs.hlo.syntax import Block, Module, Shape, Statement
from collectives.programs.ir import Instruction
from collectives_runtime.ops.pointwise import POINTWISE

_LIKE_THEIR_OPERAND = {"copy", "opt-barrier", "domain", "add-dependency", "while"}


def infer_shape(
    module: Module, block: Block, statement: Statement, value: Sequence[Instruction]
) -> Shape:
    """`value` has the arrays' types. This adds what it lacks: tuples and layouts."""
    opcode, operands = statement.opcode, [block.statements[x].shape for x in statement.operands]
    if opcode in _LIKE_THEIR_OPERAND:
        return operands[0]
    match opcode:
        case "tuple":
            return Shape.of_tuple(operands)
        case "get-tuple-element":
            return operands[0].elements[statement.integer("index")]
        case "call" | "fusion" | "conditional":
            callee = module.block(statement.callees[0])
            return callee.statements[callee.root].shape
    arrays = [Shape((x.type,), tuple(reversed(range(len(x.shape))))) for x in value]
    if len(arrays) != 1:
        return Shape.of_tuple(arrays)
    if opcode == "transpose":  # XLA picks the layout in which nothing moves
        order = statement.integers("dimensions")
        return Shape(arrays[0].leaves, tuple(map(order.index, operands[0].minor_to_major)))
    if opcode in POINTWISE and operands[0].leaves[0].shape == value[0].shape:
        return Shape(arrays[0].leaves, operands[0].minor_to_major)
    return arrays[0]
