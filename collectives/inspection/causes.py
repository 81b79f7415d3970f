"""Takes the blame off ranks that came late only because another call had held them up.

In a pipeline, or from one group to the next, lateness is passed on. Such waits go to the rank with
the most work of its own, as far as its lead over the next explains them. The rest, such as a
pipeline's bubble, are nobody's.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from collectives_runtime.faults.record_layout import RECENT

from .records import JobRecords, RankRecord
from .waits import HICCUP_SECONDS, Split, by_value

Ranks = frozenset[int]


def trace_causes(job: JobRecords, split: Split) -> None:
    in_calls = np.bincount(split.ranks, split.total, job.size)
    stakes = in_calls + split.caused.sum(axis=0)
    # A rank that has little to do with the others, such as an evaluator, is no candidate.
    involved = [rank for rank in job.records if stakes[rank] > stakes.max() / 10]
    firsts = (record.totals["first"]["ns"].max() / 1e9 for record in job.records.values())
    hiccup = min(max(split.longest_caused.max(), *firsts), HICCUP_SECONDS)
    for at in list(_held_up(job, split, hiccup)):
        split.excused[at], split.caused[at] = split.caused[at], 0
    if len(involved) < 2:
        return
    works = sorted((job.records[rank].seconds - in_calls[rank], rank) for rank in involved)
    (second, _), (most, slowest) = works[-2:]
    of_others = np.bincount(split.lines, split.wait * (split.ranks != slowest))
    relayed = np.clip(of_others - split.caused[:, slowest], 0, excused := split.excused.sum(1))
    unexplained = (most - second) * (len(involved) - 1) - split.caused[:, slowest].sum()
    relayed *= np.clip(unexplained / (relayed.sum() or 1), 0, 1)
    split.caused[:, slowest] += relayed
    split.longest_caused[relayed > 0, slowest] = hiccup
    split.relayed[:, slowest] = relayed
    split.excused *= (1 - relayed / np.where(excused, excused, 1))[:, None]


def _held_up(job: JobRecords, split: Split, hiccup: float) -> Iterator[tuple[int, int]]:
    """Each line and rank whose lateness there is largely explained by other calls."""
    sites_of, is_among = by_value(split.ranks), cache(frozenset.issubset)

    @cache
    def meetings(rank: int, ranks: Ranks) -> np.ndarray:
        """Which of its sites all these ranks leave together."""
        return np.array([is_among(ranks, site.members) for site in job.records[rank].sites])

    @cache
    def elsewhere(rank: int, ranks: Ranks) -> float:
        return split.total[sites_of[rank]][~meetings(rank, ranks)].sum()

    @cache
    def all_elsewhere(ranks: Ranks) -> tuple[int, float]:
        present = [rank for rank in ranks if rank in job.records]
        return len(present), sum(elsewhere(rank, ranks) for rank in present)

    for line, sites in by_value(split.lines).items():
        parties: dict[int, set[Ranks]] = defaultdict(set)
        is_late, first = split.caused[line] > 0, split.sites[sites[0]]
        for group in {split.sites[at].members for at in sites}:
            for rank in filter(is_late.__getitem__, group):
                parties[rank].add(group)
        for at in sites:
            site = split.sites[at]
            for rank in filter(is_late.__getitem__, site.sends_to | site.recvs_from):
                parties[rank].add(frozenset((rank, int(split.ranks[at]))))
        calls = split.calls[sites].sum() / len(np.unique(split.ranks[sites]))
        for rank, groups in parties.items():
            if rank not in job.records:
                continue
            delay = split.caused[line, rank] / (sum(len(group) - 1 for group in groups) or 1)
            group = max(groups, key=len)
            excuse = elsewhere(rank, group)
            if first.members:  # all were busy elsewhere, so only the difference counts
                count, total = all_elsewhere(group)
                excuse -= max((total - excuse) / (count - 1 or 1) - hiccup, 0)
            # In a pipeline each end is late in turn, by more than it has waited in messages.
            enough = delay / (2 if first.members else 4)
            if first.members and excuse >= enough:
                is_here = split.lines[sites_of[rank]] == line
                before = _time_before(job.records[rank], meetings(rank, group), is_here)
                excuse = min(excuse, calls * before)
            if excuse >= enough:
                yield line, rank


def _time_before(record: RankRecord, meetings: np.ndarray, is_here: np.ndarray) -> float:
    """In other calls, from one meeting to the next that is here. The masks are by site."""
    sites = record.recent_sites
    met = np.flatnonzero(meetings[sites])
    gaps = np.diff(np.cumsum(record.recent["ns"] / 1e9 * ~meetings[sites])[met], prepend=0)
    is_cut = int(len(sites) == RECENT)
    gaps, own = gaps[is_cut:], is_here[sites[met[is_cut:]]]
    return gaps[own].mean() if own.any() else gaps.max() if len(gaps) else np.inf
