"""From a chain of instructions to the runtime's `Epilogue`."""

from collections.abc import Sequence

from collectives.programs.epilogues.chains import VIEWS, Chain
from collectives.programs.epilogues.sides import Side
from collectives.programs.ir import Instruction
from collectives.programs.reductions import identity_of
from collectives_runtime.ops.epilogues import Epilogue, EpilogueBuilder


def translate(chain: Chain, results: Sequence[Instruction]) -> tuple[Epilogue, list[Instruction]]:
    """Also returns the epilogue's inputs after the total."""
    make = EpilogueBuilder(chain.layout.width, chain.total.dtype)
    values: dict[Instruction | Side, int] = {chain.total: make.total}
    inputs: list[Instruction] = []

    def apply(x: Instruction, operands: Sequence[Instruction | Side]) -> int:
        direction = x.attributes.get("direction")
        return make.apply(x.opcode, *map(value_of, operands), dtype=x.dtype, detail=direction)

    def value_of(read: Instruction | Side) -> int:
        if isinstance(read, Side) and read not in values:
            x = read.instruction
            if read.is_constant:
                values[read] = make.constant(x.attributes["value"], x.dtype)
            elif read.operands:
                values[read] = apply(x, read.operands)
            else:
                values[read] = make.input(x.dtype, read.varies)
                inputs.append(x)
        return values[read]

    def reduce(x: Instruction, terms: Instruction | Side, initial: Instruction | Side) -> int:
        combiner = x.attributes["combiner"]
        wide = make.reduce(combiner, value_of(terms))
        if not _is_identity(initial, combiner):
            start = make.convert(value_of(initial), make.values[wide].dtype)
            wide = make.apply(combiner, start, wide)
        return make.convert(wide, x.dtype)

    for x, operands in chain.members.items():
        if x.opcode in VIEWS:
            values[x] = values[operands[0]]
        elif x is not chain.total:
            values[x] = reduce(x, *operands) if x.opcode == "reduce" else apply(x, operands)
    return make.build(*(values[x] for x in results)), inputs


def _is_identity(initial: Instruction | Side, combiner: str) -> bool:
    """Bit for bit: a sum that starts at +0 is never -0."""
    if not (isinstance(initial, Side) and initial.is_constant):
        return False
    value = initial.instruction.attributes["value"]
    return value.tobytes() == identity_of(combiner, value.dtype).tobytes()
