"""What a job's records show, by line and by rank."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from .records import JobRecords, RankRecord, Site
from .standstill import LastCall, Standstill, find_standstill, last_call
from .waits import Matches, Split, split_times

#: A rank stands out at a line if it delays the others twice as much as any other rank does, by at
#: least the first of these in all, and the second in each call.
_LEAST_SECONDS, _LEAST_SECONDS_A_CALL = 0.05, 5e-6
#: Its lead must also be this share of the run, or else this much in each call.
_LEAST_SHARE, _PLAIN_SECONDS_A_CALL = 0.03, 5e-3
#: So much of its one longest delay is let pass, as ranks start unevenly and hosts hiccup.
_HICCUP_SECONDS = 0.5


@dataclass(frozen=True)
class LineTimes:
    """One collective at one line. Its figures are those of the mean rank that calls it."""

    site: Site
    calls: float
    nbytes: float
    wait: float
    transfer: float
    late_rank: int | None
    #: By how much that one has delayed each of the others, and which those are.
    delay: float
    delayed: list[int]
    #: By rank.
    waited: dict[int, float]
    caused: dict[int, float]


@dataclass(frozen=True)
class Rank:
    record: RankRecord
    waited: float
    transfer: float
    caused: float
    last_call: LastCall | None


@dataclass(frozen=True)
class Findings:
    job: JobRecords
    #: From the end of `init` to that of the last call, on the mean rank.
    seconds: float
    #: In order of falling wait.
    lines: list[LineTimes]
    ranks: dict[int, Rank]
    standstill: Standstill | None
    split: Split
    matches: Matches

    @property
    def wait(self) -> float:
        return float(np.mean([rank.waited for rank in self.ranks.values()]))

    @property
    def transfer(self) -> float:
        return float(np.mean([rank.transfer for rank in self.ranks.values()]))

    @property
    def share(self) -> float:
        """Of the time, in communication. Calls may overlap each other."""
        return min((self.wait + self.transfer) / self.seconds, 1.0) if self.seconds else 0.0


def examine(job: JobRecords) -> Findings:
    split, matches = split_times(job)
    seconds = float(np.mean([_seconds_of(record) for record in job.records.values()]))
    by_line = defaultdict(list)
    for at in np.flatnonzero(split.calls).tolist():
        by_line[split.sites[at].source, split.sites[at].collective].append(at)
    lines = [_line(split, np.array(sites), seconds) for sites in by_line.values()]
    lines.sort(key=lambda line: (-line.wait, -line.transfer))
    calls = {rank: last_call(record) for rank, record in job.records.items()}
    waited, total, caused = (
        np.bincount(split.ranks, column).tolist()
        for column in (split.wait, split.total, split.caused)
    )
    ranks = {
        rank: Rank(
            record, waited[rank], max(total[rank] - waited[rank], 0), caused[rank], calls[rank]
        )
        for rank, record in job.records.items()
    }
    return Findings(job, seconds, lines, ranks, find_standstill(job, calls), split, matches)


def _seconds_of(record: RankRecord) -> float:
    ends = record.recent["start"].astype(float) + record.recent["ns"]
    return max(ends.max() - record.header["started_at"], 0) / 1e9 if len(ends) else 0.0


def _line(split: Split, sites: np.ndarray, seconds: float) -> LineTimes:
    ranks, owner = np.unique(split.ranks[sites], return_inverse=True)
    calls, nbytes, total, wait, caused, delay = (
        np.bincount(owner, column[sites])
        for column in (
            split.calls,
            split.nbytes,
            split.total,
            split.wait,
            split.caused,
            split.delay,
        )
    )
    worst = int(delay.argmax())
    own = sites[owner == worst]
    lead = delay[worst] - np.delete(delay, worst).max(initial=0)
    steady = lead - min(split.longest_delay[own].max(), _HICCUP_SECONDS)
    stands_out = (
        lead >= delay[worst] / 2
        and steady >= max(_LEAST_SECONDS, _LEAST_SECONDS_A_CALL * calls[worst])
        and steady >= min(_LEAST_SHARE * seconds, _PLAIN_SECONDS_A_CALL * calls[worst])
    )
    site = split.sites[own[split.delay[own].argmax()]]
    return LineTimes(
        site=site,
        calls=float(calls.mean()),
        nbytes=float(nbytes.mean()),
        wait=float(wait.mean()),
        transfer=max(float(total.mean() - wait.mean()), 0.0),
        late_rank=int(ranks[worst]) if stands_out else None,
        delay=float(delay[worst]),
        delayed=sorted((site.members | site.sends_to | site.recvs_from) - {ranks[worst]}),
        waited=dict(zip(ranks.tolist(), wait.tolist(), strict=True)),
        caused=dict(zip(ranks.tolist(), caused.tolist(), strict=True)),
    )
