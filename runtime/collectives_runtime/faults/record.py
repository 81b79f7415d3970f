"""One rank's record: the times of its calls, in memory that a file keeps if the rank is killed."""

import atexit
import contextlib
import json
import linecache
import mmap
import multiprocessing.util
import os
import secrets
import socket
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from collectives_runtime.errors import ArgumentError, CollectiveError

from . import record_folder
from .callers import line_number, stack_of
from .neighbours import boot_id
from .record_layout import (
    COUNTERS,
    FORMAT,
    MAGIC,
    NOTES_BYTES,
    OTHER_LINES,
    RECORD,
    SITES,
    STACK_BYTES,
    progress,
)
from .wording import headline

SWITCH_VARIABLE = "COLLECTIVES_RECORD"
#: `collectives run` sets it, to know the records of the job that it has started.
LAUNCH_VARIABLE = "COLLECTIVES_LAUNCH"

_BEAT_SECONDS, _LAST_WRITE_SECONDS = 0.25, 5.0
#: Further shapes and options of one line's calls share a site.
_SITES_FOR_A_LINE = 4
_LONGEST_TEXT, _LONGEST_FAILURE = 200, 4000
#: Of the notes, what sites leave for failures.
_SPARE_BYTES = 32 << 10


#: Most groups are a range, which keeps a large job's records short.
Ranks = range | tuple[int, ...]


class JobPlace(NamedTuple):
    """A process's, in the widest world that it has joined, or among its launcher's ranks."""

    job: str
    rank: int
    size: int


class Parties(NamedTuple):
    """Who takes part in a call, as ranks of the job."""

    #: Of a collective.
    members: Ranks = ()
    sends_to: Ranks = ()
    recvs_from: Ranks = ()


