"""What a job's records show, by line and by rank."""

from dataclasses import dataclass

import numpy as np

from .records import JobRecords, RankRecord, Site
from .standstill import LastCall, Standstill, find_standstill, last_call
from .waits import Matches, Split, by_value, split_times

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
    caused: np.ndarray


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
    used = np.flatnonzero(split.calls)
    lines = [_line(split, used[at], seconds) for at in by_value(split.lines[used]).values()]
    lines.sort(key=lambda line: (-line.wait, -line.transfer))
    calls = {rank: last_call(record) for rank, record in job.records.items()}
    waited, total = (
        np.bincount(split.ranks, times).tolist() for times in (split.wait, split.total)
    )
    caused = split.caused.sum(axis=0).tolist()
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
    calls, nbytes, total, wait = (
        np.bincount(owner, column[sites])
        for column in (split.calls, split.nbytes, split.total, split.wait)
    )
    line = split.lines[sites[0]]
    caused = split.caused[line]
    worst = int(caused.argmax())
    delayed = sorted(
        {int(split.ranks[at]) for at in sites if split.sites[at].involves(worst)} - {worst}
    )
    lead = caused[worst] - np.delete(caused, worst).max(initial=0)
    steady = lead / (len(delayed) or 1) - min(split.longest_caused[line, worst], _HICCUP_SECONDS)
    stands_out = (
        lead >= caused[worst] / 2
        and steady >= max(_LEAST_SECONDS, _LEAST_SECONDS_A_CALL * calls.mean())
        and steady >= min(_LEAST_SHARE * seconds, _PLAIN_SECONDS_A_CALL * calls.mean())
    )
    return LineTimes(
        site=split.sites[sites[0]],
        calls=float(calls.mean()),
        nbytes=float(nbytes.mean()),
        wait=float(wait.mean()),
        transfer=max(float(total.mean() - wait.mean()), 0.0),
        late_rank=worst if stands_out and delayed else None,
        delay=float(caused[worst]) / (len(delayed) or 1),
        delayed=delayed,
        waited=dict(zip(ranks.tolist(), wait.tolist(), strict=True)),
        caused=caused,
    )
