"""Rejoins a reduction that XLA's CPU compiler has cut into stages of 32 terms."""

import math
from collections.abc import Mapping

from collectives.programs.ir import Computation, Instruction, rewrite
from collectives.programs.reductions import identity_of
from collectives_runtime.ops.numerics import arithmetic_dtype


def join_staged_reductions(computation: Computation) -> Computation:
    """Only those along the last axis, which a fusion can hold whole."""

    def rule(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        return old.changed([new[sources[old]], new[old.operands[1]]]) if old in sources else None

    sources = {}
    for x in filter(_may_be_last_stage, computation.instructions):
        source = x.operands[0]
        while terms := _before_stage(source, x, computation):
            sources[x] = source = terms
    return rewrite(computation, rule) if sources else computation


def _may_be_last_stage(x: Instruction) -> bool:
    if x.opcode != "reduce" or x.attributes["dimensions"] != (len(x.shape),):
        return False
    combiner, initial = x.attributes["combiner"], x.operands[-1]
    if not isinstance(combiner, str) or initial.opcode != "constant":
        return False
    # A sum of 16-bit floats is rounded after each stage.
    rounds = x.dtype != arithmetic_dtype(x.dtype) and combiner in ("add", "multiply")
    return not rounds and bool(initial.attributes["value"] == identity_of(combiner, x.dtype))


def _before_stage(
    stage: Instruction, last: Instruction, computation: Computation
) -> Instruction | None:
    """The array whose rows `stage` reduces in runs of neighbours, if that is all that it does."""
    initial = last.operands[1]
    if stage.opcode != "reduce" or stage.operands[1:] != (initial,):
        return None
    runs, given = stage.operands[0], stage.attributes
    if given["combiner"] != last.attributes["combiner"] or not computation.sole_user(stage):
        return None
    length = math.prod(runs.shape[axis] for axis in given["dimensions"])
    is_along_runs = len(runs.shape) - 1 in given["dimensions"] and runs.shape[-1] == length
    if runs.opcode != "reshape" or not is_along_runs:
        return None
    (terms,) = runs.operands
    if not terms.shape or terms.shape[:-1] != last.shape:
        return None
    if terms.opcode == "pad" and terms.operands[1] is initial:
        *leading, edges = terms.attributes["padding"]
        if not any(map(any, leading)) and min(edges) >= 0:
            return terms.operands[0]
    return terms
