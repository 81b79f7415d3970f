"""Reads the records that ranks leave, and finds those of one job."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from collectives_runtime.errors import ArgumentError
from collectives_runtime.faults import record_folder
from collectives_runtime.faults import record_layout as layout
from collectives_runtime.faults.neighbours import boot_id

#: A rank on another host, whose lock may not show here, is alive if it has said so this lately.
SILENT_SECONDS = 10.0
_MOST_RANKS = 1 << 20


@dataclass(frozen=True)
class Site:
    """One line's calls of one kind, on one rank."""

    collective: str
    description: str
    #: "file:line", and the code there.
    source: str
    code: str
    #: Of a collective. Sends and recvs have the other two.
    members: frozenset[int] = frozenset()
    sends_to: frozenset[int] = frozenset()
    recvs_from: frozenset[int] = frozenset()

    def involves(self, rank: int) -> bool:
        return rank in self.members or rank in self.sends_to or rank in self.recvs_from


_OTHER_LINES = Site("other", "a call", "other lines", "")


@dataclass(frozen=True, eq=False)
class RankRecord:
    rank: int
    host: str
    pid: int
    #: "running", "exited" or "killed"
    state: str
    #: As `layout.HEADER`.
    header: np.void
    sites: Sequence[Site]
    #: For each site, as `layout.SITE`.
    totals: np.ndarray
    #: As `layout.PART`, oldest first.
    recent: np.ndarray
    lost: int
    #: Where it stood, if it was making no calls.
    stack: Sequence[str]
    failure: str | None
    #: The exception that ended it, in one line, and with its traceback.
    raised: str | None
    traceback: str | None
    #: By how many seconds the file may be behind the rank.
    lag: float

    @cached_property
    def recent_sites(self) -> np.ndarray:
        sites = layout.site_of(self.recent)
        return np.where(sites < len(self.sites), sites, layout.OTHER_LINES)

    @cached_property
    def last_end(self) -> float:
        """Of its calls, by its own clock."""
        ends = self.recent["start"].astype(float) + self.recent["ns"]
        return ends.max(initial=self.header["started_at"])

    @property
    def seconds(self) -> float:
        """From the end of `init` to that of its last call."""
        return (self.last_end - self.header["started_at"]) / 1e9

    def since(self, moment: float) -> "RankRecord":
        """As if it had started then, which must be within its recent calls."""
        is_kept = self.recent["start"] >= moment
        recent, sites = self.recent[is_kept], self.recent_sites[is_kept]
        header, totals = self.header.copy(), np.zeros_like(self.totals)
        header["started_at"] = np.clip(moment, 0, 2**62)
        is_call = ~layout.are_later(recent)
        sums = {"calls": is_call, "bytes": layout.bytes_of(recent) * is_call, "ns": recent["ns"]}
        for name, values in sums.items():
            np.add.at(totals[name], sites, values.astype(np.uint64))
        return replace(self, header=header, totals=totals, recent=recent)

    def seconds_since(self, moment: float) -> float:
        """Until the rank's last sign of life, from a moment by its own clock."""
        return max(int(self.header["alive_at"]) - int(moment), 0) / 1e9


@dataclass(frozen=True)
class JobRecords:
    name: str
    size: int
    #: By rank, in order.
    records: dict[int, RankRecord]
    #: What was passed over: files that could not be read, and other jobs.
    remarks: Sequence[str] = ()

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.records]

    def latest_calls(self) -> "JobRecords | None":
        """The time for which all ranks still have every call. None if that is the whole run."""
        full = [record for record in self.records.values() if len(record.recent) == layout.RECENT]
        if not full:
            return None
        span = min(record.last_end - record.recent["start"][0] for record in full)
        records = {rank: own.since(own.last_end - span) for rank, own in self.records.items()}
        return replace(self, records=records)


class _Unreadable(Exception):
    pass


def read_job(
    given: Path | None, *, launch: str | None = None, name: str | None = None
) -> JobRecords:
    """The job of a file, or the latest in a folder, by default in this user's own. `launch` and
    `name` choose among several."""
    if given and not given.exists():
        raise ArgumentError(f"inspect: there is no folder {given}")
    place, pattern = given or record_folder.chosen_folder(), f"*{layout.SUFFIX}"
    if place and place.is_file():
        try:
            name = _text(_read(place, layout.HEADER)[0]["job"])
        except _Unreadable as problem:
            raise ArgumentError(f"inspect: {place} {problem}") from None
        paths = sorted({place, *place.parent.glob(pattern)})
    else:
        folders = [place] if place else record_folder.default_folders()
        paths = sorted(path for folder in folders for path in folder.rglob(pattern))
    jobs: dict[bytes, list[tuple[Path, np.void]]] = {}
    problems: list[str] = []
    for path in paths:
        try:
            header = _read(path, layout.HEADER)[0]
        except _Unreadable as problem:
            problems += _unless_gone(path, problem)
        else:
            if launch in (None, _text(header["launch"])) and name in (None, _text(header["job"])):
                jobs.setdefault(bytes(header["job"]), []).append((path, header))
    latest = max(jobs, default=b"")  # a job's name starts with its date
    records: dict[int, RankRecord] = {}
    # Of several copies of a rank's record, the latest counts.
    for path, _ in sorted(jobs.get(latest, ()), key=lambda found: int(found[1]["alive_at"])):
        try:
            record = _read_record(path)
            records[record.rank] = record
        except _Unreadable as problem:
            problems += _unless_gone(path, problem)
    if not records:
        raise ArgumentError(f"inspect: {problems[0] if problems else _nothing_in(place)}")
    if len(jobs) > 1:
        before = jobs[sorted(jobs)[-2]][0][0]
        problems.append(
            f"This is the latest of {len(jobs)} jobs. For the one before, give {before}"
        )
    size = max(int(record.header["size"]) for record in records.values())
    return JobRecords(_text(latest), size, dict(sorted(records.items())), problems)


