"""Finds all-gathers and all-reduces of which only slices are used, and fetches just those."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collectives.programs.communication import bytes_received
from collectives.programs.ir import COLLECTIVES, Computation, Instruction, ancestors, rewrite
from collectives.programs.passes.boxes import Box, Declined, is_box
from collectives.programs.passes.fetching import Fetch, fetch, gather_to_readers, replay
from collectives.programs.passes.known_values import KnownValues, Ranks
from collectives_runtime.ops.offset_map import IndicesSpec
from collectives_runtime.ops.pointwise import POINTWISE

# How many ops are followed from one collective, which keeps the pass linear.
MAX_FOLLOWED = 48
_MOVES = ("reshape", "transpose")

# A collective, the ops that follow one another from it, and last a slice.
Path = Sequence[Instruction]


class Decision(NamedTuple):
    """What became of an op that a rewrite looked at."""

    instruction: str
    opcode: str
    applied: bool
    detail: str  # what it became, or why it stayed
    offset_map: IndicesSpec | None = None


def narrow_collectives(
    computation: Computation, ranks: Ranks
) -> tuple[Computation, list[Decision]]:
    candidates = [x for x in computation.instructions if x.opcode in ("all-gather", "all-reduce")]
    if not candidates:
        return computation, []
    known = KnownValues(computation, ranks)
    results = frozenset(computation.results)
    replacements: dict[Instruction, Instruction] = {}
    decisions = []
    for collective in candidates:
        paths, whole_use = _paths_to_slices(collective, computation.users, results)
        if not paths or not collective.type.size:
            continue
        try:
            if whole_use:
                raise Declined(f"besides the slice, {whole_use}")
            if any(path[-1] in replacements for path in paths):
                raise Declined("its slice was rewritten for another collective")
            fetches = [_narrow(path[:-1], Box.read_by(path[-1], known)) for path in paths]
            _require_saving(collective, fetches, computation, ranks.total)
        except Declined as reason:
            decisions.append(Decision(collective.name, collective.opcode, False, str(reason)))
            continue
        for path, (value, how, offset_map) in zip(paths, fetches, strict=True):
            replacements[path[-1]] = value
            decisions.append(Decision(collective.name, collective.opcode, True, how, offset_map))

    def splice(old: Instruction, new: Mapping[Instruction, Instruction]) -> Instruction | None:
        if old not in replacements:
            return None
        copies: ChainMap[Instruction, Instruction] = ChainMap({}, new)  # type: ignore[arg-type]
        for x in ancestors([replacements[old]], stop=new.__contains__):
            if x not in new:
                copies[x] = x.copied(copies)
        return copies[replacements[old]]

    return rewrite(computation, splice) if replacements else computation, decisions


def _paths_to_slices(
    collective: Instruction,
    users: Mapping[Instruction, list[Instruction]],
    results: frozenset[Instruction],
) -> tuple[list[Path], str]:
    """Every way from the collective to a slice, and what else needs its result, if anything."""
    paths: list[Path] = []
    pending, followed, whole_use = [[collective]], set(), ""
    while pending:
        *_, value = path = pending.pop()
        if value in results:
            whole_use = f"all of %{value.name} is a result"
        for user in dict.fromkeys(users[value]):
            only_as_array = value not in user.operands[1:]
            passes = user.opcode in (*_MOVES, "pad", "async-done") and only_as_array
            if is_box(user) and only_as_array and user.type.size:
                paths.append([*path, user])
            elif (passes or user.opcode in POINTWISE) and user not in followed:
                followed.add(user)
                pending.append([*path, user])
            else:
                whole_use = f"%{user.name} needs all of %{value.name}"
        if len(followed) > MAX_FOLLOWED:
            return paths, f"over {MAX_FOLLOWED} other ops use it"
    return paths, whole_use


def _require_saving(
    collective: Instruction, fetches: list[Fetch], computation: Computation, ranks: int
) -> None:
    made = ancestors((found.value for found in fetches), stop=computation.users.__contains__)
    moving = [x for x in made if x.opcode in COLLECTIVES and x not in computation.users]
    before, after = (
        sum(sum(bytes_received(x, ranks)) for x in side) for side in ([collective], moving)
    )
    simpler = len(moving) == 1 and moving[0].opcode != collective.opcode
    if after > before or (after == before and not simpler):
        raise Declined("its slices need as many bytes as the whole")


def _narrow(path: Path, box: Box) -> Fetch:
    """The box of the path's last value. Pointwise ops are redone on the box alone."""
    pads = [at for at, x in enumerate(path) if x.opcode == "pad"]
    first = pads[-1] if pads else 0
    moves = [x for x in path[first:] if x.opcode in _MOVES]
    if pads and moves:
        raise Declined(f"%{moves[0].name} rearranges a padded array")
    found = _narrow_padded(path[: first + 1], box) if pads else fetch(path[0], moves, box)
    value = found.value
    for previous, x in zip(path[first:], path[first + 1 :], strict=False):
        if x.opcode in _MOVES:
            moves = moves[1:]
        else:
            value = x.changed(
                [value if y is previous else box.cut_from(replay(y, moves)) for y in x.operands]
            )
    return found._replace(value=value)


def _narrow_padded(path: Path, box: Box) -> Fetch:
    """Fetch the part of the data nearest to the box, pad that, and cut the box from it."""
    *inner_path, pad = path
    data, filler = pad.operands
    inner, outer, padding = box, box, []
    reads = np.ones(box.known.ranks.total, bool)
    for axis, (low, high, interior) in enumerate(pad.attributes["padding"]):
        extent, size = data.shape[axis], box.sizes[axis]
        if interior:
            raise Declined(f"%{pad.name} pads between elements")
        if not (low or high):
            outer = outer.along(axis, size, 0, size)
            padding.append((0, 0, 0))
            continue
        wanted, length = box.offsets(axis) - low, min(size, extent)
        fetched = wanted.clip(0, extent - length)
        reads &= (wanted < extent) & (wanted + size > 0)
        shift = (wanted - fetched).clip(-size, length)
        before, after = max(-int(shift.min()), 0), max(int(shift.max()) + size - length, 0)
        inner = inner.along(axis, extent, fetched, length)
        outer = outer.along(axis, before + length + after, shift + before, size)
        padding.append((before, after, 0))
    gather, *between = (x for x in inner_path if x.opcode != "async-done")
    only_moves = gather.opcode == "all-gather" and all(x.opcode in _MOVES for x in between)
    if only_moves and not inner.cut_axes and not reads.all():
        found = gather_to_readers(gather, between, reads)
    else:
        found = _narrow(inner_path, inner)
    padded = pad.changed([found.value, filler], padding=tuple(padding))
    return found._replace(value=outer.cut_from(padded))