class Record:
    def __init__(self, place: JobPlace, path: Path | None = None) -> None:
        """Without a `path` it is in this process's memory alone."""
        self.path, self._lock, self._main_thread = path, threading.RLock(), threading.get_ident()
        self._file = file = record_folder.create(path, RECORD.itemsize) if path else None
        #: The same if it is not mapped, and so is written at every beat.
        self._copy_to: int | None = None
        self._writer = threading.Thread()
        if file is not None and record_folder.is_safe_to_map(file):
            self.memory = mmap.mmap(file, RECORD.itemsize)
        else:
            self.memory = mmap.mmap(-1, RECORD.itemsize, mmap.MAP_PRIVATE)
            self._copy_to = file
        whole = np.frombuffer(self.memory, RECORD)
        self._all, self._header, self.times = whole[0], whole[0]["header"], whole[0]["times"]
        self.times_address = whole["times"].ctypes.data
        self.has_failure = self.has_raised = False
        #: Each brings in the times that a GPU has taken: see cuda/native/stamps.h.
        self.collectors: list[Any] = []
        self._sites: dict[Hashable, int] = {}
        self._sites_of_line: Counter[Hashable] = Counter()
        self._free_counters = list(range(COUNTERS - 1, 0, -1))
        self._next_beat, self._progress = 0.0, -1
        now = time.monotonic_ns()
        self._set(format=FORMAT, pid=os.getpid(), started_on=time.time_ns(), started_at=now)
        self._set(host=socket.gethostname(), boot=boot_id(), alive_at=now, stack_progress=-1)
        self._set(launch=os.environ.get(LAUNCH_VARIABLE, ""), **place._asdict(), magic=MAGIC)
        self.place = place
        if self._copy_to is not None:
            self._note(lag_s=_BEAT_SECONDS)
        self._refresh_file(RECORD.itemsize)

    def move_to(self, place: JobPlace) -> None:
        self.place = place
        self._set(**place._asdict())
        if self.path:
            with contextlib.suppress(OSError):
                name = record_folder.file_name(place.job, place.rank)
                self.path = self.path.rename(self.path.with_name(name))

    def site(
        self, parties: Parties, collective: str, description: str, code: CodeType, instruction: int
    ) -> int:
        line = line_number(code, instruction)
        key = parties, collective, code.co_filename, line
        with self._lock:
            if site := self._sites.get((key, description)):
                return site
            if self._sites_of_line[key] >= _SITES_FOR_A_LINE or len(self._sites) > SITES // 2:
                description = f"{collective}(...)"
                if site := self._sites.get((key, description)):
                    return site
            if len(self._sites) + 1 == SITES or not self._note(
                _SPARE_BYTES,
                collective=collective,
                description=description[:_LONGEST_TEXT],
                source=f"{code.co_filename}:{line}",
                code=linecache.getline(code.co_filename, line).strip()[:_LONGEST_TEXT],
                **{name: _as_runs(ranks) for name, ranks in parties._asdict().items()},
            ):
                return OTHER_LINES
            self._sites_of_line[key] += 1
            return self._sites.setdefault((key, description), len(self._sites) + 1)

    def current_times(self) -> np.void:
        for collector in self.collectors:
            collector.collect()
        return self.times

    def take_counter(self) -> int:
        """0, which nobody reads, once they have run out."""
        with self._lock:
            counter = self._free_counters.pop() if self._free_counters else 0
        self.times["counters"][counter] = 0
        return counter

    def give_back(self, counters: Sequence[int]) -> None:
        self._free_counters.extend(filter(None, counters))

    def note_failure(self, text: str) -> None:
        """Only the first, from which others follow."""
        with self._lock:
            if not self.has_failure:
                self.has_failure = True
                self._note(failure=text[:_LONGEST_FAILURE])
        self._write_now()

    def note_uncaught(self, error: BaseException) -> None:
        """Ctrl-C, and a failure that has been noted, are no news."""
        is_echo = self.has_failure and isinstance(error, CollectiveError)
        with self._lock:
            if not (self.has_raised or is_echo or isinstance(error, KeyboardInterrupt)):
                text = "".join(traceback.format_exception(error)).rstrip()[-_LONGEST_FAILURE:]
                self._note(raised=headline(error)[:_LONGEST_TEXT], traceback=text)
            self.has_raised = True
        self._write_now()

    def beat(self) -> None:
        """From a thread that runs whatever the rank does. A rank that makes no calls says where
        it is."""
        self._set(alive_at=time.monotonic_ns())
        if (now := time.monotonic()) < self._next_beat:
            return
        self._next_beat = now + _BEAT_SECONDS
        before, self._progress = self._progress, progress(self.times)
        if before == self._progress and not self.has_raised:
            with contextlib.suppress(Exception):  # no odd frame of the user's may end the job
                stack = "\n".join(at.replace("\n", r"\n") for at in stack_of(self._main_thread))
                self._all["stack"] = stack.encode(errors="backslashreplace")[-STACK_BYTES:]
                self._set(stack_progress=before)
        else:
            self._set(quiet_since=time.monotonic_ns())
        if self._copy_to is None:
            self._refresh_file()
        elif self._has_written(0):
            self._start_writing()

    def note_exit(self) -> None:
        self._set(has_exited=True, alive_at=time.monotonic_ns())
        if self._has_written(_LAST_WRITE_SECONDS):
            self._refresh_file()

    def _set(self, **fields: Any) -> None:
        for name, value in fields.items():
            self._header[name] = os.fsencode(value) if isinstance(value, str) else value

    def _note(self, spare: int = 0, **note: Any) -> bool:
        """Whether there was room."""
        line, start = f"{json.dumps(note)}\n".encode(), int(self._header["notes_bytes"])
        if start + len(line) > NOTES_BYTES - spare:
            return False
        self._all["notes"][start : start + len(line)] = np.frombuffer(line, "u1")
        self._set(notes_bytes=start + len(line))
        return True

    def _write_now(self) -> None:
        if self._has_written(_BEAT_SECONDS):
            self._start_writing()
            self._has_written(_BEAT_SECONDS)

    def _start_writing(self) -> None:
        """In a thread, because a network's file system can hang, and deadlines must not."""
        if self._copy_to is not None:
            writer = threading.Thread(target=self._refresh_file, name="collectives-record")
            writer.daemon = True
            with contextlib.suppress(RuntimeError):  # the interpreter is ending
                writer.start()
                self._writer = writer

    def _has_written(self, within_seconds: float) -> bool:
        if (writer := self._writer).is_alive():
            writer.join(within_seconds)
        return not writer.is_alive()

    def _refresh_file(self, nbytes: int = 0) -> None:
        if self._file is not None:  # the user's code may have read it, as in saving its logs
            record_folder.lock(self._file)
        if self._copy_to is not None:
            nbytes = nbytes or RECORD.itemsize - NOTES_BYTES + int(self._header["notes_bytes"])
            with contextlib.suppress(OSError):
                os.pwrite(self._copy_to, self.memory[:nbytes], 0)


