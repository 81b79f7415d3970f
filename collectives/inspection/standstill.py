"""Where each rank stands, and which ranks the others wait for."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_high

import numpy as np

from .records import SILENT_SECONDS, JobRecords, RankRecord, Site

#: A call that has lasted this long, in a running job, is worth a word.
_STUCK_SECONDS = 1.0
#: Twice the time between a rank's signs of life.
_EARLIER_SECONDS = 0.2


@dataclass(frozen=True)
class LastCall:
    site: Site
    finished: bool
    #: record.h's, which holds the group and the call's number.
    call: int = 0
    #: False if the GPU has not reached it, or it is still connecting. True if it has failed there.
    is_under_way: bool = False
    #: For how long the rank has been in it, or has made no call, with no other call ending.
    seconds: float = 0.0


@dataclass(frozen=True)
class Standstill:
    #: By waiting rank.
    waits_for: Mapping[int, frozenset[int]]
    #: Those that ended a moving job. Failing such, those that are waited for and wait for nobody,
    #: or else those that have no record.
    culprits: list[int]
    #: Those whose signs of life ended before the others'.
    silent: list[int]
    #: Whether some rank still finishes calls.
    is_partial: bool
    #: Whether it has died with no sign of a cause, nor of a hang.
    is_sudden: bool


def last_call(record: RankRecord) -> LastCall | None:
    totals, sites = record.totals, record.sites
    running = np.flatnonzero(totals["running"] > 0).tolist()
    # A rank whose call has failed still stands there, and is no cause of the others' waits.
    begun = totals["begun"][latest := int(totals["begun_at"].argmax())]
    if record.failure and not running and begun and begun not in record.recent["call"]:
        running = [latest]
    if running:
        # A pending recv need not hold the rank up.
        at = max(running, key=lambda at: (bool(sites[at].members), totals["begun_at"][at]))
        seconds = record.seconds_since(max(totals["begun_at"][at], record.last_end))
        return LastCall(sites[at], False, int(totals["begun"][at]), True, seconds)
    quiet = record.seconds_since(record.header["quiet_since"]) if record.stack else 0.0
    at = int(totals["issued_as"].argmax())
    site = sites[at]
    if totals["issued"][at] != totals["ended"][at]:
        # On a GPU nothing times a call that involves no other rank.
        is_alone = {record.rank} == (site.members or site.sends_to | site.recvs_from)
        return LastCall(site, is_alone, int(totals["issued"][at]), False, quiet)
    if len(record.recent):
        return LastCall(sites[record.recent_sites[-1]], True, seconds=quiet)
    return None


def find_standstill(job: JobRecords, calls: Mapping[int, LastCall | None]) -> Standstill | None:
    """None if the job is moving, or has ended well."""
    unfinished = {rank: call for rank, call in calls.items() if call and not call.finished}
    waiting = {rank: call for rank, call in unfinished.items() if call.is_under_way} or unfinished
    # A running job may have caught its failure, and gone on.
    has_died = any(
        record.state == "killed" or (record.state == "exited" and record.failure)
        for record in job.records.values()
    )
    # From the end of `init` to each rank's last sign of life.
    ages = {rank: own.seconds_since(own.header["started_at"]) for rank, own in job.records.items()}
    usual_age = median_high(ages.values())
    silent = _first_silent(job, ages, usual_age)
    raised = [rank for rank, record in job.records.items() if record.raised]
    is_stuck = any(call.seconds >= _STUCK_SECONDS or r in silent for r, call in waiting.items())
    if not (has_died or raised or is_stuck):
        return None
    waits_for, absent_from = {}, dict[tuple[int, frozenset[int]], frozenset[int]]()
    for rank, call in waiting.items():
        if not call.site.members:
            waits_for[rank] = _absent_peers(rank, call.site, waiting)
            continue
        if (key := (call.call, call.site.members)) not in absent_from:
            absent_from[key] = _absent_members(job, rank, call, waiting)
        waits_for[rank] = absent_from[key]
    # One that had long been waiting for another is a victim, however it ended.
    gone = [
        rank
        for rank in silent or raised
        if not (waits_for.get(rank) and waiting[rank].seconds >= _STUCK_SECONDS)
    ]
    awaited = frozenset[int]().union(*set(waits_for.values()))
    culprits = sorted(rank for rank in awaited if not waits_for.get(rank))
    culprits = gone or [rank for rank in culprits if rank in job.records] or culprits
    if gone:
        lost = frozenset(gone)
        waits_for = {
            rank: lost
            for rank, call in waiting.items()
            if rank not in lost and any(map(call.site.involves, gone))
        }
    # A suspended rank's own clock stops with its calls.
    is_partial = any(
        record.state == "running"
        and max(ages[rank], usual_age) - record.seconds < _STUCK_SECONDS / 2
        for rank, record in job.records.items()
    )
    is_sudden = not (is_stuck or silent or raised) and all(
        record.state == "killed" and not record.failure for record in job.records.values()
    )
    return Standstill(waits_for, culprits, silent, is_partial, is_sudden)


def _first_silent(job: JobRecords, ages: Mapping[int, float], usual_age: float) -> list[int]:
    """Against most ranks of the host, or by the time since `init` against most of the job."""
    hosts: dict[bytes, list[RankRecord]] = defaultdict(list)
    for record in job.records.values():
        hosts[bytes(record.header["boot"])].append(record)
    silent = []
    for records in hosts.values():
        usual_end = median_high(int(record.header["alive_at"]) for record in records)
        for record in records:
            earlier = (usual_end - int(record.header["alive_at"])) / 1e9
            if not record.failure and (
                (record.state == "killed" and earlier > _EARLIER_SECONDS + record.lag)
                or (record.state != "exited" and usual_age - ages[record.rank] > SILENT_SECONDS)
            ):
                silent.append(record.rank)
    return sorted(silent)


def _absent_peers(rank: int, site: Site, waiting: Mapping[int, LastCall]) -> frozenset[int]:
    def answers(peer: int) -> bool:
        theirs = waiting[peer].site
        return (peer in site.sends_to and rank in theirs.recvs_from) or (
            peer in site.recvs_from and rank in theirs.sends_to
        )

    peers = (site.sends_to | site.recvs_from) - {rank}
    return frozenset(peer for peer in peers if peer not in waiting or not answers(peer))


def _absent_members(
    job: JobRecords, rank: int, call: LastCall, waiting: Mapping[int, LastCall]
) -> frozenset[int]:
    # Every replay of a graph has the same numbers.
    is_replay = call.call in job.records[rank].recent["call"]

    def has_come(member: int) -> bool:
        if member not in job.records:
            return False
        if member in waiting and waiting[member].call == call.call:
            return True
        if call.is_under_way:
            return not is_replay and call.call in job.records[member].recent["call"]
        # The same group, and a number that is no lower. Sends and recvs count down from 2^32.
        ahead = job.records[member].totals["issued"] - np.uint64(call.call)
        return bool((ahead < 1 << 30).any())

    return frozenset(member for member in call.site.members if not has_come(member))
