"""From what a back end noticed and what each rank says, to the error that the user reads."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collectives_runtime.errors import CollectiveError, CollectiveTimeout, MismatchError
from collectives_runtime.ops.calls import Link

from .flight_recorder import CallRecord
from .history import History
from .out_of_band import DEAD
from .wording import merge_alike, name_group, name_ranks

_MOST_STORIES = 16
_HAS_LEFT = "has left the group, by closing it, by exiting or by an exception"
SAME_GRAPHS = (
    "All ranks must replay graphs from the same capture, in one order with each other and with "
    "their eager calls."
)
_SAME_GOTS = "All ranks must combine the got of one dispatch, and run their backwards in one order."
#: By the call's name: how calls that look alike can differ on any back end.
_UNSEEN = {"dispatch": _SAME_GOTS, "combine": _SAME_GOTS}


class Cause(enum.Enum):
    MISMATCH = enum.auto()
    #: A rank sent another number of rows than its peer expected.
    COUNTS = enum.auto()
    #: A slice of a ragged call lies outside an array, or on another.
    RANGE = enum.auto()
    #: Ranks have replayed different graphs of NCCL's calls, and nobody knows which.
    OTHER_GRAPH = enum.auto()
    #: A graph has run at the same time as another, or as an eager call.
    SIDE_BY_SIDE = enum.auto()
    DEADLINE = enum.auto()
    #: Every simulated rank that still runs is waiting.
    DEADLOCK = enum.auto()
    #: A rank has closed the group, exited or died.
    DEPARTURE = enum.auto()
    #: The library lost its connection to a rank.
    CONNECTION = enum.auto()


@dataclass(frozen=True)
class Fault:
    cause: Cause
    #: The recorder's number of the call that cannot finish.
    number: int
    #: World ranks that did not arrive, where the back end can tell.
    absent: tuple[int, ...] = ()
    #: For a wait inside NCCL: how many of its collectives this GPU has started.
    started: int | None = None
    #: What was wrong with the counts or the slice, advice on a wait, or how calls that look
    #: alike can differ.
    detail: str = ""


class Question(NamedTuple):
    """Asks ranks about their side of a call."""

    number: int
    #: Of a transfer, whose number means nothing to others: who asks, and its links, by position.
    asker: int
    links: tuple[Link, ...]


@dataclass(frozen=True)
class RankStatus:
    """One rank's answer about a call."""

    #: Its call of that number, or the one in which it found the same mismatch.
    call: CallRecord | None
    #: Its latest call, in any group.
    last: CallRecord | None
    issued: int
    started: int
    has_left: bool
    #: Of `call`.
    fingerprint: int | None = None
    #: Its oldest non-blocking call in this group that its host still works on.
    pending: CallRecord | None = None
    #: The line that it is running now.
    location: str | None = None
    #: How it got there, outermost first.
    stack: Sequence[str] = ()
    history: History = ()


