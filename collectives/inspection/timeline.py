"""The ranks' latest calls on one clock."""

from typing import NamedTuple

import numpy as np

from .findings import Findings
from .records import Site
from .waits import by_value


class Span(NamedTuple):
    """In seconds since the job started."""

    start: float
    seconds: float
    #: 0 where that is not known. Of a send or recv, what it took beyond its line's mean transfer.
    wait: float
    site: Site
    finished: bool = True


class Timeline:
    def __init__(self, found: Findings) -> None:
        self._found, records, matches = found, found.job.records, found.matches
        headers = {rank: record.header for rank, record in records.items()}
        first = min(int(header["started_on"]) for header in headers.values())
        #: By rank: what its clock reads at our 0.
        self._origins, by_boot = dict[int, int](), dict[bytes, int]()
        for rank, header in headers.items():
            own = int(header["started_at"]) - int(header["started_on"]) + first
            self._origins[rank] = by_boot.setdefault(bytes(header["boot"]), own)
        # All ranks' recent parts, one rank after another.
        counts = [len(record.recent) for record in records.values()]
        self._firsts = np.zeros(found.job.size, int)
        self._firsts[list(records)] = np.cumsum(counts) - counts
        is_recent = matches.places >= 0
        ranks = found.split.ranks[matches.sites[is_recent]]
        parts = self._firsts[ranks] + matches.places[is_recent]
        split = found.split
        transfers = (split.total - split.wait) / np.maximum(split.calls, 1)
        transfers[(split.wait == 0) | [bool(site.members) for site in split.sites]] = np.inf
        self._waits = np.concatenate(
            [
                np.maximum(own.recent["ns"] / 1e9 - transfers[at][own.recent_sites], 0)
                for own, at in zip(records.values(), by_value(split.ranks).values(), strict=True)
            ]
        )
        self._waits[parts] = matches.waits[is_recent]
        self._shifts = np.zeros(found.job.size)
        if len(by_boot) > 1 and len(parts):
            hosts, numbers = (
                np.zeros(found.job.size, int),
                {boot: n for n, boot in enumerate(by_boot)},
            )
            hosts[list(records)] = [numbers[bytes(header["boot"])] for header in headers.values()]
            ends = np.concatenate(
                [self._starts(r) + records[r].recent["ns"] / 1e9 for r in records]
            )
            self._shifts = _shifts(
                ends[parts], matches.calls[is_recent], hosts[ranks], len(by_boot)
            )[hosts]

    def spans(self, rank: int) -> list[Span]:
        """In order of their starts."""
        record, call = self._found.job.records[rank], self._found.ranks[rank].last_call
        waits = self._waits[self._firsts[rank] :][: len(record.recent)]
        columns = self._starts(rank), record.recent["ns"] / 1e9, waits
        sites = [record.sites[at] for at in record.recent_sites.tolist()]
        spans = list(map(Span, *(column.tolist() for column in columns), sites))
        if call and call.is_under_way:
            end = (int(record.header["alive_at"]) - self._origins[rank]) / 1e9 + self._shifts[rank]
            spans.append(Span(float(end) - call.seconds, call.seconds, 0.0, call.site, False))
        return sorted(spans, key=lambda span: span.start)

    def _starts(self, rank: int) -> np.ndarray:
        starts = self._found.job.records[rank].recent["start"].astype(float)
        return (starts - self._origins[rank]) / 1e9 + self._shifts[rank]


def _shifts(ends: np.ndarray, calls: np.ndarray, hosts: np.ndarray, count: int) -> np.ndarray:
    """For each host, what makes its calls end when those of the first host in each call do."""
    leads = np.searchsorted(calls, calls)
    follows = np.flatnonzero(hosts != hosts[leads])
    follows = follows[np.argsort(hosts[follows], kind="stable")]
    by_host = np.split(follows, np.searchsorted(hosts[follows], np.arange(1, count)))
    shifts = np.zeros(count)
    for host, own in enumerate(by_host):
        if len(own):
            shifts[host] = np.median(ends[leads[own]] + shifts[hosts[leads[own]]] - ends[own])
    return shifts