def compact(ranks: Iterable[int]) -> Ranks:
    if not (ranks := sorted(ranks)):
        return ()
    run = range(ranks[0], ranks[-1] + 1, max(ranks[1] - ranks[0], 1) if ranks[1:] else 1)
    return run if list(run) == ranks else tuple(ranks)


def _as_runs(members: Ranks) -> list[tuple[int, int, int]]:
    """Each is the arguments of a range."""
    if isinstance(members, range):
        return [(members.start, members.stop, members.step)]
    return [(rank, rank + 1, 1) for rank in members]


#: This process's, from its first world on.
_own: Record | None = None
_is_temporary, _widest = False, 0


def own_record() -> Record | None:
    return _own


def proposed_place(rank: int, size: int) -> JobPlace:
    """What a rank tells the others in `init`."""
    if os.environ.get(SWITCH_VARIABLE, "") not in ("", "on", "off"):
        raise ArgumentError(f"{SWITCH_VARIABLE} is {os.environ[SWITCH_VARIABLE]!r}; give on or off")
    if _own and _own.place.size >= size:
        return _own.place
    moment = time.time()
    date = time.strftime("%Y%m%d-%H%M%S", time.gmtime(moment))
    return JobPlace(f"{date}.{int(moment % 1 * 1000):03}-{secrets.token_hex(3)}", rank, size)


def join(places: Sequence[JobPlace], rank: int) -> tuple[Record, tuple[int, ...]] | None:
    """This process's record, given what all ranks of a world have proposed, and their ranks in the
    job. None if recording is off."""
    global _own, _widest
    if os.environ.get(SWITCH_VARIABLE) == "off":
        return None
    # Until a rank has been in a world of its whole job, groups that meet agree on the job's name.
    jobs, ranks, sizes = map(set, zip(*places, strict=True))
    is_settled = _own and places[rank] == _own.place and _widest >= _own.place.size
    _widest = max(_widest, len(places))
    if not is_settled and len(ranks) == len(places) and len(sizes) == 1:
        places = [place._replace(job=min(jobs)) for place in places]
    elif not is_settled:
        places = [JobPlace(max(jobs), each, len(places)) for each in range(len(places))]
    if not _own:
        _own = _open(places[rank])
        atexit.register(_at_exit, Record.note_exit)  # which runs before the wait for other ranks
        if multiprocessing.parent_process():  # which hides exceptions, and may skip `atexit`
            multiprocessing.util.Finalize(None, _at_exit, [_leave], exitpriority=0)
    elif _own.place != places[rank]:
        _own.move_to(places[rank])
    return _own, tuple(place.rank for place in places)


def _open(place: JobPlace) -> Record:
    global _is_temporary
    chosen = record_folder.chosen_folder()
    try:
        folder = chosen or record_folder.make_default_folder()
        if not chosen:
            with contextlib.suppress(OSError):
                record_folder.remove_old_jobs(folder, but=place.job)
        _is_temporary = not chosen
        return Record(place, folder / record_folder.file_name(place.job, place.rank))
    except OSError as error:
        with contextlib.suppress(Warning):  # which a filter may have made an error
            warnings.warn(f"rank {place.rank} keeps no record: {error}", stacklevel=1)
        return Record(place)


def _close(record: Record) -> None:
    for collector in record.collectors:
        collector.stop()
    _leave(record)


def _leave(record: Record) -> None:
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):  # as from torch.multiprocessing, which has caught the cause
        error = error.__context__ if error.code else None
    if error:
        record.note_uncaught(error)
    record.note_exit()
    if record.path and _is_temporary and not (record.has_failure or record.has_raised):
        with contextlib.suppress(OSError):
            record_folder.remove_with_the_last(record.path, record.place.job)


def _at_exit(step: Callable[[Record], None]) -> None:
    if _own:
        step(_own)


def _disown() -> None:
    global _own, _widest
    _own, _widest = None, 0


atexit.register(_at_exit, _close)
os.register_at_fork(after_in_child=_disown)
