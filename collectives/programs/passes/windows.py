"""Turns slices into windows, which a collective or a product then reads where they lie."""

from collections.abc import Mapping

from collectives.programs.ir import COLLECTIVES, Computation, Instruction, rewrite
from collectives.programs.passes.boxes import is_box, starts_of


def _is_contiguous(x: Instruction) -> bool:
    """Whether only dimensions of length one lie outside the innermost cut."""
    cut = [axis for axis, n in enumerate(x.operands[0].shape) if n != x.shape[axis]]
    return all(n == 1 for n in x.shape[: max(cut, default=0)])


def fold_slices(computation: Computation) -> Computation:
    def on_host(start: Instruction) -> bool:
        source = start.operands[0] if start.opcode == "get-tuple-element" else start
        return source.opcode in ("constant", "host-computation")

    def as_window(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        user = computation.sole_user(old) if is_box(old) else None
        if user and user.opcode == "reshape":
            user = computation.sole_user(user)
        if user is None:
            return None
        # Any other window would be staged for a product, where fusion reads it directly.
        by_pointer = _is_contiguous(old) and all(map(on_host, old.operands[1:]))
        if user.opcode not in COLLECTIVES and not (user.opcode == "dot" and by_pointer):
            return None
        operands = [new[old].operands[0], *starts_of(new[old])]
        return Instruction("window", operands, old.name, shape=old.shape)

    return (
        rewrite(computation, as_window)
        if any(map(is_box, computation.instructions))
        else computation
    )
