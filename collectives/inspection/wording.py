"""The verdict and the tables, in the words that the terminal and the page share."""

import os
import time
from collections import Counter
from typing import NamedTuple

from collectives.bench.results.labels import counted
from collectives.bench.sizes import format_size
from collectives_runtime.faults.wording import merge_alike, name_ranks

from .findings import Findings, LineTimes, Rank
from .records import Site
from .standstill import Standstill

_MOST_LATE_LINES = _MOST_ENDS = 3
_MOST_STORIES = 16


class Listing(NamedTuple):
    #: Names that end in a space are those of text, and the others of numbers.
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def format_seconds(seconds: float) -> str:
    """
    >>> [format_seconds(s) for s in (0, 2.5e-6, 0.0421, 0.9996, 1234.5)]
    ['0 s', '2.5 µs', '42.1 ms', '1 s', '1,234 s']
    """
    if seconds >= 999.5:
        return f"{seconds:,.0f} s"
    scale, unit = next(
        (s for s in ((1, "s"), (1e3, "ms")) if seconds * s[0] >= 0.9995 or not seconds), (1e6, "µs")
    )
    return f"{seconds * scale:.3g} {unit}"


def short_source(site: Site) -> str:
    return os.path.basename(site.source)


def heading(found: Findings) -> str:
    job, records = found.job, found.job.records.values()
    states = Counter(record.state for record in records)
    state = ", ".join(f"{n} {name}" if len(states) > 1 else name for name, n in states.items())
    started = min(int(record.header["started_on"]) for record in records) / 1e9
    hosts = counted(len({record.host for record in records}), "host")
    date = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(started))
    return f"{counted(job.size, 'rank')} on {hosts}, started {date}: {state}"


def verdict(found: Findings) -> list[str]:
    """What matters most comes first."""
    sentences = [*_on_standstill(found), *_on_time(found)]
    if missing := found.job.missing:
        sentences.append(
            f"There is no record of {name_ranks(missing)}, so a wait for "
            f"{'them' if missing[1:] else 'it'} counts as transfer."
        )
    return sentences


def remarks(found: Findings) -> list[str]:
    records, said = found.job.records.values(), list(found.job.remarks)
    if found.split.is_estimated:
        said.append("For older calls, a sample tells the wait from the transfer.")
    if lost := sum(record.lost for record in records):
        said.append(
            f"The times of {counted(lost, 'call')} on GPUs came too fast, and are left out."
        )
    return said


def failure(found: Findings) -> str | None:
    """The fullest exception that has ended a rank, or else the fullest error of ours."""
    records = found.job.records.values()
    errors = [own.traceback for own in records if own.traceback]
    errors = errors or [own.failure for own in records if own.failure]
    return max(errors, key=len, default=None)


def standings(found: Findings) -> list[str]:
    """Where the ranks of a job that hangs or has died stand, with the awaited ones first."""
    if not (standstill := found.standstill):
        return []
    told: list[str] = []
    awaited = set(standstill.culprits)
    for are_awaited in (True, False):
        stories = {
            rank: _story(found.ranks.get(rank), with_stack=are_awaited)
            for rank in range(found.job.size)
            if (rank in awaited) == are_awaited
        }
        told += [f"{ranks}: {story}" for ranks, story in merge_alike(stories)]
    return told[:_MOST_STORIES] + ["and more"] * (len(told) > _MOST_STORIES)


def by_line(found: Findings) -> Listing:
    rows = [
        (
            short_source(line.site),
            line.site.collective,
            f"{line.calls:,.0f}",
            format_size(round(line.nbytes)),
            *map(format_seconds, (line.wait, line.transfer)),
            name_ranks(line.late).partition(" ")[2],
            line.site.code,
        )
        for line in found.lines
    ]
    return Listing(
        ("line ", "call ", "calls", "bytes", "wait", "transfer", "late rank", "code "), rows
    )


def by_rank(found: Findings) -> Listing:
    """Those that cause the most wait come first."""
    rows = [
        (
            str(rank.record.rank),
            rank.record.host,
            rank.record.state,
            *map(format_seconds, (rank.caused, rank.waited, rank.transfer)),
            _call(call.site) + ", unfinished" * (not call.finished) if call else "",
        )
        for rank in sorted(found.ranks.values(), key=lambda rank: -rank.caused)
        for call in [rank.last_call]
    ]
    columns = "rank", "host ", "state ", "caused wait", "waited", "transfer", "last call "
    return Listing(columns, rows)


def _call(site: Site) -> str:
    return f"{site.collective} at {short_source(site)}"