def _unless_gone(path: Path, problem: _Unreadable) -> list[str]:
    """A rank that exits meanwhile takes its record along."""
    return [f"{path} {problem}"] if os.path.lexists(path) else []


def _nothing_in(place: Path | None) -> str:
    if place:
        return f"{place} holds no {layout.SUFFIX} file; give the job's COLLECTIVES_RECORD_DIR"
    return (
        f"no job is running or has died, by your records in {record_folder.temporary_folder()}; "
        "to keep those of a job that exits cleanly, set COLLECTIVES_RECORD_DIR"
    )


def _read(path: Path, part: np.dtype) -> tuple[np.void, bool]:
    """The header or the whole, and whether a rank holds the file."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            content, size = file.read(part.itemsize) or b"", os.fstat(file.fileno()).st_size
            is_held = record_folder.is_locked(file.fileno())
    except OSError as error:
        raise _Unreadable(f"cannot be read ({error.strerror})") from None
    if not content.strip(b"\0"):
        raise _Unreadable("is empty")
    if not layout.MAGIC.startswith(content[: len(layout.MAGIC)]):
        raise _Unreadable("is not a rank's record, or has been changed as if it were text")
    version = content[len(layout.MAGIC) :][:8]
    if len(version) == 8 and (found := int.from_bytes(version, "little")) != layout.FORMAT:
        raise _Unreadable(
            f"has format {found}, and we read {layout.FORMAT}; use the release that wrote it"
        )
    if size != layout.RECORD.itemsize or len(content) < part.itemsize:
        trouble = "is cut off" if size < layout.RECORD.itemsize else "is too long"
        raise _Unreadable(
            f"{trouble}: it has {size:,} bytes, and a record {layout.RECORD.itemsize:,}"
        )
    return np.frombuffer(content, part)[0], is_held


def _read_record(path: Path) -> RankRecord:
    whole, is_held = _read(path, layout.RECORD)
    header, times = whole["header"].copy(), whole["times"]
    try:
        if not 0 <= header["rank"] < header["size"] <= _MOST_RANKS:
            raise ValueError(f"it is rank {header['rank']} of {header['size']}")
        # What follows the last whole line was still being written.
        *lines, _ = whole["notes"][: header["notes_bytes"]].tobytes().split(b"\n")
        notes = json.loads(b"[%b]" % b",".join(lines))
        size = int(header["size"])
        sites = [_OTHER_LINES, *(_site(note, size) for note in notes if "source" in note)]
        facts = {key: str(note[key]) for note in notes if "source" not in note for key in note}
        lag = float(facts.get("lag_s", 0))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise _Unreadable(f"is damaged ({type(error).__name__}: {error})") from None
    is_quiet = header["stack_progress"] == layout.progress(times)
    return RankRecord(
        rank=int(header["rank"]),
        host=_text(header["host"]),
        pid=int(header["pid"]),
        state=_state(header, is_held),
        header=header,
        sites=sites[: layout.SITES],
        totals=times["sites"][: len(sites)].copy(),
        recent=layout.recent_parts(times),
        lost=int(times["lost"]),
        stack=_text(whole["stack"]).splitlines() if is_quiet else [],
        failure=facts.get("failure"),
        raised=facts.get("raised"),
        traceback=facts.get("traceback"),
        lag=lag,
    )


def _site(note: Any, size: int) -> Site:
    parties = (tuple(map(tuple, note[name])) for name in ("members", "sends_to", "recvs_from"))
    texts = (str(note[name]) for name in ("collective", "description", "source", "code"))
    return Site(*texts, *(_ranks(runs, size) for runs in parties))  # type: ignore[arg-type]


@cache
def _ranks(runs: Iterable[tuple[int, int, int]], size: int) -> frozenset[int]:
    """Ranks share these sets, or a job's would grow with the square of its size."""
    return frozenset(chain.from_iterable(range(size)[slice(*run)] for run in runs))


def _state(header: np.void, is_held: bool) -> str:
    if header["has_exited"]:
        return "exited"
    alive_on = int(header["started_on"]) + int(header["alive_at"]) - int(header["started_at"])
    is_fresh = abs(time.time() - alive_on / 1e9) < SILENT_SECONDS
    return "running" if is_held or (is_fresh and _text(header["boot"]) != boot_id()) else "killed"


def _text(field: Any) -> str:
    return bytes(field).decode(errors="replace")
