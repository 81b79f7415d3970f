"""The ranks' recorders, condensed to a few lines for the report on a failure."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile

from .callers import line_number
from .flight_recorder import FlightRecorder
from .wording import merge_alike, name_group, name_ranks

#: One rank's calls, latest last, and then its totals.
History = tuple[str, ...]

_LINES_KEPT = 64
_LINES_SHOWN = 6


def condense(recorders: Sequence[FlightRecorder]) -> History:
    """From the recorders of the world and its groups. Repeats of a call share its latest line."""
    world, line_of = recorders[0], cache(line_number)
    repeats: Counter[str] = Counter()
    for _, activity, code, instruction in world.latest_first(all_groups=True):
        words = [activity.description]
        if activity.dimensions.algorithm != "control":
            words.append(f"by {activity.dimensions.algorithm}")
        if activity.recorder is not world:
            words.append(f"in {name_group(activity.recorder.members)}")
        words.append(f"at {os.path.basename(code.co_filename)}:{line_of(code, instruction)}")
        repeats[" ".join(words)] += 1
    lines = [f"{count:>4} x {call}" for call, count in list(repeats.items())[:_LINES_KEPT]]
    return (*lines[::-1], *_totals(recorders))


def compare(histories: Mapping[int, History]) -> str:
    """What all ranks did alike, once, and then how each went on."""
    columns = zip(*histories.values(), strict=False)
    shared = [column[0] for column in takewhile(lambda lines: len(set(lines)) == 1, columns)]
    rests = {rank: _block(history[len(shared) :]) for rank, history in histories.items()}
    text = f"collectives: recent calls of {name_ranks(sorted(histories))}{_block(shared)}"
    for ranks, rest in merge_alike(rests):
        if rest:
            text += f"\n  {'then ' * bool(shared)}on {ranks}{rest}"
    return text


def _block(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines[-_LINES_SHOWN:])


def _totals(recorders: Sequence[FlightRecorder]) -> list[str]:
    calls: Counter[tuple[str, str]] = Counter()
    nbytes: Counter[tuple[str, str]] = Counter()
    for recorder in recorders:
        for key, counter in recorder.counters.copy().items():
            calls[key] += counter.calls
            nbytes[key] += counter.bytes
    totals = [
        f"{count:,} {key[0]} by {key[1]}, {nbytes[key]:,} B"
        for key, count in calls.items()
        if nbytes[key]
    ]
    return [f"       in all: {'; '.join(totals)}"] if totals else []
