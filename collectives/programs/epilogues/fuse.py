"""The pass that makes "all-reduce-fusion" instructions."""

from collectives.programs.array_type import ArrayType
from collectives.programs.epilogues.choice import ChosenChain, EpilogueChoice
from collectives.programs.epilogues.translation import translate
from collectives.programs.ir import (
    Computation,
    Instruction,
    ancestors,
    copy_missing,
    elements,
    reshape,
)
from collectives.programs.passes.boxes import is_box


def fuse_all_reduces(computation: Computation) -> tuple[Computation, list[tuple[str, str]]]:
    """Also returns the name of each all-reduce that leaves arithmetic outside, with the reason."""
    if not any(x.opcode == "all-reduce" for x in computation.instructions):
        return computation, []
    choice = EpilogueChoice(computation)
    reasons = [(total.name, reason) for total, reason in choice.reasons()]
    if not choice.fused:
        return computation, reasons
    inside = {
        x for chain, _, repeated in choice.fused.values() for x in chain.members.keys() - repeated
    }
    new: dict[Instruction, Instruction] = {}
    for x in computation.instructions:
        if x in choice.fused:
            _fuse(choice.fused[x], computation, new)
        elif x not in new and x not in inside:
            new[x] = x.copied(new)
    return computation.replaced(new), reasons


def _fuse(
    chosen: ChosenChain, computation: Computation, new: dict[Instruction, Instruction]
) -> None:
    """Make the fusion, after any of its inputs that the text computes later."""
    chain, stored, repeated = chosen
    total, layout = chain.total, chain.layout
    epilogue, sides = translate(chain, stored)
    # The call takes any shape, so a slice or an update needs no reshape to become its window.
    (term,) = total.operands
    if term.opcode == "reshape" and is_box(term.operands[0]):
        (term,) = term.operands
    users = map(computation.sole_user, stored)
    shaped = [y if y and y.opcode == "reshape" else x for x, y in zip(stored, users, strict=True)]
    copy_missing(ancestors(sides, stop=new.__contains__), new)
    sizes = (layout.size_of(epilogue.varies[index]) for index in epilogue.results)
    types = [
        x.type if x.type.size == size else ArrayType(x.dtype, (size,))
        for x, size in zip(shaped, sizes, strict=True)
    ]
    fusion = Instruction(
        "all-reduce-fusion",
        [new[x] for x in (term, *sides)],
        total.name,
        groups=total.attributes["groups"],
        combiner=total.attributes["combiner"],
        epilogue=epilogue,
        results=tuple(types),
    )
    for x, view, result in zip(stored, shaped, elements(fusion), strict=True):
        if result.type.size < x.type.size:  # it is the same all along each row
            result = Instruction("broadcast", [result], shape=tuple(layout), dimensions=(0,))
        new[x], new[view] = reshape(result, x.shape), reshape(result, view.shape)
    new.update((x, new[total]) for x in repeated if x.opcode == "async-done")
