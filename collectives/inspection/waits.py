"""Splits the ranks' times into waits and transfers, and charges each wait to a rank.

No two ranks' clocks are compared. All ranks leave a call together, so the one whose call was
shortest came last: its time is the transfer, and what the others took beyond that is their wait.

That is exact for the calls that all records still hold. Of older calls there are totals, and a
sample that is the same on all ranks. The sample gives their mean transfer, and the totals the rest.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .records import JobRecords, Site

#: So much of the one longest delay is let pass, as ranks start unevenly and hosts hiccup.
HICCUP_SECONDS = 0.5


@dataclass
class Split:
    """Of every site of every rank. Times are seconds."""

    sites: list[Site]
    ranks: np.ndarray
    #: Sites of one collective at one line share a number, from 0.
    lines: np.ndarray
    calls: np.ndarray
    nbytes: np.ndarray
    total: np.ndarray
    wait: np.ndarray
    #: By line and rank: the waits there that are charged to that rank, and the longest known.
    caused: np.ndarray
    longest_caused: np.ndarray
    #: The part of `caused` that is a hiccup in the line's first call.
    starting: np.ndarray
    #: The part of `caused` that came by way of other ranks.
    relayed: np.ndarray
    #: What was taken off a rank that was itself held up, and is charged to nobody.
    excused: np.ndarray
    #: Whether some of the waits come from a sample.
    is_estimated: bool = False


@dataclass(frozen=True)
class Matches:
    """The collectives that all their ranks' records hold, with an entry for each of those ranks."""

    #: Indices into a `Split`, and into the rank's recent parts, or -1 if it is not among them.
    sites: np.ndarray
    places: np.ndarray
    seconds: np.ndarray
    is_sample: np.ndarray
    is_first: np.ndarray
    #: Each call's first entry and number of them; and each entry's call.
    starts: np.ndarray
    counts: np.ndarray
    calls: np.ndarray
    #: By call.
    transfers: np.ndarray

    @property
    def waits(self) -> np.ndarray:
        return self.seconds - self.transfers[self.calls]


def split_times(job: JobRecords) -> tuple[Split, Matches]:
    records = job.records.values()

    def column(name: str) -> np.ndarray:
        return np.concatenate([record.totals[name] for record in records]).astype(float)

    sites = [site for record in records for site in record.sites]
    ranks = np.repeat(list(job.records), [len(record.sites) for record in records])
    numbers = dict[tuple[str, str], int]()
    lines = np.array([numbers.setdefault((s.source, s.collective), len(numbers)) for s in sites])
    totals = column("calls"), column("bytes"), column("ns") / 1e9, np.zeros(len(sites))
    split = Split(sites, ranks, lines, *totals, *np.zeros((5, len(numbers), job.size)))
    matches = _match(job, sites)
    _charge_known_calls(split, matches)
    _charge_older_calls(split, matches, column("parts"))
    _charge_sends_and_recvs(split, np.concatenate([r.totals["first"]["ns"] for r in records]) / 1e9)
    return split, matches


def _match(job: JobRecords, sites: list[Site]) -> Matches:
    columns, first_site = [], 0
    for record in job.records.values():
        samples, firsts = record.totals["samples"], record.totals["first"]
        own, known = np.arange(len(record.sites)), (record.recent, samples.ravel(), firsts)
        ids, ns = (
            np.concatenate([k[name].astype(np.uint64) for k in known]) for name in ("id", "ns")
        )
        site = np.concatenate([record.recent_sites, np.repeat(own, samples.shape[1]), own])
        ids, at = np.unique(ids, return_index=True)
        ids, at = ids[ids > 0], at[ids > 0]
        places = np.where(at < len(record.recent), at, -1)
        is_first = np.isin(ids, firsts["id"])
        is_sample = np.isin(ids, samples["id"]) & ~is_first
        columns.append((ids, site[at] + first_site, places, ns[at] / 1e9, is_sample, is_first))
        first_site += len(record.sites)
    ids, *entries = map(np.concatenate, zip(*columns, strict=True))
    order = np.argsort(ids, kind="stable")
    _, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    present = {members: len(members & job.records.keys()) for members in {s.members for s in sites}}
    expected = np.array([present[site.members] for site in sites])
    is_whole = counts == expected[entries[0][order[starts]]]
    order, counts = order[np.repeat(is_whole, counts)], counts[is_whole]
    site, places, seconds, is_sample, is_first = (column[order] for column in entries)
    starts, calls = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    transfers = np.minimum.reduceat(seconds, starts) if len(starts) else seconds
    return Matches(site, places, seconds, is_sample, is_first, starts, counts, calls, transfers)