def diagnose(
    fault: Fault,
    involved: Sequence[int],
    rank: int,
    statuses: Mapping[int, RankStatus],
    departures: Mapping[int, int],
    timeout: float,
    why_silent: str | None,
) -> CollectiveError:
    """`statuses` has the world ranks that answered, and always `rank`, which saw the fault.

    `why_silent` says why even a sound rank may not have answered."""
    own = statuses[rank].call
    what = f"{own.collective} in {name_group(own.members)}" if own else "a call"
    silent = f"no answer ({why_silent or 'dead, stopped, cut off, or holding the GIL'})"

    def story(rank: int, is_missing: bool) -> str:
        if rank in statuses:
            return _story(statuses[rank], is_missing)
        if rank in departures:
            return "has died" if departures[rank] == DEAD.finished else _HAS_LEFT
        return silent

    def stories(missing: Sequence[int]) -> str:
        merged = merge_alike({r: story(r, r in missing) for r in involved})
        lines = [f"\n  {ranks}: {story}" for ranks, story in merged[:_MOST_STORIES]]
        return "".join(lines) + "\n  and more" * (len(merged) > _MOST_STORIES)

    if fault.cause is Cause.MISMATCH:
        look_alike = len({said.fingerprint for said in statuses.values() if said.call}) == 1
        ways = own and _UNSEEN.get(own.collective), fault.detail
        advice = "".join(f"\n{way}" for way in ways if way and look_alike)
        return MismatchError(f"ranks disagree on {what}{stories(())}{advice}")
    if fault.cause is Cause.OTHER_GRAPH:
        return MismatchError(
            f"ranks disagree on the graph that they replay in {name_group(involved)}. {SAME_GRAPHS}"
        )
    if fault.cause is Cause.SIDE_BY_SIDE:
        return CollectiveError(
            f"{what} ran beside another call of its group on rank {rank}, because a graph holds "
            "one of them. Launch them on one stream, or chain their streams with events"
            + (f"\n  {own}" if own else "")
        )
    if fault.cause is Cause.COUNTS:
        return MismatchError(f"ranks disagree on the counts of {what}: {fault.detail}{stories(())}")
    if fault.cause is Cause.RANGE:
        return CollectiveError(f"{what} has failed: {fault.detail}{stories(())}")

    outcome = {
        Cause.DEADLINE: f"did not finish within {timeout:g} s",
        Cause.DEADLOCK: "is deadlocked",
        Cause.DEPARTURE: "can never finish",
        Cause.CONNECTION: "lost a connection",
    }[fault.cause]
    if why_silent and not (fault.absent or statuses.keys() >= set(involved)):
        return CollectiveTimeout(f"{what} {outcome}{stories(())}")

    missing = sorted(r for r in involved if r != rank and _is_missing(r, fault, statuses))
    findings = [f"{name_ranks(missing)} did not arrive"] if missing else []
    present = (statuses[r] for r in involved if r in statuses and r not in missing)
    if fault.number >= 0 and len({said.fingerprint for said in present if said.call}) > 1:
        findings.append("the ranks disagree on the call")
    finding = " and ".join(findings) or (
        "every rank has made the call, so one came just too late, or a network or GPU is stuck"
    )
    text = f"{what} {outcome}: {finding}{stories(missing)}"
    latest = (statuses[r].last for r in missing if r in statuses and not statuses[r].has_left)
    theirs = (statuses[r].call for r in missing if r in statuses)
    if (
        own
        and fault.number < 0
        and any(call and call.algorithm != own.algorithm for call in theirs)
    ):
        text += "\nA send and its recv must ask for the same algorithm."
    elif fault.number < 0 and any(call and call.number < 0 for call in latest):
        text += "\nSends and recvs that depend on each other need exchange, or async_op=True."
    if fault.detail:
        text += f"\n{fault.detail}"
    return CollectiveTimeout(text, missing)


def init_timeout(
    timeout: float, missing: Sequence[int], otherwise: str = "a rank stopped answering"
) -> CollectiveTimeout:
    """Before there is a world, nobody can be asked."""
    who = f"{name_ranks(missing)} did not arrive" if missing else otherwise
    return CollectiveTimeout(f"init did not finish within {timeout:g} s: {who}", missing or None)


def _is_missing(rank: int, fault: Fault, statuses: Mapping[int, RankStatus]) -> bool:
    if fault.absent:
        return rank in fault.absent
    if rank not in statuses:
        return True
    if fault.started is not None:
        return statuses[rank].started < fault.started
    return statuses[rank].issued < fault.number


def _story(status: RankStatus, is_missing: bool) -> str:
    call, last, location = status.call, status.last, status.location
    if call and not is_missing:
        return str(call)
    if status.has_left:
        now = _HAS_LEFT
    elif call and call.number > 0:
        return f"has issued the call, but had not started it: {call}"
    elif last and last.source == location:
        return f"is in {name_group(last.members)}, at its last call, {last}"
    else:
        now = f"is at {location}" if location else "is elsewhere"
    frames = "".join(f"\n      {frame}" for frame in status.stack)
    stack = (
        f"\n    its stack, innermost last:{frames}"
        if status.stack[1:] and not status.has_left
        else ""
    )
    if last is None:
        return f"{now}; it has made no call{stack}"
    pending = f"\n    still pending: {status.pending}" if status.pending else ""
    return f"{now}\n    last called, in {name_group(last.members)}: {last}{pending}{stack}"
