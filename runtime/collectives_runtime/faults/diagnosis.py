"""From what a back end noticed and what each rank says, to the error that the user reads."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import CollectiveError, CollectiveTimeout, MismatchError
from .journal import CallRecord, Journal

_MOST_SHOWN = 16


class Cause(enum.Enum):
    MISMATCH = enum.auto()
    DEADLINE = enum.auto()
    #: Every simulated rank that still runs is waiting.
    DEADLOCK = enum.auto()
    #: A rank exited, or left the group's `with` block by an exception.
    DEPARTURE = enum.auto()
    #: The library lost its connection to a rank.
    CONNECTION = enum.auto()


@dataclass(frozen=True)
class Fault:
    cause: Cause
    #: The journal's number of the call that cannot finish.
    number: int
    #: World ranks that did not arrive, where the back end can tell.
    absent: tuple[int, ...] = ()
    #: For a wait inside NCCL: how many of its collectives this GPU has started.
    started: int | None = None


@dataclass(frozen=True)
class Testimony:
    """One rank's answer about a call."""

    #: Its call of that number, or the one in which it found the same mismatch.
    call: CallRecord | None
    #: Its latest call, in any group.
    last: CallRecord | None
    issued: int
    started: int
    has_left: bool


def diagnose(
    fault: Fault,
    members: Sequence[int],
    rank: int,
    testimonies: Mapping[int, Testimony],
    timeout: float,
    *,
    could_ask: bool,
) -> CollectiveError:
    """`members` are the world ranks involved; `testimonies` has those that answered, `rank` too."""
    own = testimonies[rank].call
    what = f"{own.collective} in group {abbreviate(own.members)}" if own else "a call"
    if fault.cause is Cause.MISMATCH:
        return MismatchError(f"ranks disagree on {what}:" + _each_rank(members, testimonies, ()))

    missing = [r for r in members if r != rank and _is_missing(r, fault, testimonies)]
    if not could_ask and not fault.absent:
        return CollectiveTimeout(f"{what} did not finish within {timeout:g} s: {own}")
    outcome = {
        Cause.DEADLINE: f"did not finish within {timeout:g} s",
        Cause.DEADLOCK: "is deadlocked",
        Cause.DEPARTURE: "can never finish",
        Cause.CONNECTION: "lost a connection",
    }[fault.cause]
    calls = {t.call.description for r, t in testimonies.items() if t.call and r not in missing}
    findings = [f"{_ranks(missing)} did not arrive"] if missing else []
    if len(calls) > 1 and fault.number > 0:
        findings.append("the ranks disagree on the call")
    finding = " and ".join(findings) or "every rank arrived, so suspect the network or a GPU"
    details = _each_rank(members, testimonies, missing)
    return CollectiveTimeout(f"{what} {outcome}: {finding}{details}", missing)


def recent_activity(journal: Journal, rank: int) -> str:
    lines = [f"recent calls of rank {rank}, oldest first:"]
    for record in journal.recent(_MOST_SHOWN, all_groups=True):
        lines.append(f"  group {abbreviate(record.members)} [{record.algorithm}] {record}")
    lines.append(f"totals in group {abbreviate(journal.members)}:")
    for (collective, algorithm), counter in list(journal.counters.items()):
        if counter.calls:
            lines.append(
                f"  {collective} [{algorithm}] {counter.calls} calls, {counter.bytes} bytes"
            )
    return "\n".join(lines)


def abbreviate(ranks: Sequence[int]) -> str:
    return f"[{_numbers(ranks)}]"


def _numbers(ranks: Sequence[int]) -> str:
    more = f", and {len(ranks) - _MOST_SHOWN} more" if len(ranks) > _MOST_SHOWN else ""
    return ", ".join(map(str, ranks[:_MOST_SHOWN])) + more


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_numbers(ranks)}"


def _is_missing(rank: int, fault: Fault, testimonies: Mapping[int, Testimony]) -> bool:
    if fault.absent:
        return rank in fault.absent
    if rank not in testimonies:
        return True
    if fault.started is not None:
        return testimonies[rank].started < fault.started
    return testimonies[rank].issued < fault.number


def _each_rank(
    members: Sequence[int], testimonies: Mapping[int, Testimony], missing: Sequence[int]
) -> str:
    ranks_by_story: dict[str, list[int]] = {}
    for rank in members:
        ranks_by_story.setdefault(_story(testimonies.get(rank), rank in missing), []).append(rank)
    stories = list(ranks_by_story.items())[: 2 * _MOST_SHOWN]
    return "".join(f"\n  {_ranks(ranks)}: {story}" for story, ranks in stories)


def _story(testimony: Testimony | None, is_missing: bool) -> str:
    if testimony is None:
        return "no answer (dead, stopped, cut off, or holding the GIL)"
    if testimony.call and not is_missing:
        return str(testimony.call)
    state = "has left" if testimony.has_left else "not here"
    if testimony.call:  # issued, yet its GPU has not got there
        return f"{state}; its call at this point is {testimony.call}"
    if testimony.last is None:
        return f"{state}; it has made no call"
    return f"{state}; last called {testimony.last} (group {abbreviate(testimony.last.members)})"
