"""A dump's collective as a job can run it: on fewer ranks, and in less memory."""

import math
from dataclasses import replace

from collectives.programs.hlo.survey import DumpedCollective
from collectives_runtime.arguments import ceil_div

_AXIS_OPTIONS = ("axis", "split_axis")
_SPLITTING = ("reduce_scatter", "all_to_all")


def whole_bytes(collective: DumpedCollective) -> int:
    """nccl-tests' size: the larger of input and result."""
    return math.prod(_whole_shape(collective)) * collective.dtype.itemsize


def scaled(collective: DumpedCollective, ranks: int, most_bytes: int) -> DumpedCollective:
    """Groups shrink to the job, and keep their size in bytes unless that is over `most_bytes`."""
    members, options, groups = collective.group_size, dict(collective.options), collective.groups
    if max(map(max, groups)) >= ranks:
        members = min(members, ranks)
        firsts = range(0, ranks - members + 1, members)
        groups = tuple(tuple(range(first, first + members)) for first in firsts)
        if "pairs" in options:
            options["pairs"] = tuple((rank, (rank + 1) % members) for rank in range(members))
    shape = list(_whole_shape(collective))
    axis = next((options[key] for key in _AXIS_OPTIONS if key in options), None)
    if axis is not None:  # for now, one rank's piece
        shape[axis] = ceil_div(shape[axis], members)
    most = max(1, most_bytes // collective.dtype.itemsize // (1 if axis is None else members))
    while math.prod(shape) > most:
        longest = shape.index(max(shape))
        shape[longest] = ceil_div(shape[longest], 2)
    if collective.kind in _SPLITTING:
        shape[axis or 0] *= members
    return replace(collective, shape=tuple(shape), groups=groups, options=options)


def _whole_shape(collective: DumpedCollective) -> tuple[int, ...]:
    shape = list(collective.shape)
    if collective.kind == "all_gather":
        shape[collective.options["axis"]] *= collective.group_size
    return tuple(shape)