def _charge_known_calls(split: Split, matches: Matches) -> None:
    waits = matches.waits
    np.add.at(split.wait, matches.sites, waits)
    last = np.zeros(len(matches.starts), int)
    last[matches.calls[waits == 0]] = split.ranks[matches.sites[waits == 0]]
    charged = split.lines[matches.sites] * split.caused.shape[1] + last[matches.calls]
    np.add.at(split.caused.reshape(-1), charged, waits)
    np.maximum.at(split.longest_caused.reshape(-1), charged, waits)
    np.add.at(split.starting.reshape(-1), charged, waits.clip(0, HICCUP_SECONDS) * matches.is_first)


def _charge_older_calls(split: Split, matches: Matches, parts: np.ndarray) -> None:
    count = len(parts)
    parts = np.maximum(parts - np.bincount(matches.sites, minlength=count), 0)
    seconds = np.maximum(split.total - np.bincount(matches.sites, matches.seconds, count), 0)
    families = _families(matches, count)
    sampled = matches.is_sample[matches.starts]
    samples = by_value(families[matches.sites[matches.starts]][sampled])
    transfers = matches.transfers[sampled]
    for family, sites in by_value(families).items():
        if family not in samples:
            continue
        ranks, owner = np.unique(split.ranks[sites], return_inverse=True)
        older = np.bincount(owner, parts[sites])
        if len(older) < 2 or not older.all():  # then they are calls that only some have finished
            continue
        means, sample = np.bincount(owner, seconds[sites]) / older, transfers[samples[family]]
        # It errs towards the transfer, so that a wait is claimed only where the sample shows one.
        transfer = min(means.min(), sample.mean() + 2 * sample.std() / np.sqrt(len(sample)))
        times = np.bincount(owner, seconds[sites])[owner]
        weights = np.divide(seconds[sites], times, out=np.zeros(len(sites)), where=times > 0)
        waits = ((means - transfer) * older)[owner] * weights
        split.wait[sites] += waits
        blame = _shares_of_blame(means - transfer)
        for line, at in by_value(split.lines[sites]).items():
            # On a line of its own, a rank waits only for others.
            shares = blame * (np.arange(len(ranks)) != owner[at[0]]) if len(at) == 1 else blame
            split.caused[line, ranks] += waits[at].sum() * shares / (shares.sum() or 1)
        split.is_estimated = True


def _shares_of_blame(waits: np.ndarray) -> np.ndarray:
    """From the ranks' mean waits. Those that are sometimes last wait through all delays but their
    own, and the rest through all of them. So find the total delay, which those own ones add up to.

    >>> _shares_of_blame(np.array([4.0, 1.0, 4.0, 3.0])).tolist()
    [0.0, 0.75, 0.0, 0.25]
    """
    rising = np.sort(waits)
    total = (np.cumsum(rising)[1:] / np.arange(1, len(waits))).min()
    own = np.maximum(total - waits, 0) if total else 1.0 * (waits == 0)
    return own / own.sum()


def _families(matches: Matches, count: int) -> np.ndarray:
    """A number for each site, which it shares with those that take part in the same calls. Ranks
    need not make a call on the same line."""
    families = np.arange(count)
    while len(matches.starts):
        least = np.minimum.reduceat(families[matches.sites], matches.starts)[matches.calls]
        if (least == families[matches.sites]).all():
            break
        np.minimum.at(families, matches.sites, least)
        families = families[families]
    return families


def by_value(values: np.ndarray) -> dict[int, np.ndarray]:
    """Where each lies."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def _charge_sends_and_recvs(split: Split, firsts: np.ndarray) -> None:
    """They have no number that both ends know. So a line's mean time is set against the mean at the
    other end, of the messages of its size if there are any."""
    ends: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for at in np.flatnonzero(split.calls).tolist():
        site, rank = split.sites[at], int(split.ranks[at])
        for peers, sends in ((site.sends_to, True), (site.recvs_from, False)):
            for peer in peers if site.collective != "subgroup" else ():
                ends[rank, peer, sends].append(at)
    calls = np.maximum(split.calls, 1)
    transfers, sizes, last = split.total / calls, split.nbytes / calls, dict[int, int]()
    for (rank, peer, sends), ours in ends.items():
        theirs = ends.get((peer, rank, not sends), []) if peer != rank else []
        for at in ours if theirs else ():
            alike = [other for other in theirs if sizes[other] == sizes[at]] or theirs
            if (mean := split.total[alike].sum() / calls[alike].sum()) < transfers[at]:
                transfers[at], last[at] = mean, peer
    for at, peer in last.items():
        split.wait[at] = wait = split.total[at] - transfers[at] * calls[at]
        charged = split.lines[at], peer
        split.caused[charged] += wait
        split.longest_caused[charged] = max(split.longest_caused[charged], firsts[at])
