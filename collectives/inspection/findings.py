"""What a job's records show, by line and by rank."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .causes import trace_causes
from .records import JobRecords, RankRecord, Site
from .standstill import LastCall, Standstill, find_standstill, last_call
from .waits import HICCUP_SECONDS, Matches, Split, by_value, split_times

#: A rank stands out at a line if it delays the others twice as much as any other does, and several
#: ranks if each does four times as much.
_RATIO_OF_ONE, _RATIO_OF_SEVERAL = 2, 4
#: The lead must be the first of these in all, and the second in each call.
_LEAST_SECONDS, _LEAST_SECONDS_A_CALL = 0.05, 5e-6
#: It must also be this share of the run, or else this much in each call.
_LEAST_SHARE, _PLAIN_SECONDS_A_CALL = 0.03, 5e-3


@dataclass(frozen=True)
class LineTimes:
    """One collective at one line. Its figures are those of the mean rank that calls it."""

    site: Site
    calls: float
    nbytes: float
    wait: float
    transfer: float
    late: list[int]
    #: By how much those have delayed each of the others, and which those are.
    delay: float
    delayed: list[int]
    #: Whether that was mostly by way of other ranks.
    is_relayed: bool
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

    @cached_property
    def lately(self) -> "Findings | None":
        """Those of the latest calls alone, if there were earlier ones."""
        return examine(latest) if (latest := self.job.latest_calls()) else None


def examine(job: JobRecords) -> Findings:
    split, matches = split_times(job)
    trace_causes(job, split)
    seconds = float(np.mean([record.seconds for record in job.records.values()]))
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


def _line(split: Split, sites: np.ndarray, seconds: float) -> LineTimes:
    ranks, owner = np.unique(split.ranks[sites], return_inverse=True)
    calls, nbytes, total, wait = (
        np.bincount(owner, column[sites])
        for column in (split.calls, split.nbytes, split.total, split.wait)
    )
    line = split.lines[sites[0]]
    caused, relayed = split.caused[line], split.relayed[line]
    lasting = (caused - split.starting[line]).clip(0)
    order = np.argsort(-lasting, kind="stable")
    falling = np.append(lasting[order], 0)
    # That others had an excuse is no reason for one to stand out, unless it is their excuse.
    rivals = slice(2 if relayed[order[0]] > falling[0] / 2 else 1, None)
    falling[rivals] = np.maximum(falling[rivals], split.excused[line].max())

    def reached_by(late: list[int]) -> set[int]:
        if relayed[late].any():
            return set(ranks[wait >= wait.max() / 4].tolist()) - set(late)
        return {
            int(split.ranks[at])
            for at in sites
            if any(split.sites[at].involves(rank) and rank != split.ranks[at] for rank in late)
        }

    def stand_out(count: int) -> bool:
        least = int(order[count - 1])
        steady = (caused[least] - falling[count]) / (len(reached_by([least])) or np.inf)
        steady -= min(split.longest_caused[line, least], HICCUP_SECONDS)
        is_plain = steady >= min(_LEAST_SHARE * seconds, _PLAIN_SECONDS_A_CALL * calls.mean())
        return is_plain and steady >= max(_LEAST_SECONDS, _LEAST_SECONDS_A_CALL * calls.mean())

    ratios = np.where(np.arange(len(order)), _RATIO_OF_SEVERAL, _RATIO_OF_ONE)
    counts = np.flatnonzero((falling[:-1] > ratios * falling[1:])[: (len(ranks) + 1) // 2]) + 1
    late = sorted(order[: next(filter(stand_out, counts.tolist()), 0)].tolist())
    reached = reached_by(late)
    return LineTimes(
        site=split.sites[sites[0]],
        calls=float(calls.mean()),
        nbytes=float(nbytes.mean()),
        wait=float(wait.mean()),
        transfer=max(float(total.mean() - wait.mean()), 0.0),
        late=late,
        # Where late ranks wait for each other, one of those reached is the last in each call.
        delay=float(caused[late].sum()) / (len(reached) - (not reached.isdisjoint(late)) or 1),
        delayed=sorted(reached.difference(late) or reached),
        is_relayed=bool(relayed[late].sum() > caused[late].sum() / 2),
        waited=dict(zip(ranks.tolist(), wait.tolist(), strict=True)),
        caused=caused,
    )
