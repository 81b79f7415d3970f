"""Which collective a table shows, and on how many ranks. Most versions of nccl-tests do not say."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from collectives.bench.nccl_tests import PROGRAMS, TYPES
from collectives.bench.workloads.workload import CALLS, IN_PIECES, ROOTED, bus_factor
from collectives.reports.logs.printed import Figures, PrintedLine, PrintedRun

# nccl-tests does not check these in place.
_UNCHECKED_IN_PLACE = ("all_to_all", "sendrecv")
# Two decimals of a smaller bandwidth say too little about a ratio.
_LEAST_BANDWIDTH = 0.2
# Bandwidths have two decimals, and fewer from 1000 on.
_ROUNDING = 0.005


def group_size(run: PrintedRun, collective: str) -> int | None:
    """Return the size of rank 0's group, which the table is about.

    People cut the list of ranks short or leave it out, so the table's own evidence wins.
    """
    listed = _listed_size(run)
    if collective in IN_PIECES:
        return max(listed or 0, _pieces(_largest(run))) or None
    if collective != "all_reduce":
        return listed
    fastest = max((line.out_of_place for line in run.lines.values()), key=lambda each: each.algbw)
    least, most = _all_reduce_sizes(fastest)
    if listed and listed >= least:
        return listed
    return least if least == most else None


def _all_reduce_sizes(figures: Figures) -> tuple[int, int | None]:
    """Return the fewest and most ranks n for which busbw can be algbw times 2(n-1)/n."""
    if figures.algbw < _LEAST_BANDWIDTH:
        return 1, None
    slack = max(_ROUNDING, _ROUNDING * figures.busbw / 100)
    low = (figures.busbw - slack) / (figures.algbw + slack)
    high = (figures.busbw + slack) / (figures.algbw - slack)
    if low >= 2:
        return 1, None
    return math.ceil(2 / (2 - low)), math.floor(2 / (2 - high)) if high < 2 else None


def _listed_size(run: PrintedRun) -> int | None:
    if len({rank.group for rank in run.ranks.values()}) > 1:
        group = run.ranks[min(run.ranks)].group
        return sum(rank.group == group for rank in run.ranks.values())
    if run.ranks:
        return max(run.ranks) + 1
    pieces = _pieces(_largest(run))
    return pieces if pieces > 1 else None


def collective_of(run: PrintedRun, hints: Sequence[str | None]) -> str:
    """Narrow the collectives down by the table, and then by `hints`. Raises ValueError."""
    if run.announced and run.announced not in PROGRAMS:
        raise ValueError(f"it is a log of {run.announced}, and we have no such collective")
    if run.announced:
        return run.announced
    line, ranks = _largest(run), _listed_size(run)
    algbw, busbw = line.out_of_place.algbw, line.out_of_place.busbw

    def is_named(hint: str | None) -> Callable[[str], bool]:
        return lambda name: name == hint

    def fits_the_checks(name: str) -> bool:
        is_checked = line.in_place.error is not None
        return line.out_of_place.error is None or is_checked != (name in _UNCHECKED_IN_PLACE)

    def fits_the_bandwidths(name: str) -> bool:
        if algbw < _LEAST_BANDWIDTH:
            return True
        if ranks is None:
            return name == "all_reduce" and busbw > 1.1 * algbw
        return abs(busbw / algbw - bus_factor(name, ranks)) < 0.1

    clues: list[Callable[[str], bool]] = [
        lambda name: name == "sendrecv" or CALLS[name].reduces == (line.op is not None),
        lambda name: (name in ROOTED) == (line.root is not None),
        lambda name: ranks == 1 or (name in IN_PIECES) == (_pieces(line) > 1),
        *map(is_named, hints),
        fits_the_checks,
        fits_the_bandwidths,
    ]
    candidates = list(PROGRAMS)
    for clue in clues:
        candidates = list(filter(clue, candidates)) or candidates
    if len(candidates) > 1:
        raise ValueError(
            f"its table could be that of {' or '.join(candidates)}; say which with --collective, "
            "or in the file's name"
        )
    return candidates[0]


def collective_in_name(name: str) -> str | None:
    """
    >>> collective_in_name("h100-AllGather.log"), collective_in_name("reduce_scatter_8.out")
    ('all_gather', 'reduce_scatter')
    """
    plain = re.sub(r"[-_ ]", "", name.lower()).replace("all2all", "alltoall")
    longest_first = sorted(PROGRAMS, key=len, reverse=True)
    return next((each for each in longest_first if each.replace("_", "") in plain), None)


def _largest(run: PrintedRun) -> PrintedLine:
    return max(run.lines.values(), key=lambda line: line.size)


def _pieces(line: PrintedLine) -> int:
    return line.size // max(1, line.elements * np.dtype(TYPES[line.type]).itemsize)