def _on_time(found: Findings) -> list[str]:
    if not found.lines:
        return ["No call has finished."]
    share = f"{found.share:.0%}" if found.share >= 0.01 else "under 1%"
    seconds, wait, transfer = map(format_seconds, (found.seconds, found.wait, found.transfer))
    sentences = [
        f"Communication takes {share} of {seconds}: {wait} waiting for other ranks, and "
        f"{transfer} in transfer."
    ]
    late = _late_lines(found)
    sentences += map(_on_late_ranks, late)
    if not late and found.job.size > 1:
        sentences.append("No rank stands out as late.")
    if (lately := found.lately) and (newest := _late_lines(lately)[:1]):
        known = (line.late == newest[0].late for line in late)
        opening = f"In the last {format_seconds(lately.seconds)}, r"
        sentences += [] if any(known) else [opening + _on_late_ranks(newest[0])[1:]]
    longest = max(found.lines, key=lambda line: line.transfer)
    if not late or longest.transfer > late[0].delay / 10:
        sentences.append(
            f"The most transfer is in {_call(longest.site)}: {format_seconds(longest.transfer)} "
            f"for {format_size(round(longest.nbytes))} in {counted(round(longest.calls), 'call')}."
        )
    return sentences


def _late_lines(found: Findings) -> list[LineTimes]:
    late = (line for line in found.lines if line.late)
    return sorted(late, key=lambda line: -line.delay)[:_MOST_LATE_LINES]


def _on_late_ranks(line: LineTimes) -> str:
    return (
        f"{name_ranks(line.late).capitalize()} keep{'s' * (len(line.late) == 1)} "
        f"{name_ranks(line.delayed)} waiting in {_call(line.site)}"
        f"{', by way of other ranks' * line.is_relayed}: "
        f"{format_seconds(line.delay)} in all, {format_seconds(line.delay / line.calls)} a call."
    )


def _on_standstill(found: Findings) -> list[str]:
    if not (standstill := found.standstill):
        return []
    raised = {rank: own.raised for rank, own in found.job.records.items() if own.raised}
    ends = [f"{ranks.capitalize()} raised {error}" for ranks, error in merge_alike(raised)]
    if standstill.silent:
        ranks = name_ranks(standstill.silent).capitalize()
        ends.insert(0, f"{ranks} fell silent first: killed, suspended, or holding the GIL")
    if standstill.is_sudden and standstill.culprits:
        ranks = name_ranks(standstill.culprits)
        ends.append(
            f"Nothing shows a hang: either {ranks} died first, or the job was ended from outside"
        )
    return [_on_waiting(found, standstill), *(f"{end.rstrip('.')}." for end in ends[:_MOST_ENDS])]


def _on_waiting(found: Findings, standstill: Standstill) -> str:
    is_running = any(rank.record.state == "running" for rank in found.ranks.values())
    subject = "Part of the job" if standstill.is_partial else "The job"
    opening, wait = (
        (f"{subject} is stuck", "wait") if is_running else ("The job has died", "waited")
    )
    waiting = [rank for rank, absent in standstill.waits_for.items() if absent]
    if not (ranks := waiting or list(standstill.waits_for)):
        opening = "A rank has died" if is_running else opening
        return f"{opening}." if standstill.culprits else f"{opening}, with no rank in a call."
    calls = [call for rank in ranks if (call := found.ranks[rank].last_call)]
    places = Counter(_call(call.site) for call in calls)
    where = f"in {places.most_common(1)[0][0]}" + " and elsewhere" * (len(places) > 1)
    if (seconds := max(call.seconds for call in calls)) >= 0.1:
        where += f", {'for' if is_running else 'after'} {format_seconds(seconds)}"
    wait += "s" * (is_running and len(ranks) == 1)
    if standstill.culprits:
        are_unknown = standstill.culprits[1:] and standstill.culprits[0] not in found.ranks
        whom = "one or more of " * bool(are_unknown) + name_ranks(standstill.culprits)
    elif waiting:
        whom = "each other"
    else:
        causes = "they differ in the call, a network or GPU is stuck, or it was ended from outside"
        return f"{opening} {where}, though every rank has come: {causes}."
    return f"{opening}: {name_ranks(ranks)} {wait} for {whom} {where}."


def _story(rank: Rank | None, *, with_stack: bool) -> str:
    if not rank:
        return "has left no record"
    call, record = rank.last_call, rank.record
    state = {"running": "", "exited": "has exited; ", "killed": "killed; "}[record.state]
    state = "has raised; " if record.raised else state
    if not call:
        story = "has made no call"
    else:
        site = call.site
        verb = "has finished" if call.finished else "in" if call.is_under_way else "has issued"
        story = f"{verb} {site.description} at {site.source}" + f": {site.code}" * bool(site.code)
    if (
        record.stack
        and record.state != "exited"
        and not (call and call.is_under_way and not with_stack)
    ):
        frames = record.stack if with_stack else record.stack[-1:]
        story += "".join(f"\n  in {frame}" for frame in frames)
    return state + story
